"""Runs one of Dynamo's graphs at the level that the planner chooses, and compiles each when it is first wanted."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import Any, NamedTuple

from torch import nn
from torch.fx import GraphModule

from ... import _hooks
from ..._backend import Compilation, edges
from ..._backend.records import GraphRecord
from ..._backend.rewriter import Graphs, Rewriter
from ..._torch import compat, extras
from ..._zero.registry import state_of, states_of
from . import recompute
from .calls import Activations, Call
from .footprint import Footprint, estimate
from .ledger import Entry
from .planner import Planner, planners
from .recompute import Cut, Leanest, Option

_CHECKPOINT = "torch.utils.checkpoint"


class Variant(NamedTuple):
    run: Callable[..., Any]
    accepts: Callable[[Sequence[int]], bool] = lambda sizes: True  # besides Dynamo's guards


def compile_with_levels(compilation: Compilation, inputs: list[Any]) -> Callable[..., Any]:
    """Compiles a graph with its levels. It is the core's compile_graph hook, once any model has had a budget."""
    return Variants(compilation, inputs).run


def _any_model_recomputes() -> bool:
    return any(planner.model.options.recompute for planner in planners.values())


def _first_cut(inputs: list[Any]) -> Cut | Leanest:
    """Chooses how to cut a graph at first. It must be ready to recompute if any model does: models share graphs."""
    if not (params := [each for each in inputs if isinstance(each, nn.Parameter)]):
        return Cut()
    if not _any_model_recomputes():
        compat.recompile_when(_any_model_recomputes, 'a model has recompute="auto"')
        return Cut()
    return Leanest.of(inputs, sum(param.numel() for state in states_of(params) for param in state.params))


class Variants:
    """A graph's levels, from the leanest to the fastest. One that recomputes nothing has just one."""

    def __init__(self, compilation: Compilation, inputs: list[Any]) -> None:
        first = compilation.compile(inputs, functools.partial(LevelRewriter, _first_cut(inputs), True))
        self._levels = options_of(first.record)
        self._first = int(self._levels[0].cut.in_tiles)  # the level that has been compiled, and takes any arguments
        self._compiled = {self._first: Variant(first.run)}
        self._symbols = {index: str(value) for index, value in enumerate(inputs) if extras.is_symbolic_size(value)}
        if self._first and self._symbols:
            # Nothing leaner could stand in for tiles, so Dynamo must guard the sizes that Inductor assumes for them.
            self._compiled[0] = Variant(compilation.compile(inputs, self._rewriter(0)).run)
        self._params = list(compilation.names)
        is_data = [getattr(value, "requires_grad", False) and not isinstance(value, nn.Parameter) for value in inputs]
        self._activations = [index for index, holds in enumerate(is_data) if holds]
        self._options_at = functools.lru_cache(maxsize=64)(self._estimate)  # the same object for the same shapes
        self._fastest = len(self._levels) - 1
        if self._fastest:
            self._compilation, self._context = compilation, extras.LaterCompile(inputs)

    def run(self, *args: Any) -> Any:
        """Runs the graph, and tells every planner of the call. That of the graph's own model chooses the level."""
        if not planners:
            return self._compiled[self._nearest(self._fastest, args)].run(*args)
        state = state_of(args[self._params[0]]) if self._params else None
        own, watching = planners.get(state) if state else None, list(planners.values())
        call, level, is_open = self._describe(own, args)
        calls = {planner: call if planner is own else replace(call, may_park=False) for planner in watching}
        wanted = {each: each.before_graph(calls[each], len(self._params), each is own) for each in watching}
        level = wanted[own] if own and is_open else level
        level = self._nearest(self._distinct(level, args), args)
        option = level if is_open else 0  # a call at a fixed level has one option
        parkers = {planner: planner.make_way(call, option) for planner in watching}
        parker = parkers[own] if own and call.may_park else None
        with parker.collecting(args) if parker else contextlib.nullcontext():
            outputs = self._compiled[level].run(*args)
        nodes = (getattr(output, "grad_fn", None) for output in outputs)
        if not compat.in_backward() and (node := next(filter(None, nodes), None)):
            recomputed = self._levels[level].footprint.recomputed
            for planner in watching:
                planner.after_graph(Entry(calls[planner], option, recomputed, planner is own), node)
        return outputs

    def _describe(self, own: Planner | None, args: Sequence[Any]) -> tuple[Call, int, bool]:
        """The call as planners see it, its level, and whether its own planner may choose another."""
        options, hooks = self._options_at(self._sizes(args)), compat.saved_tensor_hooks()
        recomputes = own is not None and own.model.options.recompute
        may_park = bool(own and own.parker) and hooks in (None, _CHECKPOINT)
        if hooks:
            # A checkpoint's second run must save just what its first did, so under any hooks the level is fixed.
            # Torch's checkpoint keeps none of it, and other hooks may keep all.
            level = self._first if recomputes and hooks != _CHECKPOINT else self._fastest
            kept = sum(args[index].numel() * args[index].itemsize for index in self._activations)
            return Call([options[level].checkpointed(kept)], may_park=may_park), level, False
        is_open = recomputes and not compat.in_backward()
        return Call(options if is_open else options[-1:], may_park=may_park), self._fastest, is_open

    def _distinct(self, level: int, args: Sequence[Any]) -> int:
        """The level itself, or the first if they are alike at these sizes, which spares a compilation."""
        options = self._options_at(self._sizes(args))
        return self._first if options[level] is options[self._first] else level

    def _nearest(self, level: int, args: Sequence[Any]) -> int:
        """The level itself, or else the next leaner one that can run these arguments, or else the first."""
        for candidate in range(level, -1, -1):
            if candidate not in self._compiled and not _hooks.is_recording():
                self._compile(candidate)
            if candidate in self._compiled and self._compiled[candidate].accepts(self._sizes(args)):
                return candidate
        return self._first

    def _sizes(self, args: Sequence[Any]) -> tuple[int, ...]:
        return tuple(args[index] for index in self._symbols)

    def _estimate(self, sizes: tuple[int, ...]) -> list[Activations]:
        return recompute.activations_at(self._levels, dict(zip(self._symbols.values(), sizes, strict=True)))

    def _compile(self, level: int) -> None:
        with self._context.resumed() as inputs:
            compiled = self._compilation.compile(inputs, self._rewriter(level))
            self._compiled[level] = Variant(compiled.run, self._context.guards())

    def _rewriter(self, level: int) -> Callable[..., Rewriter]:
        return functools.partial(LevelRewriter, self._levels[level].cut, False)


