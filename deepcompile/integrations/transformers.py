"""ZeRO for Hugging Face's Trainer and its subclasses. See docs/frameworks.md."""

from ._frameworks import require

require("transformers", "transformers", "accelerate")

from ._frameworks.trainer import with_zero  # noqa: E402

__all__ = ["with_zero"]
