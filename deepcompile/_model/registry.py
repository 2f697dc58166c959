"""From a module, a parameter or a handle to the ModelState that it belongs to."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from .._base import compat

if TYPE_CHECKING:
    from .state import ModelState

_by_module: Any = WeakIdKeyDictionary()  # the owning references
_by_param: weakref.WeakValueDictionary[int, ModelState] = weakref.WeakValueDictionary()
_by_handle: weakref.WeakValueDictionary[int, ModelState] = weakref.WeakValueDictionary()


def register(state: ModelState, modules: Iterable[nn.Module]) -> None:
    _by_param.update(dict.fromkeys(state.slot_of, state))
    for module in modules:
        _by_module.setdefault(module, []).append(state)


def register_handles(state: ModelState) -> None:
    _by_handle.update(dict.fromkeys(state.slot_of_handle, state))


def owner_of(param: object) -> ModelState | None:
    return _by_param.get(id(param))


def any_state() -> bool:
    return bool(_by_param)


def states_of(params: Iterable[Tensor]) -> list[ModelState]:
    return list(dict.fromkeys(state for param in params if (state := owner_of(param))))


def prepared_state(model: nn.Module, caller: str) -> ModelState:
    states = [state for state in states_of(unwrap(model).parameters()) if state.prepared]
    if len(states) != 1:
        raise RuntimeError(
            f"{caller} needs one prepared model, but got {len(states)}. Call deepcompile.prepare() on it first."
        )
    return states[0]


def locate(handle: Tensor) -> tuple[ModelState, int]:
    if (state := _by_handle.get(handle.data_ptr())) is None:
        raise RuntimeError("this sharded tensor's model has been deleted. Keep the model while its tensors are in use.")
    return state, state.slot_of_handle[handle.data_ptr()]


def forget(state: ModelState) -> None:
    for states in list(_by_module.values()):
        states[:] = [other for other in states if other is not state]


def plain_name(name: str) -> str:
    return name.replace("_orig_mod.", "")


def unwrap(model: nn.Module) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected the model, a torch.nn.Module, not a {type(model).__name__}.")
    while isinstance(model, compat.OptimizedModule):
        model = model.get_submodule("_orig_mod")
    return model
