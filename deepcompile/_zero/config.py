"""The keywords of prepare() that the core acts on, checked."""

import math
import os
from collections.abc import Callable, Collection
from dataclasses import dataclass

import torch

from .limits import is_number, plain, require

MIB = 2**20
MAX_BUCKET_MB = 1e12  # its bytes fit an int64
_FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


@dataclass(frozen=True)
class Config:
    zero_stage: int = 2
    param_dtype: torch.dtype | None = None
    reduce_dtype: torch.dtype | None = None
    bucket_mb: float | None = None
    grad_transform: Callable[[torch.Tensor], torch.Tensor] | None = None
    debug: bool = False
    cast_inputs: bool = True
    keep_fp32: Collection[str] = ()

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            object.__setattr__(self, name, plain(value))

        def check(name: str, holds: object, expected: str) -> None:
            require(name, getattr(self, name), holds, expected)

        check("zero_stage", type(self.zero_stage) is int and 0 <= self.zero_stage <= 3, '0, 1, 2, 3 or "auto"')
        for name in ("param_dtype", "reduce_dtype"):
            check(name, getattr(self, name) in (None, *_FLOAT_DTYPES), f"None or one of {_FLOAT_DTYPES}")
        is_size = self.bucket_mb is None or is_number(self.bucket_mb, math.ulp(0), MAX_BUCKET_MB)
        check("bucket_mb", is_size, f"a positive number of MiB, at most {MAX_BUCKET_MB:g}")
        check("grad_transform", self.grad_transform is None or callable(self.grad_transform), "a function")
        for name in ("debug", "cast_inputs"):
            check(name, isinstance(getattr(self, name), bool), "True or False")
        is_list = isinstance(self.keep_fp32, Collection) and not isinstance(self.keep_fp32, str)
        are_names = is_list and all(isinstance(pattern, str) and len(pattern) <= 1000 for pattern in self.keep_fp32)
        check("keep_fp32", are_names, 'a list of name patterns of at most 1,000 characters, such as ["router"]')
        object.__setattr__(self, "keep_fp32", tuple(sorted(self.keep_fp32)))  # ranks compare it as text

    @property
    def shards_state(self) -> bool:
        """Whether masters and optimizer state are sharded, and so reduced gradients, which only the update needs."""
        return self.zero_stage >= 1

    @property
    def shards_grads(self) -> bool:
        """Whether a whole gradient is freed once it has been sent, even inside no_sync()."""
        return self.zero_stage >= 2

    @property
    def shards_weights(self) -> bool:
        return self.zero_stage == 3

    def bucket_bytes(self, device_type: str, model_bytes: int) -> int:
        """The most that a bucket holds. On a GPU each costs host time, so by default there are about eight."""
        if self.bucket_mb:
            return math.ceil(self.bucket_mb * MIB)
        # Each collective also waits for a kernel to end, so at stage 3 a large model's block is best sent whole.
        most = max(256 * MIB, model_bytes // 24 if self.shards_weights else 0)
        return 16 * MIB if device_type == "cpu" else min(max(model_bytes // 8, 16 * MIB), most)


def debug_from_environment() -> bool:
    return os.environ.get("DEEPCOMPILE_DEBUG", "").lower() not in ("", "0", "false", "no", "off")
