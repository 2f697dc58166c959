"""ZeRO for Lightning's Trainer. See docs/frameworks.md."""

from ._frameworks import require

require("lightning", "lightning")

from ._frameworks.strategy import Strategy  # noqa: E402

__all__ = ["Strategy"]
