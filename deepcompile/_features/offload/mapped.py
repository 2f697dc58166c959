"""Tensors of the device whose memory is the host's.

A GPU can address pinned memory. So every kernel, edit and save works on such a tensor as on any other, in the order
of its stream, and only slower.
"""

import weakref

import torch
from torch import Tensor

from ..._zero.kernels import on_device


class _Pinned:
    def __init__(self, nbytes: int, device: torch.device) -> None:
        memory = torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)
        self.address = memory.data_ptr()
        data = self.address, False  # not read-only
        self.__cuda_array_interface__ = {"shape": (nbytes,), "typestr": "|u1", "data": data, "version": 2}
        # Torch's allocator doesn't know of the kernels that use it, and would hand it out while they run.
        weakref.finalize(self, lambda _: torch.cuda.synchronize(device), memory).atexit = False


def empty_mapped(numel: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A flat tensor in host memory. Freeing it waits for the device, so it is for what lasts."""
    with torch.inference_mode(False), on_device(device):
        if device.type != "cuda":
            return torch.empty(numel, dtype=dtype, device=device)
        pinned = _Pinned(numel * dtype.itemsize, device)
        mapped = torch.as_tensor(pinned, device=device)
        if mapped.data_ptr() != pinned.address:
            raise RuntimeError(f"{device} can't address pinned host memory. Use offload_params=False.")
        return mapped.view(dtype)
