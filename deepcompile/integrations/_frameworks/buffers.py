"""Gives every rank rank 0's buffers, as DDP does before the forward that follows an averaged one.

Here that is done after each step, where all ranks are sure to be: one rank may evaluate the model by itself. It is
also done between two training forwards, since the second may read what the first wrote.
"""

import weakref
import zlib
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ... import _hooks
from ..._torch import compat, extras
from ..._zero.kernels import checksum
from ..._zero.state import ModelState

_SMALL = 2**16  # bytes. Such buffers are sent in one piece without a look, for which the host would wait for the GPU

_of_model: weakref.WeakKeyDictionary[nn.Module, "_Buffers"] = weakref.WeakKeyDictionary()


class Broadcasts:
    """Broadcasts the buffers of the models that a framework trains."""

    def __init__(self) -> None:
        self._models: list[weakref.ref[nn.Module]] = []
        self._hooks: weakref.WeakKeyDictionary[Optimizer, Any] = weakref.WeakKeyDictionary()

    def add(self, model: nn.Module, state: ModelState, optimizers: list[Optimizer], watch_forward: bool) -> None:
        if state.ranks.size == 1 or next(model.buffers(), None) is None:
            return
        if model not in _of_model and watch_forward and extras.persistent_buffers(model):
            model.register_forward_pre_hook(before_forward)
        _of_model[model] = _Buffers(state)
        if weakref.ref(model) not in self._models:
            self._models.append(weakref.ref(model))
        for optimizer in optimizers:
            if optimizer not in self._hooks:
                self._hooks[optimizer] = optimizer.register_step_post_hook(self._after_step)

    def _after_step(self, *_: Any) -> None:
        for reference in self._models:
            if (model := reference()) is not None:
                _of_model[model].broadcast(model)


def before_forward(model: nn.Module, args: Any) -> None:
    """Broadcasts the buffers if a forward may have changed them. Pickled models name this; there it does nothing."""
    if torch.compiler.is_compiling() or _hooks.observer or not (model.training and torch.is_grad_enabled()):
        return
    if buffers := _of_model.get(model):
        if buffers.is_due:
            buffers.broadcast(model)
        buffers.is_due = buffers.state.runtime.sync


class _Buffers:
    def __init__(self, state: ModelState) -> None:
        self.state, self.is_due = state, False
        self._first_seen: dict[str, tuple[Any, int]] = {}  # by name: the place and version, and the checksum

    @torch.no_grad()
    def broadcast(self, model: nn.Module) -> None:
        """Sends rank 0's buffers, except those whose shapes differ between the ranks, such as a growing cache."""
        ranks, self.is_due = self.state.ranks, False
        buffers = {name: each for name, each in model.named_buffers() if each.device == ranks.device}
        persistent = set(map(id, extras.persistent_buffers(model)))
        ours = {
            name: (tuple(each.shape), str(each.dtype), self._checksum(name, each, id(each) in persistent))
            for name, each in buffers.items()
        }
        ranks.meet(purpose := "the broadcast of buffers")
        digest = zlib.crc32(repr(ours).encode())
        most, negated_least = ranks.maximum([digest, -digest], purpose)
        by_rank: list[Any] = [ours] if most == -negated_least else ranks.gather(ours)
        small = []
        for name, first in by_rank[0].items():
            forms = [each.get(name, ()) for each in by_rank]
            if any(form[:2] != first[:2] for form in forms):
                continue
            if all(form[2] is None for form in forms):
                small.append(buffers[name].data.view(-1).view(torch.uint8))  # .data: a backward may still need it
            elif any(form != first for form in forms):
                ranks.broadcast(buffers[name].data)
        if small:
            ranks.broadcast(flat := torch.cat(small))
            torch.split_with_sizes_copy(flat, [len(each) for each in small], out=small)

    def _checksum(self, name: str, buffer: Tensor, is_persistent: bool) -> int | None:
        """A large buffer's checksum, else None. A table that no checkpoint holds is read again only after a write."""
        if buffer.nbytes <= _SMALL and buffer.is_contiguous():
            return None
        if is_persistent or buffer.is_inference():
            return checksum(buffer)
        stamp = buffer.data_ptr(), compat.version_of(buffer)
        if name not in self._first_seen:
            self._first_seen[name] = stamp, checksum(buffer)
        first_stamp, value = self._first_seen[name]
        return value if stamp == first_stamp else checksum(buffer)
