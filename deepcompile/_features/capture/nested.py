"""Takes the tensors out of arguments or results, and puts others in their places."""

import dataclasses
from collections import UserDict
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from ..._torch import extras


class Nested:
    """A value split into leaves and form. Beyond torch's pytrees it opens dataclasses, namespaces and UserDicts."""

    def __init__(self, value: Any) -> None:
        self.tensors: list[Tensor] = []  # each once
        self.others: list[Any] = []
        self.form: list[Any] = []  # all but the leaves, to compare
        self.value, self._build = value, self._open(value)

    def with_tensors(self, tensors: list[Tensor]) -> Any:
        return self._build(tensors)

    def _open(self, value: Any) -> Callable[[list[Tensor]], Any]:
        leaves, tree = extras.tree_flatten(value)
        self.form.append(repr(tree))
        builders = list(map(self._open_leaf, leaves))
        return lambda tensors: tree.unflatten([build(tensors) for build in builders])

    def _open_leaf(self, leaf: Any) -> Callable[[list[Tensor]], Any]:
        if isinstance(leaf, Tensor):
            index = next((index for index, known in enumerate(self.tensors) if known is leaf), len(self.tensors))
            self.tensors[index : index + 1] = [leaf]
            self.form.append(index)
            return lambda tensors: tensors[index]
        self.form.append(type(leaf))
        is_record = isinstance(leaf, UserDict | SimpleNamespace) or dataclasses.is_dataclass(type(leaf))
        if not is_record or not hasattr(leaf, "__dict__"):
            self.others.append(leaf)
            return lambda tensors: leaf
        kind: Any = type(leaf)
        build = self._open(vars(leaf))

        def rebuild(tensors: list[Tensor]) -> Any:
            record = kind.__new__(kind)
            vars(record).update(build(tensors))
            return record

        return rebuild
