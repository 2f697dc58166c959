"""Turns a model's DTensor parameters into plain local ones, which it reads as DTensors again.

    model.parameters()     the local tensor: all that the core, the optimizer and a compiled graph's inputs see
    layer.weight           DTensor.from_local() of it, made at each read and traced into the graph

So a gradient comes back as a plain tensor with its placements settled, and takes the usual path through reduce_grad.
"""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Partial
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from ... import _hooks
from ..._zero.step.optimizers import groups_of, tables_of
from .split import Split

NO_DCP = (
    "torch.distributed.checkpoint can't take the state of a prepared model with DTensor parameters. Use "
    "deepcompile.save() and deepcompile.load(), or deepcompile.full_state_dict()."
)
successors: Any = WeakIdKeyDictionary()  # by a parameter that the model no longer has, the one in its place


def localize(model: nn.Module, runs_locally: Callable[[nn.Module], Any]) -> None:
    """Replaces the DTensor parameters. `runs_locally` may give a test for when a module wants the local tensors."""
    found = [(path, name, each) for path, module in model.named_modules() for name, each in own_dtensors(module)]
    for path, name, param in found:
        if not all(each.is_replicate() or hasattr(each, "dim") for each in param.placements):
            raise ValueError(f"{path}.{name} has the placements {param.placements}. Only shards and copies can train.")
    for path, name, param in found:
        if param not in successors:
            successors[param] = nn.Parameter(param.to_local().detach(), param.requires_grad)
            vars(successors[param]).update(vars(param))
        module, split = model.get_submodule(path), Split(param.shape, param.stride(), param.device_mesh)
        split.placements, vars(module)["_parameters"][name] = param.placements, successors[param]
        read_as(module, name, split, runs_locally(module))


def own_dtensors(module: nn.Module) -> list[tuple[str, DTensor]]:
    return [(name, each) for name, each in vars(module)["_parameters"].items() if isinstance(each, DTensor)]


def read_as(module: nn.Module, name: str, split: Split, runs_locally: Any = None) -> None:
    """Has the module read one of its parameters through the split."""
    if "_deepcompile_splits" not in vars(module):
        vars(module).update(_deepcompile_splits={}, _runs_locally=runs_locally)
        module.register_state_dict_post_hook(_show_dtensors)
        module.register_load_state_dict_pre_hook(_load_own_parts)
    vars(module)["_deepcompile_splits"][name] = split
    module.__class__ = _with_property(type(module), name)  # type: ignore[arg-type]


def splits_of(model: nn.Module) -> dict[int, tuple[nn.Module, Split]]:
    """By a parameter's id, with a module that holds it."""
    held = ((module, name) for module in model.modules() for name in vars(module).get("_deepcompile_splits", ()))
    return {
        id(vars(module)["_parameters"].get(name)): (module, vars(module)["_deepcompile_splits"][name])
        for module, name in held
    }


def follow(optimizer: Optimizer, model: nn.Module) -> None:
    """Gives an optimizer that was built on the DTensors the parameters in their place."""
    splits = splits_of(model)
    for group in groups_of(optimizer):
        for place, old in enumerate(group["params"]):
            new = old
            while new in successors:
                new = group["params"][place] = successors[new]
            for table in (table for table in tables_of(optimizer) if new is not old and old in table):
                split = splits[id(new)][1] if id(new) in splits else Split(new.shape, new.stride())
                table[new] = {key: split.cut(value) for key, value in table.pop(old).items()}


@functools.cache
def _with_property(cls: type, name: str) -> type:
    """A subclass that layers share, so that they still share their graphs."""
    members = {name: property(lambda module: _read(module, name)), "__module__": cls.__module__}
    return type(cls)(cls.__name__, (cls,), members | {"__reduce_ex__": _refuse_copy})


def _refuse_copy(*_: Any) -> NoReturn:
    raise RuntimeError("a prepared model with DTensor parameters can't be copied or pickled. Use full_state_dict().")


def _read(module: Any, name: str) -> Tensor | None:
    local, split = module._parameters[name], module._deepcompile_splits[name]
    if local is None or isinstance(local, DTensor):
        return local
    if module._runs_locally is not None and module._runs_locally(module):  # torch 2.11 can't trace a method's truth
        return local
    return split.wrap(local).to_local(grad_placements=[Partial()]) if split.is_summed else split.wrap(local)


def _show_dtensors(module: Any, entries: dict[str, Any], prefix: str, _: Any) -> None:
    """Keeps a saver from taking a part for the whole. With keep_vars, an entry stays the parameter itself."""
    if _hooks.saver():
        raise RuntimeError(NO_DCP)
    for name, split in module._deepcompile_splits.items():
        if (entry := entries.get(prefix + name)) is not None and entry is not module._parameters[name]:
            entries[prefix + name] = entry if split.is_summed else split.wrap(entry)


def _load_own_parts(module: Any, loaded: dict[str, Any], prefix: str, *_: Any) -> None:
    for name, split in module._deepcompile_splits.items():
        if prefix + name in loaded:
            loaded[prefix + name] = split.cut(loaded[prefix + name])
