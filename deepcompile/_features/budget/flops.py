"""A node's arithmetic, by torch's formulas. It only ranks ways to cut a graph, so it must never refuse one."""

from typing import Any, cast

import torch
from torch.fx import Node
from torch.fx.node import map_arg
from torch.utils.flop_counter import flop_registry

from ..._backend.passes.graphs import aten, packet_of, traced_size
from ..._torch import compat, extras


def flops(node: Node) -> int:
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
    """Of a node that has flops."""
    name = packet_of(node).__name__
    return next((kind for kind in ("attention", "convolution") if kind in name), "matmul")


class FlopsEstimator(extras.CustomRuntimeEstimator):
    """For torch's partitioner, whose own count raises where flops() takes care."""

    def __call__(self, node: Node) -> float:
        return max(flops(node), 1)

    def uuid(self) -> str:
        return "deepcompile's flops"
