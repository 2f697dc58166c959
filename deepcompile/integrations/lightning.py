"""ZeRO for Lightning's Trainer. See docs/frameworks.md."""

from ._frameworks.strategy import Strategy

__all__ = ["Strategy"]
