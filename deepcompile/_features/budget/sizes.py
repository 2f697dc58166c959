"""Numbers of bytes, from text and as text."""

import math
import re
from collections.abc import Callable
from typing import Any

from ..._zero.config import MIB
from ..._zero.limits import brief, is_number

_UNITS = {"": 1, "b": 1} | {
    f"{letter}{suffix}": base**power
    for power, letter in enumerate("kmgt", start=1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}
_SIZE = re.compile(r"\s*(\d+\.?\d*(?:e\d+)?|\.\d+)\s*([a-z]*)\s*")


def parse_size(size: Any) -> int:
    """Bytes, from a number or from text such as "60GiB"."""
    value = size
    if isinstance(size, str) and len(size) <= 100 and (match := _SIZE.fullmatch(size.lower())):
        value = float(match[1]) * _UNITS.get(match[2], 0)
    if not is_number(value, 1, math.inf) or value == math.inf:
        raise ValueError(
            'memory_budget must be a number of bytes, a size such as "60GiB" in at most 100 characters, or "auto", '
            f"not {brief(size)}."
        )
    return min(int(value), 2**62)  # the ranks compare it as an int64


def format_size(size: float, rounding: Callable[[float], int] = round) -> str:
    for unit, name in ((2**30, "GiB"), (MIB, "MiB"), (2**10, "KiB")):
        if size >= unit:
            return f"{rounding(100 * size / unit) / 100:,.2f} {name}"
    return f"{size:.0f} B"
