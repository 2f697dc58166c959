"""Models on the meta device: initialised in prepare(), or filled from rank 0."""
