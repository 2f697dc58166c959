"""Sharded checkpoints that load at any world size, stage and bucket size."""

from .api import export, load, save

__all__ = ["export", "load", "save"]
