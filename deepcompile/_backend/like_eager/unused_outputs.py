"""Writes into a backward graph which outputs each gradient comes from, so that a cached graph knows it too."""

import functools
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from ..._torch.ops import dc
from ..passes.graphs import add_call, aten, is_view, uses_of
from . import idle_edges  # noqa: F401 (it defines the operators)

Outputs = frozenset[int]  # places among the autograd node's outputs


def mind_unused_outputs(module: GraphModule, outputs: Mapping[str, int], edges: Mapping[int, int]) -> None:
    """Adds the operators of idle_edges.py. `outputs` has each tangent's output, and `edges` each result's edge."""
    backward = module.graph
    tangents = {outputs[node.name]: node for node in backward.find_nodes(op="placeholder") if node.name in outputs}
    if len(tangents) < 2:
        return
    sources: dict[Node, Outputs] = {}
    for node in backward.nodes:
        own = [outputs[node.name]] if node.name in outputs else []
        sources[node] = frozenset(own).union(*(sources[each] for each in node.all_input_nodes))
    results: Any = backward.output_node().args[0]
    of_edge: dict[int, Outputs] = defaultdict(frozenset)
    for place, edge in edges.items():
        of_edge[edge] |= sources[results[place]]
    _drop_nans_of_unused(backward, sources, tangents)
    for some in dict.fromkeys(of_edge.values()):
        if 0 < len(some) < len(tangents):
            # These gradients all read the tangent, so Inductor can't reduce one before it is known to be idle.
            tangent, fed = tangents[min(some)], [edge for edge, each in of_edge.items() if each == some]
            _put_in_place_of(tangent, dc.idle_unless_used, tangent, sorted(some), fed)
    module.recompile()


def _drop_nans_of_unused(backward: Graph, sources: Mapping[Node, Outputs], tangents: Mapping[int, Node]) -> None:
    """Clears the NaNs that an unused output's zeros give at an infinite derivative, before they join others."""

    @functools.cache
    def is_used(some: Outputs) -> Node:
        return add_call(backward, tangents[min(some)], dc.is_used, tangents[min(some)], sorted(some))

    def joins_others(node: Node) -> bool:
        return any(use.op != "output" and sources[use] > sources[node] for use in uses_of(node))

    made = [node for node, some in sources.items() if some and node.op == "call_function" and not is_view(node)]
    for node in [each for each in made if _is_floating(each.meta.get("val")) and joins_others(each)]:
        used, readers = is_used(sources[node]), list(node.users)
        is_nan = add_call(backward, node, aten.isnan, node)
        is_number = add_call(backward, is_nan, aten.logical_not, is_nan)
        is_kept = add_call(backward, is_number, aten.logical_or, is_number, used)
        cleaned = add_call(backward, is_kept, aten.where.self, is_kept, node, used)  # where it is false, it is the zero
        for reader in readers:
            reader.replace_input_with(node, cleaned)


def _put_in_place_of(node: Node, op: Any, *args: Any) -> None:
    call = add_call(node.graph, node, op, *args)
    node.replace_all_uses_with(call, lambda user: user is not call)


def _is_floating(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()
