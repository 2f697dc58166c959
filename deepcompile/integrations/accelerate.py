"""ZeRO for a loop that is written with Hugging Face Accelerate. See docs/frameworks.md."""

from ._frameworks.accelerator import Accelerator

__all__ = ["Accelerator"]
