"""Loads the C++ operators, and tells the compiler about them."""

import functools
import warnings
from collections.abc import Callable, Sequence
from types import ModuleType

import torch
from torch import Tensor

from . import build, compat

dc = torch.ops.dc


@functools.cache
def load() -> ModuleType:
    if not compat.torch_is_tested():
        tested = ", ".join(compat.TESTED_TORCH)
        warnings.warn(f"deepcompile is tested with torch {tested}, not {torch.__version__}.", stacklevel=2)
    extension = build.load()
    fakes: dict[str, Callable[..., object]] = {
        "reduce_grad": _alias,
        "reduce_grad_mm": _nothing,
        "sync_grad": _alias,
        "wait_grad": _part,
        "allgather_param": _whole,
        "wait_allgather": _alias,
        "release_param": _nothing,
        "read_param": _whole,
    }
    for name, fake in fakes.items():
        torch.library.register_fake(f"dc::{name}", fake)
    for op in (dc.reduce_grad, dc.reduce_grad_mm, dc.release_param):
        torch.fx.node.has_side_effect(op.default)
    vars(dc)["unboxed"] = extension  # where the code that Inductor writes can find it
    return extension


def _alias(tensor: Tensor, *_: object) -> Tensor:
    return torch.ops.aten.alias(tensor)


def _nothing(*_: object) -> None:
    return None


def _part(handle: Tensor) -> Tensor:
    return handle.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.float32)


def _whole(handle: Tensor, size: Sequence[int], stride: Sequence[int], dtype: torch.dtype) -> Tensor:
    return handle.new_empty_strided(size, stride, dtype=dtype)
