"""A model's state_dict(), in which hooks may copy or drop parameters, and whole copies of it and of its gradients."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._torch import compat
from .._torch.modules import plain_name, unwrap
from .registry import is_unreduced, state_of, states_of
from .state import ModelState


class StateDict:
    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.entries: dict[str, Any] = module.state_dict(keep_vars=True)
        shown = set(map(id, self.entries.values()))
        self.hidden = {name: param for name, param in module.named_parameters() if id(param) not in shown}

    def keep_trainable(self) -> None:
        if any(param.requires_grad for param in self.hidden.values()):
            with torch.enable_grad():  # so that a hook's copy of a trainable parameter requires grad
                self.entries = self.module.state_dict(keep_vars=True)
        self.entries = {key: value for key, value in self.entries.items() if getattr(value, "requires_grad", False)}

    def check_complete(self, call: str, *, trainable_only: bool, required: bool) -> None:
        """Checks that the tensors which hooks made are large enough to hold the hidden parameters.

        If they aren't it warns, or raises if the trainable ones are `required` and don't fit.
        """
        own = set(map(id, [*self.module.parameters(), *self.module.buffers()]))
        made = [value for value in self.entries.values() if isinstance(value, Tensor) and id(value) not in own]
        room = sum(value.numel() * value.itemsize for value in made)
        for name, param in sorted(self.hidden.items(), key=lambda item: not item[1].requires_grad):
            room -= param.numel() * param.itemsize
            if room < 0 and (param.requires_grad or not trainable_only):
                message = self.blame(name, f"{call} can't keep all its values")
                if required and param.requires_grad:
                    raise RuntimeError(message)
                return warnings.warn(message, stacklevel=1)

    def blame(self, name: str, consequence: str) -> str:
        """An error message about the entry or parameter `name`."""
        above = [module for prefix, module in self.module.named_modules() if name.startswith(prefix and f"{prefix}.")]
        hooks = [hook for module in above for hook in _hooks_of(module)] or ["a state-dict hook"]
        return (
            f"{' or '.join(dict.fromkeys(hooks))} replaces or drops {plain_name(name)} in state_dict(), so "
            f"{consequence}. Train without that hook, and add it to the plain model that loads the exported weights."
        )

    def over(self, tensors: dict[str, Tensor]) -> dict[str, Any]:
        """The entries as they would be if the model had these parameters and buffers."""
        return torch.func.functional_call(_Caller(self.module), {f"module.{k}": v for k, v in tensors.items()})


class _Caller(nn.Module):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self) -> dict[str, Any]:
        return self.module.state_dict(keep_vars=True)


def has_master(param: Tensor) -> bool:
    """Whether the parameter is only the rounding of more precise values."""
    if not (state := state_of(param)) or not state.prepared:
        return False
    return state.weights.has_master(state.layout.slots[state.slot_of[id(param)]].bucket)


def _hooks_of(module: nn.Module) -> list[str]:
    """The names of all that can change this module's entries."""
    hooks = [each for each in compat.state_dict_hooks(module) if "_show_masters" not in repr(each)]
    for method in ("state_dict", "_save_to_state_dict"):
        if getattr(getattr(module, method), "__func__", None) is not getattr(nn.Module, method):
            hooks.append(getattr(module, method))
    functions = [getattr(hook, "func", hook) for hook in hooks]
    return [f"the hook {getattr(function, '__qualname__', type(function).__name__)}" for function in functions]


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
    rank = states[0].job.rank if states else torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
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
                raise RuntimeError(f"nothing has reduced the gradient of {name}. Call deepcompile.prepare() first.")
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
                place = state.layout.slots[slot]
                view = place.spec.split.whole(place.view(whole)) if place.spec.split else place.view(whole)
                copies[id(state.params[slot])] = view.to("cpu", copy=True) if keep else None
    return copies
