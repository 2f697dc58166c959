"""ZeRO for a loop that is written with Hugging Face Accelerate. See docs/frameworks.md."""

from ._frameworks import require

require("accelerate", "accelerate")

from ._frameworks.accelerator import Accelerator  # noqa: E402

__all__ = ["Accelerator"]
