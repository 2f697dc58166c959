"""A checksum that is computed on the tensor's own device."""

import functools

import torch
from torch import Tensor

_CHUNK = 2**20  # words, which bounds the temporaries


def checksum(tensor: Tensor) -> int:
    """A number that changes with any bit and with the order, but for a chance of 2**-48. Waits for the device."""
    words = tensor.detach().contiguous().view(-1).view(torch.uint8 if tensor.itemsize == 1 else torch.int16)
    factors = _factors()[: len(words)].to(words.device)
    sums = torch.stack([(chunk * factors[: len(chunk)]).sum() for chunk in words.split(_CHUNK)])
    return hash(tuple(sums.tolist())) % 2**64


@functools.cache
def _factors() -> Tensor:
    return torch.randint(2**62, (_CHUNK,), generator=torch.Generator().manual_seed(0), device="cpu")
