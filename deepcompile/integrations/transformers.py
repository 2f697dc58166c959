"""ZeRO for Hugging Face's Trainer and its subclasses. See docs/frameworks.md."""

from ._frameworks.trainer import with_zero

__all__ = ["with_zero"]
