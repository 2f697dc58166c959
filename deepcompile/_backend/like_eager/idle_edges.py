"""Gives no gradient to what feeds only outputs that a backward doesn't use.

A compiled graph is one autograd node, which takes zeros for such outputs and has an edge to every input. Eager would
never reach some of those inputs. Their edges are *idle*, and so are all edges of a node that only idle ones lead to.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from ..._torch import compat
from ..._torch.ops import dc
from ..passes.graphs import add_call, aten, is_view, uses_of

Outputs = frozenset[int]  # places among the autograd node's outputs
_UNUSED = "deepcompile's unused outputs"  # in the metadata of a watched node


def mind_unused_outputs(module: GraphModule, outputs: Mapping[str, int], edges: Mapping[int, int]) -> None:
    """Writes into a backward graph which outputs each gradient comes from, so that a cached graph knows it too.

    `outputs` has each tangent's output, and `edges` each result's edge.
    """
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
            readers = list(tangent.users)
            alias = add_call(backward, tangent, dc.idle_unless_used, tangent, sorted(some), fed)
            tangent.replace_all_uses_with(alias, readers.__contains__)
    module.recompile()


def _drop_nans_of_unused(backward: Graph, sources: Mapping[Node, Outputs], tangents: Mapping[int, Node]) -> None:
    """Clears the NaNs that an unused output's zeros give at an infinite derivative, before they join others."""

    @functools.cache
    def is_used(some: Outputs) -> Node:
        return add_call(backward, tangents[min(some)], dc.is_used, tangents[min(some)], sorted(some))

    def joins_others(node: Node) -> bool:
        return any(use.op != "output" and sources[use] > sources[node] for use in uses_of(node))

    made = [node for node, some in sources.items() if some and node.op == "call_function" and not is_view(node)]
    floating = [node for node in made if isinstance(val := node.meta.get("val"), Tensor) and val.is_floating_point()]
    for node in list(filter(joins_others, floating)):
        used, readers = is_used(sources[node]), list(node.users)
        is_nan = add_call(backward, node, aten.isnan, node)
        is_number = add_call(backward, is_nan, aten.logical_not, is_nan)
        is_kept = add_call(backward, is_number, aten.logical_or, is_number, used)
        cleaned = add_call(backward, is_kept, aten.where.self, is_kept, node, used)  # where it is false, it is the zero
        for reader in readers:
            reader.replace_input_with(node, cleaned)


def watch_graph(tensors: Iterable[Any], first_number: int) -> None:
    """Finds a graph's node, which may lie behind views of its results or behind changed inputs, and watches it."""
    nodes, seen = [getattr(tensor, "grad_fn", None) for tensor in tensors], set()
    for node in nodes:
        if node is None or node in seen or compat.number_of(node) < first_number:
            continue
        seen.add(node)
        if isinstance(node, torch.autograd.function.BackwardCFunction):
            return _watch(node)
        nodes += (each for each, _ in node.next_functions)


def _watch(node: Any) -> None:
    if node is not None and node.next_functions and _UNUSED not in node.metadata:
        node.metadata[_UNUSED] = set()
        node.register_prehook(_note_unused)


@compat.never_compiled
def _note_unused(grads: Sequence[Tensor | None]) -> None:
    """Runs before zeros stand in for the missing gradients."""
    node: Any = compat.current_autograd_node()
    unused = node.metadata[_UNUSED] = {index for index, grad in enumerate(grads) if grad is None}
    is_idle = len(unused) == len(grads)
    if isinstance(node, torch.autograd.function.BackwardCFunction):
        compat.skip_backward(node, is_idle)
    if is_idle:
        _leave_idle(range(len(node.next_functions)))


def _leave_idle(edges: Sequence[int]) -> None:
    dc.leave_idle(list(edges))
    following = compat.current_autograd_node().next_functions
    for edge in edges:
        _watch(following[edge][0])


def _is_any_used(outputs: Sequence[int]) -> bool:
    node: Any = compat.current_autograd_node()
    return not node.metadata.get(_UNUSED, set()).issuperset(outputs)


def _idle_unless_used(tangent: Tensor, outputs: Sequence[int], edges: Sequence[int]) -> Tensor:
    if not _is_any_used(outputs):
        _leave_idle(edges)
    return aten.alias(tangent)


def _is_used(tangent: Tensor, outputs: Sequence[int]) -> Tensor:
    return tangent.new_full((), _is_any_used(outputs), dtype=torch.bool)


def _define(schema: str, real: Callable[..., Tensor], fake: Callable[..., Tensor]) -> None:
    name = _library.define(schema, tags=(torch.Tag.flexible_layout,))
    _library.impl(name, real, "CompositeExplicitAutograd")
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"dc::{name}", fake, lib=_library)
    compat.inductor().make_fallback(getattr(dc, name).default, warn=False)


_library = torch.library.Library("dc", "FRAGMENT")
_define(
    "idle_unless_used(Tensor(a) tangent, int[] outputs, int[] edges) -> Tensor(a)",
    _idle_unless_used,
    lambda tangent, *_: aten.alias(tangent),
)
_define(
    "is_used(Tensor tangent, int[] outputs) -> Tensor", _is_used, lambda grad, _: grad.new_empty((), dtype=torch.bool)
)
