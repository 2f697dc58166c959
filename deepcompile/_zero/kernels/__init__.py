"""The passes over flat tensors, on their own device: clipping, Adam and a checksum. Triton on CUDA."""

import contextlib
import functools
import importlib.util
import math
import os
from typing import Any

import torch
from torch import Tensor

from ..._torch import compat

_WORTH_A_LAUNCH = 2**25  # bytes; the host takes longer to launch a Triton kernel than a GPU to read fewer
_ROW = 4096  # elements; one long sum loses digits on a CPU
_CHUNK = 2**20  # words of a checksum, which bounds its temporaries


@functools.cache
def available(device: torch.device) -> bool:
    wanted = device.type == "cuda" or os.environ.get("TRITON_INTERPRET") == "1"
    return wanted and importlib.util.find_spec("triton") is not None


def on_device(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Makes it the current device, where Triton launches and events go whichever one their tensors are on."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def can_clip(flats: list[Tensor], device: torch.device) -> bool:
    """Whether clipping's kernels can take these tensors, and are faster than torch's."""
    large = device.type != "cuda" or sum(flat.nbytes for flat in flats) >= len(flats) * _WORTH_A_LAUNCH
    return available(device) and _fit_fp32(flats) and large


def _fit_fp32(flats: list[Tensor]) -> bool:
    return all(flat.is_floating_point() and flat.itemsize <= 4 for flat in flats)


def sum_of_squares(flats: list[Tensor], device: torch.device) -> Tensor:
    """The sum of all elements' squares, in fp32 at least, without waiting for the device."""
    if not flats:
        return torch.zeros((), device=device, dtype=torch.float32)
    if can_clip(flats, device):
        from . import fused

        with on_device(device):
            return fused.sum_of_squares(flats)
    return norms(flats, 2).square().sum()


def norms(flats: list[Tensor], order: float) -> Tensor:
    """Each tensor's norm, in fp32 at least."""
    if flats[0].is_cuda and _fit_fp32(flats) and all(flat.numel() for flat in flats):
        return torch.stack(compat.foreach_norm(flats, order, dtype=torch.float32))

    def norm_of(flat: Tensor) -> Tensor:
        dtype = torch.promote_types(flat.dtype, torch.float32)
        norm = functools.partial(torch.linalg.vector_norm, ord=order, dtype=dtype)
        if flat.is_cuda or flat.numel() <= _ROW:
            return norm(flat)
        rows, rest = flat.tensor_split([flat.numel() - flat.numel() % _ROW])
        return torch.linalg.vector_norm(torch.cat([norm(rows.view(-1, _ROW), dim=1), norm(rest)[None]]), order)

    return torch.stack([norm_of(flat) for flat in flats])


def scale(flats: list[Tensor], factor: Tensor) -> None:
    """Multiplies the tensors by a factor, where can_clip(). A factor of one costs no pass over them."""
    from . import fused

    with on_device(factor.device):
        fused.scale(flats, factor)


def adam_numbers(group: dict[str, Any], count: int) -> tuple[float, ...]:
    """What the kernel needs of a parameter group at step number `count`."""
    lr, decay, (beta1, beta2) = float(group["lr"]), float(group["weight_decay"]), group["betas"]
    shrink, l2 = (1.0 - lr * decay, 0.0) if group["decoupled_weight_decay"] else (1.0, decay)
    step_size, root_correction = lr / (1.0 - beta1**count), math.sqrt(1.0 - beta2**count)
    return shrink, l2, 1.0 - beta1, 1.0 - beta2, step_size, root_correction, float(group["eps"])


def adam_step(*args: Any) -> None:
    from . import fused

    fused.adam_step(*args)


def checksum(tensor: Tensor) -> int:
    """A number that changes with any bit and with the order, but for a chance of 2**-48. Waits for the device."""
    words = tensor.detach().contiguous().view(-1).view(torch.uint8 if tensor.itemsize == 1 else torch.int16)
    factors = _factors()[: len(words)].to(words.device)
    sums = torch.stack([(chunk * factors[: len(chunk)]).sum() for chunk in words.split(_CHUNK)])
    return hash(tuple(sums.tolist())) % 2**64


@functools.cache
def _factors() -> Tensor:
    return torch.randint(2**62, (_CHUNK,), generator=torch.Generator().manual_seed(0), device="cpu")
