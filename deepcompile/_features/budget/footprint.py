"""Estimates a graph's memory and arithmetic from its shapes, as Inductor would run it.

Inductor computes an elementwise operator inside the kernels that read it, so only some nodes get a buffer.
"""

import functools
import itertools
import math
import operator
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self, cast

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg
from torch.utils.flop_counter import flop_registry

from ..._backend.passes.graphs import (
    aten,
    base_of,
    is_elementwise,
    is_reduction,
    is_view,
    nbytes,
    packet_of,
    traced_size,
)
from ..._torch import compat, extras
from ..._torch.ops import dc
from .calls import MOST_NAMED, Activations, Tensors

Growth = tuple[tuple[str, int, float], ...]  # symbols, each with its value in the trace and the power that it enters by
Lifetimes = dict[Node, tuple[int, int]]  # by buffer, the first and last node during which it is alive
Named = Sequence[tuple[Sequence[Any], Sequence[Growth]]]  # Tensors as traced, each with the growth of its dimensions


@dataclass(frozen=True)
class Footprint:
    """A graph's activations for any shapes, as a sum of parts that each grow in their own way."""

    parts: Sequence[tuple[Growth, Activations]] = (((), Activations()),)
    recomputed: Mapping[str, int] = field(default_factory=dict)  # how often backward repeats each costly operator
    largest: Sequence[Named] = (), ()  # of the saved tensors, and of those at the peak

    def at(self, sizes: Mapping[str, int] | None = None) -> Activations:
        """The activations for these values of the symbols, or by default for those of the trace."""

        def factor(growth: Growth) -> float:
            return math.prod(((sizes or {}).get(name, traced) / traced) ** power for name, traced, power in growth)

        def grown(traced: Tensors, growths: Sequence[Growth]) -> Tensors:
            pairs = zip(traced.shape, growths, strict=True)
            return traced._replace(shape=tuple(round(size * factor(growth)) for size, growth in pairs))

        total = functools.reduce(operator.add, (part * factor(growth) for growth, part in self.parts))
        saved, at_peak = ([grown(Tensors(*each), growths) for each, growths in named] for named in self.largest)
        return replace(total, largest_saved=saved, largest_at_peak=at_peak)

    @classmethod
    def from_json(cls, stored: Any) -> Self:
        parts = [(growth, Activations(**part)) for growth, part in stored["parts"]]
        return cls(parts, dict(stored["recomputed"]), stored["largest"])


def estimate(forward: GraphModule, backward: GraphModule | None, gradients: Collection[int] = ()) -> Footprint:
    """Finds a graph's footprint. `gradients` are the places of the parameters' gradients among backward's outputs."""
    results = forward.graph.output_node().all_input_nodes
    in_forward, nodes = _lifetimes(forward.graph, results, {}), list(forward.graph.nodes)
    saved: set[Node] = set()
    in_backward: Lifetimes = {}
    made: list[int] = []  # gradient elements, after each of backward's nodes
    recomputed: Counter[str] = Counter()
    if backward is not None:
        saved = {base for base in map(base_of, results) if base in in_forward}
        bases = {node.name: base_of(node) for node in forward.graph.nodes}
        inputs = {node: bases.get(node.name, node) for node in backward.graph.find_nodes(op="placeholder")}
        owned = {node: base for node, base in inputs.items() if base in saved or base is node}
        outputs: Any = backward.graph.output_node().args[0]
        kept = [node for index, node in enumerate(outputs) if isinstance(node, Node) and index not in gradients]
        in_backward = _lifetimes(backward.graph, kept, owned, [outputs[index] for index in gradients], bases)
        elements = dict.fromkeys(backward.graph.nodes, 0)
        for index in gradients:
            elements[base_of(outputs[index])] += traced_size(outputs[index].meta["val"].numel())
        made, nodes = list(itertools.accumulate(elements.values())), [*nodes, *backward.graph.nodes]
        recomputed.update(kind_of(node) for node in backward.graph.nodes if node.name in bases and flops(node))

    growth_of_size = _growths(forward.graph)

    @functools.cache
    def growth_of(node: Node) -> Growth:
        tensors = [each for each in compat.tree_leaves(node.meta.get("val")) if isinstance(each, torch.Tensor)]
        return growth_of_size(tensors[0].numel() if tensors else 0)

    parts = []
    for growth in dict.fromkeys(map(growth_of, nodes)):
        size = {node: nbytes(node) for node in nodes if growth_of(node) == growth}
        curve: dict[int, int] = {}
        for count, alive in zip(made, _alive(in_backward, size, len(made)), strict=True):
            curve[count] = max(curve.get(count, 0), alive)
        most = max(_alive(in_forward, size, len(forward.graph.nodes)))
        held = sum(size.get(node, 0) for node in saved)
        first = sum(flops(node) for node in size if node.graph is forward.graph)
        traffic = 2 * sum(size.get(node, 0) for node in [*in_forward, *in_backward] if node.op != "placeholder")
        parts.append((growth, Activations(held, most, list(curve.items()), sum(map(flops, size)), first, traffic)))
    at_peak = max(_at_peak(in_forward), _at_peak(in_backward), key=lambda buffers: sum(map(nbytes, buffers)))
    return Footprint(parts, dict(recomputed), [_largest(each, growth_of_size) for each in (saved, at_peak)])


