"""Lets a weight gradient's matmul write straight into its slot."""

import torch
from torch.fx import GraphModule, Node

from ..._torch.ops import dc
from .graphs import PassContext, add_call, aten, calls, is_transpose

_CASTS = (torch.ops.prims.convert_element_type.default, aten._to_copy.default)


def matmul_into_slot(module: GraphModule, context: PassContext) -> None:
    graph = module.graph
    for reduce in calls(graph, dc.reduce_grad):
        chain, transposed = [reduce], False
        source = reduce.all_input_nodes[0]
        while len(source.users) == 1 and (is_transpose(source) or _is_widening(source)):
            transposed ^= is_transpose(source)
            chain.append(source)
            source = source.all_input_nodes[0]
        if reduce.users or len(source.users) > 1 or source.target is not aten.mm.default:
            continue
        left, right = source.args
        last = source
        if transposed:  # (AB)ᵀ = BᵀAᵀ
            first = add_call(graph, source, aten.permute, right, [1, 0])
            last = add_call(graph, first, aten.permute, left, [1, 0])
            left, right = first, last
        add_call(graph, last, dc.reduce_grad_mm, left, right, reduce.args[1])
        for node in [*chain, source]:
            graph.erase_node(node)


def _is_widening(node: Node) -> bool:
    """Whether the node is autocast's cast of a 16-bit gradient to its fp32 parameter."""
    if node.target not in _CASTS:
        return False
    before, after = node.all_input_nodes[0].meta["val"], node.meta["val"]
    return before.device == after.device and before.itemsize == 2 and after.dtype == torch.float32
