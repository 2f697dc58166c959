"""Finds the tensors in an entry of optimizer.state: in containers, in objects, and inside quantized tensors."""

import copy
import types
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ..._torch import compat


def is_plain(value: Any) -> bool:
    """Whether it is a tensor that has no others inside."""
    return isinstance(value, Tensor) and not hasattr(value, "__tensor_flatten__")


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """A copy with `function` of each tensor in its place. Values of the same structure are visited in one order."""

    def of_leaf(leaf: Any) -> Any:
        if is_plain(leaf):
            return function(leaf)
        if isinstance(leaf, Tensor):
            wrapper: Any = leaf
            names, settings = wrapper.__tensor_flatten__()
            inner = {name: of_leaf(getattr(wrapper, name)) for name in names}
            return type(wrapper).__tensor_unflatten__(inner, settings, leaf.shape, leaf.stride())
        replaced = {id(tensor): of_leaf(tensor) for tensor in _reachable(leaf, {})}
        return copy.deepcopy(leaf, replaced) if replaced or (_attributes_of(leaf) and not callable(leaf)) else leaf

    return compat.tree_map_only(object, of_leaf, value)


def replace_tensors(function: Callable[[Tensor], Tensor], holder: dict[str, Any], seen: tuple[int, ...] = ()) -> None:
    """Puts `function` of each tensor in its place. Objects and quantized tensors stay the same objects."""

    def of_leaf(leaf: Any) -> Any:
        if is_plain(leaf):
            return function(leaf)
        if id(leaf) not in seen and (attributes := _attributes_of(leaf)):
            replace_tensors(function, attributes, (*seen, id(leaf)))
        return leaf

    holder.update(
        {key: compat.tree_map_only(object, of_leaf, each) for key, each in holder.items() if tensors_in(each)}
    )


def _attributes_of(value: Any) -> dict[str, Any]:
    return {} if isinstance(value, type | types.ModuleType | Optimizer) else getattr(value, "__dict__", {})


def tensors_in(value: Any) -> list[Tensor]:
    found = []
    for tensor in _reachable(value, {}):
        if flatten := getattr(tensor, "__tensor_flatten__", None):
            found += tensors_in([getattr(tensor, name) for name in flatten()[0]])
        else:
            found.append(tensor)
    return found


def _reachable(value: Any, seen: dict[int, object]) -> Iterator[Tensor]:
    for leaf in compat.tree_leaves(value):
        if id(leaf) not in seen:
            seen[id(leaf)] = leaf
            if isinstance(leaf, Tensor):
                yield leaf
            else:
                yield from _reachable(list(_attributes_of(leaf).values()), seen)
