"""Sees through the wrapper that torch.compile puts around a module."""

from torch import nn

from . import compat


def plain_name(name: str) -> str:
    return name.replace("_orig_mod.", "")


def unwrap(model: nn.Module) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected the model, a torch.nn.Module, not a {type(model).__name__}.")
    while isinstance(model, compat.OptimizedModule):
        model = model.get_submodule("_orig_mod")
    return model
