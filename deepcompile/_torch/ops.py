"""Loads the C++ operators, and tells the compiler about them."""

import functools
import warnings
from collections.abc import Sequence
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
    for name in ("reduce_grad", "sync_grad", "wait_allgather"):
        torch.library.register_fake(f"dc::{name}", lambda tensor, *_: torch.ops.aten.alias(tensor))
    for name in ("reduce_grad_mm", "release_param"):
        torch.library.register_fake(f"dc::{name}", lambda *_: None)
    for name in ("allgather_param", "read_param"):
        torch.library.register_fake(f"dc::{name}", _whole)
    torch.library.register_fake("dc::wait_grad", _part)
    for op in (dc.reduce_grad, dc.reduce_grad_mm, dc.release_param):
        torch.fx.node.has_side_effect(op.default)
    vars(dc)["unboxed"] = extension  # where the code that Inductor writes can find it
    return extension


def _part(handle: Tensor) -> Tensor:
    return handle.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.float32)


def _whole(handle: Tensor, size: Sequence[int], stride: Sequence[int], dtype: torch.dtype) -> Tensor:
    return handle.new_empty_strided(size, stride, dtype=dtype)
