"""Compile time. Nothing here knows a model."""
