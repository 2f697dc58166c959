"""What prepare() adds to the user's modules. None of it refers to the state, so a deepcopy is a plain model."""

import functools
from collections import UserDict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ._registry import owner_of
from ._sharded.param import ShardedParam
from ._state import ModelState


def install(model: nn.Module, state: ModelState) -> None:
    if dtype := state.config.param_dtype:
        model.register_forward_pre_hook(functools.partial(_cast_inputs, dtype), with_kwargs=True)
    has_masters = any(bucket.trainable and bucket.master_dtype != bucket.dtype for bucket in state.layout.buckets)
    for module in model.modules():
        if next(module.parameters(recurse=False), None) is None:
            continue
        if state.config.zero_stage == 3:
            vars(module)["_apply"] = functools.partial(_convert_all_but_shards, module)
        if has_masters:
            module.register_load_state_dict_pre_hook(_load_masters)


def _cast_inputs(dtype: torch.dtype, module: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
    return _cast(args, dtype), _cast(kwargs, dtype)


def _cast(value: Any, dtype: torch.dtype) -> Any:
    """Containers with nothing to cast stay the same objects, since forward may change them."""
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


def _load_masters(module: nn.Module, loaded: dict[str, Any], prefix: str, *_: Any) -> None:
    """load_state_dict() rounds into the 16-bit weights; the masters get every bit."""
    for name, param in module.named_parameters(recurse=False):
        value: Any = loaded.get(prefix + name)
        is_whole = isinstance(value, Tensor) and not isinstance(value, ShardedParam) and value.shape == param.shape
        if is_whole and (state := owner_of(param)):
            slot = state.slot_of[id(param)]
            state.write_master(slot, state.own_part(slot, value.detach()))
            state.maybe_edited.add(state.layout.slots[slot].bucket)  # the module may yet load something else


def _convert_all_but_shards(module: nn.Module, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
    """Module.to() would swap out a tensor subclass even where it changes nothing."""
    own = vars(module)["_parameters"]
    sharded = {name: param for name, param in own.items() if isinstance(param, ShardedParam)}
    for name, param in sharded.items():
        converted = convert(torch.empty(0, dtype=param.dtype, device=param.device))
        if (converted.dtype, converted.device) != (param.dtype, param.device):
            raise RuntimeError(
                f"{name} can't change its dtype or device after prepare(). Pass param_dtype= and device= to it."
            )
    own.update(dict.fromkeys(sharded))
    try:
        return type(module)._apply(module, convert, recurse)
    finally:
        own.update(sharded)
