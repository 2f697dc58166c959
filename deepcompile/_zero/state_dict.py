"""A model's state_dict(), where hooks or overrides may show copies of a parameter in its place, or leave it out."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from .._torch import compat
from .._torch.modules import plain_name
from .registry import state_of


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
    hooks = [each for each in compat.state_dict_hooks(module) if "_show_masters_to_dcp" not in repr(each)]
    for method in ("state_dict", "_save_to_state_dict"):
        if getattr(getattr(module, method), "__func__", None) is not getattr(nn.Module, method):
            hooks.append(getattr(module, method))
    functions = [getattr(hook, "func", hook) for hook in hooks]
    return [f"the hook {getattr(function, '__qualname__', type(function).__name__)}" for function in functions]
