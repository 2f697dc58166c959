"""Tensors of the true shape whose elements are spread over the ranks."""
