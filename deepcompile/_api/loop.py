"""What a training loop calls on a model, prepared or not."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .._base import compat
from .._base.modules import is_quantized, plain_name, unwrap
from .._model.registry import owner_of, states_of
from .._model.state import ModelState
from .._model.state_dict import StateDict, has_master
from .._model.weights import with_edits
from .alone import adopt


@contextlib.contextmanager
def no_sync(model: nn.Module) -> Iterator[None]:
    """Backwards inside accumulate without communicating at stages 0 and 1, and skip grad_transform."""
    model = unwrap(model)
    adopt.paused.append(model)
    for state in states_of(compat.parameters(model)):
        state.runtime.sync = False
    try:
        with model.no_sync() if isinstance(model, DistributedDataParallel) else contextlib.nullcontext():
            yield
    finally:
        adopt.paused.remove(model)
        for state in states_of(compat.parameters(model)):
            state.runtime.sync = not adopt.is_paused(state)


@torch.compiler.disable
@torch.no_grad()
def clip_grad_norm_(model: nn.Module, max_norm: float) -> Tensor:
    """Scales the gradients to a 2-norm of at most `max_norm`, and returns the norm they had. Collective."""
    if not max_norm >= 0:
        raise ValueError(f"max_norm must be zero or more, not {max_norm!r}.")
    params = compat.parameters(unwrap(model))
    states = states_of(params)
    for state in states:
        state.gradients.flush("clip_grad_norm_()")
    if len(states) != 1 or states[0].slot_of.keys() != {id(param) for param in params if not is_quantized(param)}:
        return nn.utils.clip_grad_norm_(params, max_norm)
    return states[0].gradients.clip(max_norm)


@torch.no_grad()
def full_state_dict(model: nn.Module, *, rank0_only: bool = False, trainable_only: bool = False) -> dict[str, Any]:
    """The plain model's state_dict(), as whole CPU tensors at master precision. Collective.

    With `rank0_only`, other ranks get an empty dict. Buffers are this rank's own.
    """
    module = unwrap(model)
    shown = StateDict(module)
    if trainable_only:
        shown.keep_trainable()
    shown.check_complete("full_state_dict()", trainable_only=trainable_only, required=trainable_only)
    # What a hook made of a 16-bit weight must be made again of the master.
    again = any(map(has_master, shown.hidden.values()))
    entries = dict([*module.named_parameters(), *module.named_buffers()]) if again else shown.entries
    states = [state for state in states_of([*entries.values(), *shown.hidden.values()]) if state.prepared]
    rank = states[0].ranks.rank if states else torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
    keep = rank == 0 or not rank0_only
    wanted = set(map(id, entries.values()))
    copies: dict[int, Tensor | None] = {}
    for state in states:
        copies |= _whole_copies(state, wanted, state.weights.precise_shard, "full_state_dict()", keep)
    for value in entries.values():
        if isinstance(value, Tensor) and id(value) not in copies:
            copies[id(value)] = value.detach().to("cpu", copy=True)
    if not keep:
        return {}
    whole: dict[str, Any] = {key: copies.get(id(value), value) for key, value in entries.items()}
    if again:
        whole = shown.over(whole)
    return {plain_name(key): whole[key] for key in shown.entries}


@torch.no_grad()
def full_grads(model: nn.Module) -> dict[str, Tensor | None]:
    """Each parameter's whole reduced gradient as a CPU tensor, or None. Collective."""
    params = dict(unwrap(model).named_parameters())
    copies: dict[int, Tensor | None] = {}
    for state in states_of(params.values()):
        state.gradients.flush("full_grads()")
        state.runtime.apply_scale()
        wanted = {id(param) for param in params.values() if param.grad is not None}
        copies |= _whole_copies(state, wanted, functools.partial(_reduced_shard, state), "full_grads()", keep=True)
    for name, param in params.items():
        if param.grad is not None and not owner_of(param):
            if adopt.is_unreduced(param):
                raise RuntimeError(
                    f"nothing has reduced the gradient of {name}. Call deepcompile.prepare() on the model."
                )
            copies[id(param)] = param.grad.to("cpu", copy=True)
    return {plain_name(name): copies.get(id(param)) for name, param in params.items()}


def _reduced_shard(state: ModelState, bucket: int) -> Tensor:
    shard = state.runtime.bucket(bucket).reduced
    return shard.to(state.layout.buckets[bucket].master_dtype) if state.prepared else shard


def _whole_copies(
    state: ModelState, wanted: set[int], shard_of: Callable[[int], Tensor], purpose: str, keep: bool
) -> dict[int, Tensor | None]:
    """By the parameter's id. One bucket at a time is whole on the device."""
    copies: dict[int, Tensor | None] = {}
    for index, bucket in enumerate(state.layout.buckets):
        if slots := [slot for slot in bucket.slots if id(state.params[slot]) in wanted]:
            whole = state.gather(shard_of(index), index, purpose)
            for slot in slots:
                copies[id(state.params[slot])] = (
                    state.layout.slots[slot].view(whole).to("cpu", copy=True) if keep else None
                )
    return copies


@contextlib.contextmanager
def gathered(model: nn.Module) -> Iterator[None]:
    """Whole parameters of a model or submodule, for each rank to use on its own. Collective.

    On leaving, rank 0's edits become every rank's, in the shards and the master weights.
    """
    params = list(unwrap(model).parameters())
    with contextlib.ExitStack() as stack:
        for state in states_of(params):
            if state.prepared:
                slots = sorted(state.slot_of[id(param)] for param in params if id(param) in state.slot_of)
                stack.enter_context(_holding(state, slots))
        yield


@contextlib.contextmanager
def _holding(state: ModelState, slots: list[int]) -> Iterator[None]:
    buckets = sorted({state.layout.slots[slot].bucket for slot in slots})
    state.ranks.meet(f"gathered(), for buckets {buckets}")
    held = {bucket: state.runtime.hold(bucket) for bucket in buckets if state.config.shards_weights}
    state.weights.maybe_edited.update(held)
    try:
        yield
        state.ranks.meet("the end of gathered()")
        for whole in held.values() or [state.params[slot].data for slot in slots]:
            state.ranks.broadcast(whole)
    finally:
        for bucket, whole in held.items():
            state.weights.flats[bucket].copy_(with_edits(state.weights.flats[bucket], state.shard.of_bucket(whole)))
            state.runtime.unhold(bucket)
