"""Copies of a model's whole weights or gradients, on the CPU."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._torch.modules import plain_name, unwrap
from .registry import is_unreduced, state_of, states_of
from .state import ModelState
from .state_dict import StateDict, has_master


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
        if param.grad is not None and not state_of(param):
            if is_unreduced(param):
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
    """The wanted parameters' values, by id. One bucket at a time is whole on the device."""
    copies: dict[int, Tensor | None] = {}
    for index, bucket in enumerate(state.layout.buckets):
        if slots := [slot for slot in bucket.slots if id(state.params[slot]) in wanted]:
            whole = state.gather(shard_of(index), index, purpose)
            for slot in slots:
                copies[id(state.params[slot])] = (
                    state.layout.slots[slot].view(whole).to("cpu", copy=True) if keep else None
                )
    return copies
