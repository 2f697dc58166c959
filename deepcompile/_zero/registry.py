"""From a module, a parameter or a handle to the ModelState that it belongs to."""

import weakref
from collections.abc import Iterable
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from .._torch import compat, ops
from .._torch.modules import unwrap
from .state import ModelState

_by_module: Any = WeakIdKeyDictionary()  # the owning references
_by_param: weakref.WeakValueDictionary[int, ModelState] = weakref.WeakValueDictionary()
by_runtime: weakref.WeakValueDictionary[int, ModelState] = weakref.WeakValueDictionary()
wrapped: Any = WeakIdKeyDictionary()  # parameters that DDP or FSDP reduces


def register(state: ModelState, modules: Iterable[nn.Module]) -> None:
    _by_param.update(dict.fromkeys(state.slot_of, state))
    for module in modules:
        _by_module.setdefault(module, []).append(state)


def state_of(param: object) -> ModelState | None:
    return _by_param.get(id(param))


def any_state() -> bool:
    return bool(_by_param)


def states_of(params: Iterable[Tensor]) -> list[ModelState]:
    return list(dict.fromkeys(state for param in params if (state := state_of(param))))


def states_in(module: nn.Module) -> list[ModelState]:
    """The states of the models that the module is a part of."""
    return _by_module.get(module, [])


def models_of(state: ModelState) -> list[nn.Module]:
    """The outermost modules that hold the state."""
    modules = [module for module, states in _by_module.items() if state in states]
    children = {child for module in modules for child in module.children()}
    return [module for module in modules if module not in children]


def prepared_state(model: nn.Module, caller: str) -> ModelState:
    states = [state for state in states_of(unwrap(model).parameters()) if state.prepared]
    if len(states) != 1:
        raise RuntimeError(f"{caller} needs one prepared model, but got {len(states)}. Call deepcompile.prepare().")
    return states[0]


def locate(handle: Tensor) -> tuple[ModelState, int]:
    """The state and slot that a handle names."""
    runtime, slot = ops.load().resolve(handle)
    if (state := by_runtime.get(id(runtime))) is None:  # a runtime outlives its model until its plan has run
        raise RuntimeError("this sharded tensor's model has been deleted. Keep the model while its tensors are in use.")
    return state, slot


def forget(state: ModelState) -> None:
    for states in list(_by_module.values()):
        states[:] = [other for other in states if other is not state]


def is_unreduced(param: Tensor) -> bool:
    """Whether the parameter has a gradient that is this rank's alone."""
    if param.grad is None or state_of(param) or not dist.is_initialized() or dist.get_world_size() == 1:
        return False
    return not param.is_meta and param not in wrapped and not compat.is_traceable_wrapper_subclass(param)
