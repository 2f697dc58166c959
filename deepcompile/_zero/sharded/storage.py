"""A sharded tensor has no memory of its own, so code that goes around the dispatcher must get an error."""

from typing import Any, NoReturn, Self

import torch
from torch import Tensor

from ..._torch import ops

_NO_MEMORY = (
    "a stage-3 parameter or a sharded gradient has no memory to save, share or point to, since each rank holds only "
    "a part of it. Use a clone() of it, taken on every rank. To save a model, use deepcompile.save() or "
    "deepcompile.full_state_dict(), or call state_dict() or save_pretrained() inside deepcompile.gathered(). "
    "For dcp.save(), use torch's get_state_dict(). For all gradients, use deepcompile.full_grads(). If DDP is around "
    "the model, remove it: prepare() replaces it."
)


def refuse_memory_access(*args: Any, **kwargs: Any) -> NoReturn:
    raise RuntimeError(_NO_MEMORY)


def forbid_memory_access(tensor: Tensor) -> None:
    """Makes C++ code raise where it would follow a null pointer."""
    ops.load().forbid_memory_access(tensor, _NO_MEMORY)


class AbsentStorage(torch.UntypedStorage):
    """A storage with only a size and an identity, which is all that tracing and memory counters ask for."""

    device: Any = None  # the tensor's; underneath, it is a meta storage

    data_ptr = copy_ = fill_ = resize_ = byteswap = __getitem__ = __setitem__ = refuse_memory_access
    clone = cpu = to = __reduce__ = _share_fd_cpu_ = _share_filename_cpu_ = refuse_memory_access

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        storage = cls(tensor.nbytes, device="meta")
        storage.device = tensor.device
        return storage


# An attribute that refuses to be copied. In torch 2.16, dcp.async_save copies only the attributes of a tensor
# without memory, and would write whatever an empty tensor holds.
UNCOPYABLE = AbsentStorage(0, device="meta")
