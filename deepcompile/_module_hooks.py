"""What prepare() adds to the user's modules. None of it refers to the state, so a deepcopy is a plain model.

Pickled models name the hooks here: keep their names and signatures.
"""

import functools
import sys
import warnings
from collections import UserDict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from . import _hooks
from ._zero.config import Config
from ._zero.registry import state_of
from ._zero.sharded.param import ShardedParam
from ._zero.specs import AVERAGES, layers_to_widen, name_dtype_in
from ._zero.state import ModelState


def install(model: nn.Module, state: ModelState, narrows_weights: bool) -> None:
    """Adds the hooks that this model's options need."""
    install_casts(model, state.config)
    if dtype := state.config.param_dtype:
        model.register_forward_hook(functools.partial(_explain_failure, dtype), always_call=True)
    load_masters = _LoadMastersAndWarnOfCopies() if narrows_weights else _load_masters
    has_masters = any(map(state.weights.has_master, range(len(state.layout.buckets))))
    for module in model.modules():
        if next(module.parameters(recurse=False), None) is None:
            continue
        if state.config.shards_weights:
            vars(module)["_apply"] = functools.partial(_convert_all_but_shards, module)
        if has_masters:
            module.register_load_state_dict_pre_hook(load_masters)
        if has_masters or state.config.shards_weights:
            module.register_state_dict_post_hook(_show_masters)


def install_casts(model: nn.Module, config: Config) -> None:
    if not (dtype := config.param_dtype):
        return
    if config.cast_inputs:
        model.register_forward_pre_hook(functools.partial(_cast_inputs, dtype), with_kwargs=True)
    for layer in layers_to_widen(model, config):
        # Not a pair of hooks: the second couldn't tell which dtype the first had been given.
        forward = vars(layer).get("forward") or functools.partial(_class_forward, layer)
        layer.forward = functools.partial(_forward_widened, forward, dtype, next(layer.parameters()).dtype)


def _class_forward(layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return type(layer).forward(layer, *args, **kwargs)


def _forward_widened(
    forward: Callable[..., Any], narrow: torch.dtype, wide: torch.dtype, /, *args: Any, **kwargs: Any
) -> Any:
    """Runs a kept layer in its own dtype, and answers in its caller's."""
    if not any(isinstance(value, Tensor) and value.dtype == narrow for value in (*args, *kwargs.values())):
        return forward(*args, **kwargs)
    return _cast(forward(*_cast(args, wide), **_cast(kwargs, wide)), narrow)


def _explain_failure(dtype: torch.dtype, module: nn.Module, args: Any, output: Any) -> None:
    if output is None and not torch.compiler.is_compiling():
        name_dtype_in(sys.exception(), dtype)


def _cast_inputs(dtype: torch.dtype, module: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
    return _cast(args, dtype), _cast(kwargs, dtype)


def _cast(value: Any, dtype: torch.dtype) -> Any:
    """Casts the floating tensors in a value. A container with none stays the same object: forward may change it."""
    if isinstance(value, Tensor):
        return value.to(dtype) if value.is_floating_point() and value.dtype != dtype else value
    is_mapping = isinstance(value, dict | UserDict)
    if not is_mapping and type(value) not in (list, tuple) and not hasattr(value, "_fields"):
        return value
    items = list(value.values() if is_mapping else value)
    cast = [_cast(item, dtype) for item in items]
    if all(new is old for new, old in zip(cast, items, strict=True)):
        return value
    if is_mapping:
        mapping = value.copy()
        for key, item in zip(value, cast, strict=True):
            mapping[key] = item
        return mapping
    return type(value)(*cast) if hasattr(value, "_fields") else type(value)(cast)


def _do_nothing(*_: Any) -> None:
    """Takes the place of hooks that older pickles name."""


refuse_running_ddp = _refuse_resized = _do_nothing


def _show_masters(module: nn.Module, entries: dict[str, Any], prefix: str, _: Any) -> None:
    if saver := _hooks.saver():
        saver.show_masters(module, entries, prefix)


def _load_masters(module: nn.Module, loaded: dict[str, Any], prefix: str, *_: Any) -> None:
    """Gives the masters every bit of what load_state_dict() rounds into the 16-bit weights."""
    for name, param in module.named_parameters(recurse=False):
        value: Any = loaded.get(prefix + name)
        is_whole = isinstance(value, Tensor) and not isinstance(value, ShardedParam) and value.shape == param.shape
        if is_whole and (state := state_of(param)):
            slot = state.slot_of[id(param)]
            state.weights.write_master(slot, state.shard.of_param(slot, value.detach()))
            state.weights.maybe_edited.add(state.layout.slots[slot].bucket)  # the module may yet load something else


class _LoadMastersAndWarnOfCopies:
    """_load_masters(), which also warns of a deepcopy. Every module with parameters holds it, so it sees any."""

    def __call__(self, *args: Any) -> None:
        _load_masters(*args)

    def __deepcopy__(self, memo: dict[int, Any]) -> Callable[..., None]:
        warnings.warn(f"this copy of a prepared model has the 16-bit weights of param_dtype. {AVERAGES}", stacklevel=1)
        return _load_masters


def _convert_all_but_shards(module: nn.Module, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
    """Module._apply(), less the sharded parameters, which that would swap out even where it changes nothing."""
    own = vars(module)["_parameters"]
    sharded = {name: param for name, param in own.items() if isinstance(param, ShardedParam)}
    for name, param in sharded.items():
        converted = convert(torch.empty(1, dtype=param.dtype, device=param.device))
        if (converted.dtype, converted.device) != (param.dtype, param.device):
            raise RuntimeError(
                f"{name} can't change its dtype or device after prepare(). Pass param_dtype= and device= to it."
            )
        if converted.is_cpu and converted.is_shared():
            raise RuntimeError(f"{name} is sharded, so share_memory() can't share it. Share a deepcopy of the model.")
    own.update(dict.fromkeys(sharded))
    try:
        return type(module)._apply(module, convert, recurse)
    finally:
        own.update(sharded)