def _at_peak(lifetimes: Lifetimes) -> list[Node]:
    """The buffers that are alive when their sum is greatest."""
    nodes = 1 + max((last for _, last in lifetimes.values()), default=0)
    alive = _alive(lifetimes, {buffer: nbytes(buffer) for buffer in lifetimes}, nodes)
    peak = alive.index(max(alive))
    return [buffer for buffer, (first, last) in lifetimes.items() if first <= peak <= last]


def _largest(buffers: Iterable[Node], growth_of: Callable[[Any], Growth]) -> Named:
    """Names the buffers that take most, with like ones together."""
    copies = Counter[tuple[Tensors, tuple[Growth, ...]]]()
    for node in sorted(filter(nbytes, buffers), key=str):
        value = node.meta["val"]
        form = str(value.dtype).removeprefix("torch."), value.itemsize, tuple(map(traced_size, value.shape))
        copies[Tensors(*form, _source(node)), tuple(map(growth_of, value.shape))] += 1
    named = [(tensors._replace(copies=count), growths) for (tensors, growths), count in copies.items()]
    return sorted(named, key=lambda each: -each[0].nbytes)[:MOST_NAMED]


def _source(node: Node) -> str:
    """The line of the model that makes the node, or else its operator."""
    frames = re.findall(r'File "(?:.*/)?(.*)", line (\d+)', node.meta.get("stack_trace") or "")
    if node.name.startswith("tangents"):
        return "the gradient of a graph's result"
    return "the backward of " * compat.is_traced_in_backward(node) + (":".join(frames[-1]) if frames else node.name)


def _lifetimes(
    graph: Graph,
    kept: Sequence[Node],
    owned: dict[Node, Node],
    gradients: Sequence[Node] = (),
    earlier: Collection[str] = (),
) -> Lifetimes:
    """Finds the nodes that get a buffer, and when each is alive.

    `owned` maps the inputs that the graph frees to the buffers that they view. `earlier` names forward's nodes.
    """
    stored = {base_of(node) for node in [*kept, *gradients]}
    for node in graph.nodes:
        if node.op == "call_function" and not (is_elementwise(node) or is_view(node) or is_reduction(node)):
            stored.update(map(base_of, node.all_input_nodes))
    in_slots = {node for node in map(base_of, gradients) if packet_of(node) is aten.mm and len(node.users) <= 1}

    reads: dict[Node, set[Node]] = {}  # the buffers that a reader of the node needs
    born = dict.fromkeys(owned.values(), 0)
    last_read: dict[Node, int] = {}
    kernels: dict[Node, set[Node]] = {}  # the elementwise results that are stored, with the buffers that they read
    for index, node in enumerate(graph.nodes):
        sources = set().union(*(reads[source] for source in node.all_input_nodes))
        # Inductor stores a shared value rather than recompute it from many buffers.
        costly = len(node.users) > 1 and len(sources) > compat.inductor_config.realize_reads_threshold
        has_several_results = isinstance(node.meta.get("val"), tuple | list)
        if node.op != "call_function" or node.target is dc.read_param.default:
            reads[node] = {owned[node]} if node in owned else set()
        elif is_view(node) or has_several_results or (is_elementwise(node) and node not in stored and not costly):
            reads[node] = sources
        else:
            last_read |= dict.fromkeys(sources, index)
            reads[node], born[node] = {node}, index
            if is_elementwise(node):
                kernels[node] = sources
    # Inductor makes a recomputed result in one kernel with later ones from the same sources, so it lives until then.
    # With just one of those, that makes up for it by overwriting an input. Tiles, the last resort, don't count on it.
    for node in filter(lambda each: each.name in earlier or "is_tile" in each.meta, kernels):
        fused = [born[other] for other, read in kernels.items() if born[other] > born[node] and read & kernels[node]]
        if len(fused) > ("is_tile" not in node.meta):
            last_read[node] = max(last_read.get(node, 0), *fused)
    last_read |= {buffer: len(reads) - 1 for node in kept for buffer in reads[node]}

    return {buffer: (first, last_read.get(buffer, first)) for buffer, first in born.items() if buffer not in in_slots}


