"""What the integrations with Accelerate, Trainer and Lightning are made of."""
