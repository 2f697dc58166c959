"""The keywords of prepare(), checked."""

import math
import os
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, Literal

import torch

from .limits import MAX_RANKS, brief, divisors, is_number, plain

MIB = 2**20
MAX_BUCKET_MB = 1e12  # its bytes fit an int64
_UNITS = {"": 1, "b": 1} | {
    f"{letter}{suffix}": base**power
    for power, letter in enumerate("kmgt", start=1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}
_SIZE = re.compile(r"\s*(\d+\.?\d*(?:e\d+)?|\.\d+)\s*([a-z]*)\s*")
_FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


@dataclass(frozen=True)
class Config:
    zero_stage: int = 2
    param_dtype: torch.dtype | None = None
    reduce_dtype: torch.dtype | None = None
    bucket_mb: float | None = None
    grad_transform: Callable[[torch.Tensor], torch.Tensor] | None = None
    memory_budget: int | str | None = None
    offload_optimizer: bool | Literal["auto"] = False
    debug: bool = False
    cast_inputs: bool = True
    keep_fp32: Collection[str] = ()
    shard_size: int | Literal["node"] | None = None
    recompute: Literal[False, "auto"] = False
    elementwise: bool = False

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            object.__setattr__(self, name, plain(value))
        self._require("zero_stage", type(self.zero_stage) is int and 0 <= self.zero_stage <= 3, "0, 1, 2 or 3")
        for name in ("param_dtype", "reduce_dtype"):
            self._require(name, getattr(self, name) in (None, *_FLOAT_DTYPES), f"None or one of {_FLOAT_DTYPES}")
        is_size = self.bucket_mb is None or is_number(self.bucket_mb, math.ulp(0), MAX_BUCKET_MB)
        self._require("bucket_mb", is_size, f"a positive number of MiB, at most {MAX_BUCKET_MB:g}")
        self._require("grad_transform", self.grad_transform is None or callable(self.grad_transform), "a function")
        offload = self.offload_optimizer
        self._require("offload_optimizer", isinstance(offload, bool) or offload == "auto", 'True, False or "auto"')
        self._require("recompute", self.recompute is False or self.recompute == "auto", 'False or "auto"')
        for name in ("debug", "cast_inputs", "elementwise"):
            self._require(name, isinstance(getattr(self, name), bool), "True or False")
        is_list = isinstance(self.keep_fp32, Collection) and not isinstance(self.keep_fp32, str)
        are_names = is_list and all(isinstance(pattern, str) and len(pattern) <= 1000 for pattern in self.keep_fp32)
        self._require("keep_fp32", are_names, 'a list of name patterns of at most 1,000 characters, such as ["router"]')
        object.__setattr__(self, "keep_fp32", tuple(sorted(self.keep_fp32)))  # ranks compare it as text
        is_count = type(self.shard_size) is int and 0 < self.shard_size <= MAX_RANKS
        expected = f'a number of ranks, "node" or None, and at most {MAX_RANKS:,}'
        self._require("shard_size", is_count or self.shard_size in (None, "node"), expected)
        if offload and not self.shards_state:
            raise ValueError("offload_optimizer needs sharded optimizer state. Use zero_stage=1, 2 or 3.")
        if self.memory_budget not in (None, "auto"):
            parse_size(self.memory_budget)

    @property
    def shards_state(self) -> bool:
        """Masters and optimizer state; and so the reduced gradients, which only the update needs."""
        return self.zero_stage >= 1

    @property
    def shards_grads(self) -> bool:
        """No whole gradient outlives its backward, not even inside no_sync()."""
        return self.zero_stage >= 2

    @property
    def shards_weights(self) -> bool:
        return self.zero_stage == 3

    def shards(self, ranks: int) -> int:
        """How many neighbouring ranks share one copy of the state. For "node", only the ranks themselves can tell."""
        size = self.shard_size or ranks
        assert size != "node"
        if ranks % size:
            raise ValueError(f"shard_size={size} does not divide the {ranks} ranks. Use one of {divisors(ranks)}.")
        return size if self.shards_state else 1

    def _require(self, name: str, holds: bool, expected: str) -> None:
        if not holds:
            raise ValueError(f"{name} must be {expected}, not {brief(getattr(self, name))}.")

    def bucket_bytes(self, device_type: str, model_bytes: int) -> int:
        """On a GPU each bucket costs host time, so there are about eight, within bounds."""
        if self.bucket_mb:
            return math.ceil(self.bucket_mb * MIB)
        return 16 * MIB if device_type == "cpu" else min(max(model_bytes // 8, 16 * MIB), 256 * MIB)


def debug_from_environment() -> bool:
    return os.environ.get("DEEPCOMPILE_DEBUG", "").lower() not in ("", "0", "false", "no", "off")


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
