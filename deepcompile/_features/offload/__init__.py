"""Optimizer state, shards of weights and gradients, and activations in host memory."""
