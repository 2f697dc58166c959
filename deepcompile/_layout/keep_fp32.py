"""The parameters that param_dtype leaves alone: those that keep_fp32 names, and those that transformers marks."""

import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from inspect import getattr_static

import torch
from torch import nn

from .._base.config import Config
from .._base.modules import plain_name

_MARKS: dict[torch.dtype | None, tuple[str, ...]] = {
    torch.bfloat16: ("_keep_in_fp32_modules_strict",),
    torch.float16: ("_keep_in_fp32_modules_strict", "_keep_in_fp32_modules"),
}
# What peft and torch's checkpoint wrapper insert into a parameter's name.
_WRAPPERS = re.compile(r"\b(base_layer|original_module|modules_to_save\.\w+|_checkpoint_wrapped_module)\.")


def kept_params(model: nn.Module, config: Config) -> set[int]:
    """Their ids."""
    return _named_by_user(model, config) | set(_marked_by_transformers(model, config))


def layers_to_widen(model: nn.Module, config: Config) -> Iterator[nn.Module]:
    """Kept layers that can't mix dtypes: torch's own, and the norms that the user named.

    Any other module may do its own casts, and return fp32 on purpose.
    """
    kept, named = kept_params(model, config), _named_by_user(model, config)
    for module in model.modules() if kept else ():
        own = {id(param) for param in module.parameters()}
        from_torch = type(module).forward.__module__.startswith("torch.nn.") and not _is_container(module)
        if own and own <= kept and (from_torch or (own <= named and "Norm" in type(module).__name__)):
            yield module


def _is_container(module: nn.Module) -> bool:
    return type(module).forward is nn.Module.forward or isinstance(module, nn.Sequential)


def _named_by_user(model: nn.Module, config: Config) -> set[int]:
    found: set[int] = set()
    for pattern in config.keep_fp32:
        matches = {id(param) for name, param in _names(model) if fnmatchcase(f".{name}.", f"*.{plain_name(pattern)}.*")}
        if not matches:
            raise ValueError(
                f"keep_fp32 has {pattern!r}, which matches no parameter. A pattern stands for whole parts of a name "
                f"such as {next(_names(model))[0]!r}; use * for the rest of a part."
            )
        found |= matches
    return found


def _marked_by_transformers(model: nn.Module, config: Config) -> Iterator[int]:
    """As in from_pretrained(): a mark is a regular expression, found anywhere in a name."""
    keys = _MARKS.get(config.param_dtype, ())
    for module in model.modules():
        # A static look-up, because peft's wrappers pass on the marks of the model inside.
        if marks := [mark for key in keys for mark in getattr_static(module, key, None) or ()]:
            marked = re.compile("|".join(marks).replace("*", ".*"))
            yield from (id(p) for name, p in _names(module) if p.dtype == torch.float32 and marked.search(name))


def _names(model: nn.Module) -> Iterator[tuple[str, nn.Parameter]]:
    """Every name of each parameter, with and without the wrappers around its module."""
    for name, param in model.named_parameters(remove_duplicate=False):
        yield plain_name(name), param
        yield _WRAPPERS.sub("", plain_name(name)), param
