"""Stage 3: gathers each parameter just before its first use, and releases it after its last."""

from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

from ..._torch import compat
from ..._torch.ops import dc
from .graphs import PassContext, add_call, aten, calls, is_elementwise, is_reduction, is_unpacking, is_view, uses_of

_AFTER_ALL_REGIONS = 2**31
_COPIES = (torch.ops.prims.convert_element_type, aten._to_copy, aten.clone, aten.cat, aten.constant_pad_nd)


def gather_params(module: GraphModule, context: PassContext) -> None:
    graph = module.graph
    for read in calls(graph, dc.read_param):
        uses = uses_of(read)
        if any(use.op == "output" or _is_collective(use) for use in uses):
            continue  # a result, or what a collective sends, must outlive any release. It stays read_param's copy
        if uses:
            handle = read.args[0]
            gathering = add_call(graph, read, dc.allgather_param, *read.args)
            whole = add_call(graph, gathering, dc.wait_allgather, gathering, handle)
            read.replace_all_uses_with(whole)
            add_call(graph, _end_of_kernel(uses[-1]), dc.release_param, whole, handle)
        graph.erase_node(read)


def _is_collective(node: Node) -> bool:
    return getattr(node.target, "namespace", None) in ("_c10d_functional", "_c10d_functional_autograd")


class ReleaseAfterLastUse(compat.CustomGraphPass):
    """Moves each release behind the last use again, after Inductor's own passes have moved readers past it."""

    def __init__(self, configured: Any) -> None:
        self._before = list(configured) if isinstance(configured, list | tuple) else [configured] if configured else []

    def uuid(self) -> str | None:
        uuids = [each.uuid() if hasattr(each, "uuid") else None for each in self._before]
        return None if None in uuids else f"release after last use {uuids}"

    def __call__(self, graph: Graph) -> None:
        for each in self._before:
            each(graph)
        for release in calls(graph, dc.release_param):
            uses = [use for use in uses_of(release.all_input_nodes[0]) if use is not release]
            if uses and uses[-1].op != "output":
                _end_of_kernel(uses[-1]).append(release)


def _end_of_kernel(node: Node) -> Node:
    """The last node that Inductor could fuse with this one. A release before it would cost another kernel."""
    joins = (is_unpacking, is_elementwise, is_reduction, is_view) if is_elementwise(node) else (is_unpacking,)
    while any(test(node.next) for test in joins):
        node = node.next
    return node


def gather_again_in_backward(joint: GraphModule) -> None:
    """Keeps the partitioner from saving a whole weight, or anything as large that is made from weights alone."""
    from_weights: set[Node] = set()
    for node in joint.graph.nodes:
        op = node.target if isinstance(node.target, compat.OpOverload) else None
        cheap = is_view(node) or (op and (torch.Tag.pointwise in op.tags or op.overloadpacket in _COPIES))
        derived = cheap and node.all_input_nodes and from_weights.issuperset(node.all_input_nodes)
        if op is dc.read_param.default or derived:
            from_weights.add(node)
            node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
            node.meta["ac_graph_id"] = _AFTER_ALL_REGIONS  # or a checkpointed region that reads it would save it


def is_from_weights(node: Node) -> bool:
    return node.meta.get("ac_graph_id") == _AFTER_ALL_REGIONS
