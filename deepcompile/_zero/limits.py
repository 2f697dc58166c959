"""Bounds on what users give, and on how much of it an error repeats."""

import math
import reprlib
from typing import Any

import numpy

MAX_RANKS = 2**20


class _Brief(reprlib.Repr):
    def __init__(self) -> None:
        super().__init__()
        self.maxlevel, self.maxdict, self.maxstring, self.maxother = 2, 10, 100, 100

    def repr_int(self, x: int, level: int) -> str:
        """Python refuses to print thousands of digits."""
        return repr(x) if abs(x) < 10**30 else f"about {'-' * (x < 0)}1e+{round(math.log10(abs(x)))}"


def brief(value: Any) -> str:
    """The repr of `value`, with long parts left out."""
    return shortened(_Brief().repr(value), 500)


def require(name: str, value: Any, holds: object, expected: str) -> None:
    """Refuses an option's value unless the condition holds."""
    if not holds:
        raise ValueError(f"{name} must be {expected}, not {brief(value)}.")


def shortened(text: str, most: int = 100) -> str:
    """`text`, less its middle if it has more than `most` characters."""
    return text if len(text) <= most else f"{text[: most // 2]}...{text[-most // 2 :]}"


def plain(value: Any) -> Any:
    """Turns numpy's scalars into Python's."""
    return value.item() if isinstance(value, numpy.generic) else value


def is_number(value: Any, least: float, most: float) -> bool:
    """Whether `value` is an int or a float within the bounds. A bool is not, nor is nan."""
    return isinstance(value, int | float) and not isinstance(value, bool) and least <= value <= most
