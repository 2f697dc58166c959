"""Estimates a graph's memory from its shapes, as Inductor would run it.

Inductor computes an elementwise operator inside the kernels that read it, so only some nodes get a buffer.
"""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from .._base import compat
from .._base.ops import dc
from .passes.graphs import aten, is_elementwise, is_reduction, is_view, packet_of


@dataclass(frozen=True)
class Activations:
    """Bytes. Neither a graph's inputs nor the slots of gradients are counted."""

    saved: int = 0  # from forward until backward
    peak: int = 0  # the most alive at once, in either
    # Along backward: the gradient elements made so far, and the most alive until the next gradient.
    curve: Sequence[tuple[int, int]] = ()


def estimate(forward: GraphModule, backward: GraphModule | None, gradients: Collection[int] = ()) -> Activations:
    """`gradients` are the places of the parameters' gradients among backward's outputs."""
    forward_peak = max(_live_bytes(forward.graph, forward.graph.output_node().all_input_nodes, {}))
    if backward is None:
        return Activations(0, forward_peak)

    bases = {node.name: _base(node) for node in forward.graph.nodes}
    inputs = {node: bases.get(node.name, node) for node in backward.graph.find_nodes(op="placeholder")}
    saved = {base for base in inputs.values() if base.graph is forward.graph and base.op != "placeholder"}
    owned = {node: base for node, base in inputs.items() if base in saved or base is node}
    outputs: Any = backward.graph.output_node().args[0]
    made = [outputs[index] for index in gradients]
    kept = [node for index, node in enumerate(outputs) if isinstance(node, Node) and index not in gradients]
    live = _live_bytes(backward.graph, kept, owned, made)

    elements = dict.fromkeys(backward.graph.nodes, 0)
    for gradient in made:
        elements[_base(gradient)] += _numel(gradient)
    curve: dict[int, int] = {}
    for count, nbytes in zip(itertools.accumulate(elements.values()), live, strict=True):
        curve[count] = max(curve.get(count, 0), nbytes)
    return Activations(sum(map(_nbytes, saved)), max(forward_peak, *live), list(curve.items()))


def _live_bytes(
    graph: Graph, kept: Sequence[Node], owned: dict[Node, Node], gradients: Sequence[Node] = ()
) -> list[int]:
    """While each node runs. `owned` maps the inputs that the graph frees to the buffers that they view."""
    stored = {_base(node) for node in [*kept, *gradients]}
    for node in graph.nodes:
        if node.op == "call_function" and not (is_elementwise(node) or is_view(node) or is_reduction(node)):
            stored.update(map(_base, node.all_input_nodes))
    in_slots = {node for node in map(_base, gradients) if packet_of(node) is aten.mm and len(node.users) <= 1}

    reads: dict[Node, set[Node]] = {}  # the buffers that a reader of the node needs
    born = dict.fromkeys(owned.values(), 0)
    last_read: dict[Node, int] = {}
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
    last_read |= {buffer: len(reads) - 1 for node in kept for buffer in reads[node]}

    changes = [0] * (len(reads) + 1)
    for buffer in born.keys() - in_slots:
        changes[born[buffer]] += _nbytes(buffer)
        changes[last_read.get(buffer, born[buffer]) + 1] -= _nbytes(buffer)
    return list(itertools.accumulate(changes[:-1]))


def _base(node: Node) -> Node:
    while is_view(node):
        node = node.all_input_nodes[0]
    return node


def _numel(node: Node) -> int:
    """For the sizes that the graph was traced with. A size that depends on data counts as zero."""
    numel = node.meta["val"].numel()
    return numel if isinstance(numel, int) else numel.node.hint or 0


def _nbytes(node: Node) -> int:
    value = node.meta.get("val")
    return value.itemsize * _numel(node) if isinstance(value, torch.Tensor) else 0
