"""Rewrites a graph as the core does, cuts it at one level of recomputing, and estimates its memory."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from torch.fx import GraphModule

from ..._backend import edges
from ..._backend.records import GraphRecord
from ..._backend.rewriter import Graphs, Rewriter
from . import recompute
from .footprint import Footprint, estimate
from .recompute import Cut, Leanest, Option


class LevelRewriter(Rewriter):
    def __init__(self, cut: Cut | Leanest, is_first: bool, *args: Any) -> None:
        """The first to be compiled uses the record of Dynamo's graph, and each later one a record of its own."""
        super().__init__(*args)
        self._cut, self.identity = cut, f"{self.identity} {cut}"
        if not is_first:
            self.record = self.record.variant()
        self.record.key += repr(cut)

    def partition(self, joint: GraphModule, usual: Callable[[GraphModule], Graphs]) -> Graphs:
        numbers = edges.number_edges(joint)

        def footprint(forward: GraphModule, backward: GraphModule) -> Footprint:
            gradients = edges.find_gradients(backward, numbers, self.names)
            return estimate(forward, backward, {each.output for each in gradients})

        cut, others = self._cut, list[Option]()
        if isinstance(cut, Leanest):
            (cut, _), *others = recompute.survey(joint, usual, footprint, cut.repeats)
        graphs = recompute.apply(cut, joint, usual)
        self._note([Option(cut, footprint(*graphs)), *others])
        return graphs

    def rewrite(self, module: GraphModule, kind: str) -> None:
        if kind == "inference":
            self._note([Option(Cut(), estimate(module, None))])
        super().rewrite(module, kind)

    def _note(self, options: list[Option]) -> None:
        self.record.notes["levels"] = [(cut, asdict(footprint)) for cut, footprint in options]


def options_of(record: GraphRecord) -> list[Option]:
    """The graph's levels, from the one that was compiled to the fastest."""
    return [Option(Cut(*cut), Footprint.from_json(each)) for cut, each in record.notes["levels"]]
