"""Estimates a graph's memory from its shapes, as Inductor would run it."""

import itertools
from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import is_concrete_int

from . import _compat
from ._passes.graphs import is_view

aten, prims = torch.ops.aten, torch.ops.prims
# Operators that Inductor computes inside their consumer's kernel, besides the pointwise ones.
_INLINED = (
    prims.convert_element_type,
    prims.iota,
    aten._to_copy,
    aten.full,
    aten.scalar_tensor,
    aten.cat,
    aten.gather,
    aten.embedding,
    aten.scatter,
    aten.slice_scatter,
    aten.select_scatter,
)
_REDUCTIONS = (aten.sum, aten.mean, aten.amax, aten.var_mean, aten.amin)


@dataclass(frozen=True)
class Activations:
    saved: int = 0  # from forward until backward
    peak: int = 0  # the most alive at once, in either; parameters and their gradients are not counted


def estimate(
    forward: GraphModule, backward: GraphModule | None, gradients: Collection[int] = ()
) -> Activations:
    forward_peak = _peak(forward.graph, owned=set(), kept=set(forward.graph.output_node().all_input_nodes))
    if backward is None:
        return Activations(0, forward_peak)
    inputs = {node.name for node in forward.graph.find_nodes(op="placeholder")}
    from_inputs = {node.name for node in forward.graph.nodes if _base(node).name in inputs}
    owned = {node for node in backward.graph.find_nodes(op="placeholder") if node.name not in from_inputs}
    saved = sum(_nbytes(node) for node in owned if not node.name.startswith("tangents"))
    outputs = enumerate(backward.graph.output_node().args[0])  # type: ignore[arg-type]
    kept = {node for index, node in outputs if isinstance(node, Node) and index not in gradients}
    return Activations(saved, max(forward_peak, _peak(backward.graph, owned, kept)))


def _base(node: Node) -> Node:
    while is_view(node):
        node = node.all_input_nodes[0]
    return node


def _nbytes(node: Node) -> int:
    value = node.meta.get("val")
    if not isinstance(value, torch.Tensor) or "read_param" in str(node.target):
        return 0
    numel = value.numel()
    return value.itemsize * (int(numel) if is_concrete_int(numel) else numel.node.hint or 0)  # type: ignore[attr-defined]


def _is_inlined(node: Node) -> bool:
    op = node.target
    return isinstance(op, _compat.OpOverload) and (
        torch.Tag.pointwise in op.tags or op.overloadpacket in _INLINED
    )


def _peak(graph: Graph, owned: set[Node], kept: set[Node]) -> int:
    """`owned` are the inputs that are freed after their last use, and `kept` the results that stay."""
    nodes = [node for node in graph.nodes if node.op != "output"]
    stored = {_base(node) for node in kept}
    for node in nodes:
        fuses_inputs = (
            _is_inlined(node) or is_view(node) or getattr(node.target, "overloadpacket", None) in _REDUCTIONS
        )
        if not fuses_inputs:
            stored.update(map(_base, node.all_input_nodes))
        if node.op == "call_function" and not _is_inlined(node) and not is_view(node):
            stored.add(node)
    stored = {node for node in stored if node.op != "placeholder"} | owned

    # An input lives until the kernel that its inlined readers end up in.
    last_use = {node: len(nodes) for node in kept}
    for index, node in reversed(list(enumerate(nodes))):
        until = last_use.setdefault(node, index)
        for source in node.all_input_nodes:
            last_use[source] = max(last_use.get(source, 0), index if node in stored else until)
    changes = [0] * (len(nodes) + 2)
    for index, node in enumerate(nodes):
        if node in stored:
            changes[index] += _nbytes(node)
            changes[last_use[node] + 1] -= _nbytes(node)
    return max(itertools.accumulate(changes))
