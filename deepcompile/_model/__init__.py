"""What is kept for one model."""