def _alive(lifetimes: Lifetimes, size: Mapping[Node, int], nodes: int) -> list[int]:
    """The bytes that are alive while each node runs."""
    changes = [0] * (nodes + 1)
    for buffer, (first, last) in lifetimes.items():
        changes[first] += size.get(buffer, 0)
        changes[last + 1] -= size.get(buffer, 0)
    return list(itertools.accumulate(changes[:-1]))


def _growths(graph: Graph) -> Callable[[Any], Growth]:
    """Tells how a size grows with each symbol. It tries a far larger value, since not all are products."""
    values = [node.meta.get("val") for node in graph.find_nodes(op="placeholder")]
    symbols = [each for each in values if isinstance(each, torch.SymInt) and traced_size(each) > 0]
    traced = {each.node.expr: traced_size(each) for each in symbols}
    factor = 64

    @functools.cache
    def of_size(size: Any) -> Growth:
        if not size.free_symbols <= traced.keys() or size.subs(traced) <= 0:
            return ()
        ratios = {
            each: size.subs(traced | {each: factor * traced[each]}) / size.subs(traced) for each in size.free_symbols
        }
        powers = {each: round(math.log(max(ratio, 1), factor), 2) for each, ratio in ratios.items()}
        return tuple(sorted((str(each), traced[each], power) for each, power in powers.items()))

    return lambda size: of_size(size.node.expr) if isinstance(size, torch.SymInt) else ()


def flops(node: Node) -> int:
    """Counts a node's arithmetic by torch's formulas. That only ranks cuts, so what it can't count is zero."""
    if packet_of(node) is aten._grouped_mm:  # experts; each row meets one of the matrices, unless both are stacked
        left, right = (list(map(traced_size, each.meta["val"].shape)) for each in cast(list[Node], node.args[:2]))
        return 2 * left[-2] * left[-1] * right[-1] * (left[0] if len(left) == len(right) == 3 else 1)
    if packet_of(node) not in flop_registry:
        return 0

    def without_symbols(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return torch.empty(list(map(traced_size, value.shape)), device="meta")
        return traced_size(value) if isinstance(value, torch.SymInt) else value

    values = map_arg((node.args, node.kwargs, node), lambda each: each.meta.get("val"))
    args, kwargs, result = compat.tree_map_only((torch.Tensor, torch.SymInt), without_symbols, values)
    if "scaled_dot_product" in packet_of(node).__name__:  # torch 2.11 wants as many heads of keys as of queries
        heads = args[0].shape[1]
        args = [each[:, :1].expand(-1, heads, -1, -1) if getattr(each, "ndim", 0) == 4 else each for each in args]
    try:
        return flop_registry[packet_of(node)](*args, **kwargs, out_val=result)
    except AssertionError:  # a size that depends on data counts as zero, which needn't match the other operand's
        return 0


def kind_of(node: Node) -> str:
    """Names the kind of a node that has flops: attention, convolution or matmul."""
    name = packet_of(node).__name__
    return next((kind for kind in ("attention", "convolution") if kind in name), "matmul")


class FlopsEstimator(extras.CustomRuntimeEstimator):
    """Gives flops() to torch's partitioner, whose own count may raise."""

    def __call__(self, node: Node) -> float:
        return max(flops(node), 1)

    def uuid(self) -> str:
        return "deepcompile's flops"
