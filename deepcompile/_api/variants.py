"""One Dynamo graph, compiled for each way of keeping its activations when that is first wanted."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .._base import compat, observed
from .._graph.records import GraphRecord
from .._layout.calls import Activations


class Variant(NamedTuple):
    run: Callable[..., Any]
    record: GraphRecord
    accepts: Callable[[Sequence[int]], bool] = lambda sizes: True  # besides Dynamo's guards


class Variants:
    """They are numbered by level, from the leanest to the fastest. A graph that recomputes nothing has just one."""

    def __init__(self, first: Variant, inputs: list[Any], compile_as: Callable[..., Variant]) -> None:
        """Dynamo is still at work here. `compile_as` takes a cut, inputs and a record."""
        self._compiled, self.record = {0: first}, first.record
        self._symbols = {index: str(value) for index, value in enumerate(inputs) if compat.is_symbolic_size(value)}
        self._footprints = first.record.footprints()
        self._at = functools.lru_cache(maxsize=64)(self._estimate)
        self.fastest = len(self._footprints) - 1
        if self.fastest:
            self._compile_as, self._context = compile_as, compat.LaterCompile(inputs)

    def options(self, args: Sequence[Any]) -> Sequence[Activations]:
        """The same object for the same shapes."""
        return self._at(self._sizes(args))

    def nearest(self, level: int, args: Sequence[Any]) -> int:
        """The level itself, or else the next leaner one that can run these arguments."""
        for candidate in range(level, 0, -1):
            if candidate not in self._compiled and not observed.recording():
                self._compile(candidate)
            if candidate in self._compiled and self._compiled[candidate].accepts(self._sizes(args)):
                return candidate
        return 0

    def __getitem__(self, level: int) -> Variant:
        return self._compiled[level]

    def _sizes(self, args: Sequence[Any]) -> tuple[int, ...]:
        return tuple(args[index] for index in self._symbols)

    def _estimate(self, sizes: tuple[int, ...]) -> list[Activations]:
        values = dict(zip(self._symbols.values(), sizes, strict=True))
        return [footprint.at(values) for footprint in self._footprints]

    def _compile(self, level: int) -> None:
        cut = self.record.options[level].cut
        record = GraphRecord(
            f"{self.record.key}-{cut.share}", self.record.graph_break, self.record.params, is_variant=True
        )
        with self._context.resumed() as inputs:
            variant = self._compile_as(cut, inputs, record)
            self._compiled[level] = variant._replace(accepts=self._context.guards())