class LevelRewriter(Rewriter):
    """Rewrites a graph as the core does, cuts it at one level of recomputing, and estimates its memory."""

    def __init__(self, cut: Cut | Leanest, is_first: bool, *args: Any) -> None:
        super().__init__(*args)
        self._cut, self.identity = cut, f"{self.identity} {cut}"
        if not is_first:  # the first to be compiled uses the record of Dynamo's graph
            self.record = self.record.variant()
        self.record.key += repr(cut)

    def partition(self, joint: GraphModule, usual: Callable[[GraphModule], Graphs]) -> Graphs:
        numbers = edges.number_edges(joint)

        def footprint(forward: GraphModule, backward: GraphModule) -> Footprint:
            gradients = edges.find_gradients(backward, numbers, self.names)
            return estimate(forward, backward, {each.output for each in gradients})

        cut, levels = self._cut, list[Option]()
        if isinstance(cut, Leanest):
            levels = recompute.survey(joint, usual, footprint, cut.repeats)
            cut = levels[0].cut._replace(in_tiles=False)
        graphs = recompute.apply(cut, joint, usual)
        self._note(levels or [Option(cut, footprint(*graphs))])
        return graphs

    def rewrite(self, module: GraphModule, kind: str) -> None:
        if kind == "inference":
            self._note([Option(Cut(), estimate(module, None))])
        super().rewrite(module, kind)

    def _note(self, options: list[Option]) -> None:
        self.record.notes["levels"] = [(cut, asdict(footprint)) for cut, footprint in options]


def options_of(record: GraphRecord) -> list[Option]:
    """The graph's levels, from the leanest to the fastest."""
    return [Option(Cut(*cut), Footprint.from_json(each)) for cut, each in record.notes["levels"]]
