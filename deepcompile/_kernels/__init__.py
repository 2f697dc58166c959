"""The two passes over the shards that a step makes: the norm, and Adam. Triton on CUDA."""

import functools
import importlib.util
import math
import os
from typing import Any

import torch
from torch import Tensor

from .. import _compat

_WORTH_A_LAUNCH = 2**25  # bytes; the host takes longer to launch a Triton kernel than a GPU to read fewer


@functools.cache
def available(device: torch.device) -> bool:
    wanted = device.type == "cuda" or os.environ.get("TRITON_INTERPRET") == "1"
    return wanted and importlib.util.find_spec("triton") is not None


def sum_of_squares(flats: list[Tensor], device: torch.device) -> Tensor:
    """In fp32 at least, without waiting for the device."""
    if not flats:
        return torch.zeros((), device=device, dtype=torch.float32)
    if available(device) and all(flat.is_floating_point() and flat.itemsize <= 4 for flat in flats):
        if device.type == "cuda" and sum(flat.nbytes for flat in flats) < len(flats) * _WORTH_A_LAUNCH:
            return torch.stack(_compat.foreach_norm(flats, 2, dtype=torch.float32)).square().sum()
        from . import norm

        return norm.sum_of_squares(flats)
    # By rows, because one long sum loses digits on a CPU.
    rows = [flat.view(-1, math.gcd(flat.numel(), 4096)) for flat in flats]
    norms = [
        torch.linalg.vector_norm(each, dim=1, dtype=torch.promote_types(each.dtype, torch.float32)) for each in rows
    ]
    return torch.cat(norms).square().sum()


def adam_step(*args: Any) -> None:
    from . import adam

    adam.step(*args)
