"""explain(): what deepcompile made of a model, as text and as a page."""

from .report import explain

__all__ = ["explain"]
