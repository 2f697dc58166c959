"""What all passes share."""

import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from ..._torch import compat

aten, prims = torch.ops.aten, torch.ops.prims
_ELEMENTWISE = (  # besides those that are tagged pointwise
    *(prims.convert_element_type, prims.iota, aten._to_copy, aten.full, aten.scalar_tensor, aten.cat),
    *(aten.gather, aten.embedding, aten.scatter, aten.slice_scatter, aten.select_scatter),
)
_REDUCTIONS = (aten.sum, aten.mean, aten.amax, aten.amin, aten.var_mean)


class Gradient(NamedTuple):
    parameter: str  # in the model that was traced; the graph may serve others too
    output: int  # its place among the backward graph's outputs
    edge: int  # its place among the autograd node's edges


@dataclass(frozen=True)
class PassContext:
    """What a pass is told of its graph."""

    kind: str  # "forward", "backward", "inference", or "reduced" for the graph that ends a backward
    gradients: tuple[Gradient, ...] = ()
    parameters: dict[str, str] = field(default_factory=dict)  # by the name of their placeholder


Pass = Callable[[GraphModule, PassContext], None]


def calls(graph: Graph, op: Any) -> list[Node]:
    return list(graph.find_nodes(op="call_function", target=op.default))


def tangents_of(joint: Graph) -> set[Node]:
    """The gradients that backward starts from."""
    return {node for node in joint.find_nodes(op="placeholder") if node.name.startswith("tangents")}


def add_call(graph: Graph, after: Node, op: Any, *args: Any) -> Node:
    """Inserts a call of `op` after a node, with the fake value that Inductor needs."""
    while after.next.op == "placeholder":
        after = after.next
    op = op if isinstance(op, compat.OpOverload) else op.default
    with graph.inserting_after(after):
        node = graph.call_function(op, args)
    values = map_arg(args, lambda arg: arg.meta["val"])
    with next(value for value in values if isinstance(value, torch.Tensor)).fake_mode:  # type: ignore[attr-defined]
        node.meta["val"] = op(*values)
    return node


def packet_of(node: Node) -> Any:
    return getattr(node.target, "overloadpacket", None)


def is_elementwise(node: Node) -> bool:
    """Whether Inductor computes the node inside the kernels that read it."""
    return torch.Tag.pointwise in getattr(node.target, "tags", ()) or packet_of(node) in _ELEMENTWISE


def is_reduction(node: Node) -> bool:
    return packet_of(node) in _REDUCTIONS


def is_number(node: Node) -> bool:
    return isinstance(node.meta.get("val"), torch.SymInt | torch.SymFloat | torch.SymBool | int | float)


def is_unpacking(node: Node) -> bool:
    return node.target is operator.getitem


def is_random(node: Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def is_transpose(node: Node) -> bool:
    return node.target is aten.t.default or (node.target is aten.permute.default and node.args[1] == [1, 0])


def is_view(node: Node) -> bool:
    if node.op != "call_function" or not node.all_input_nodes:
        return False
    if is_unpacking(node):
        return is_view(node.all_input_nodes[0])
    return getattr(node.target, "is_view", False) or node.target is aten._unsafe_view.default


def base_of(node: Node) -> Node:
    while is_view(node):
        node = node.all_input_nodes[0]
    return node


def uses_of(node: Node) -> list[Node]:
    """Whatever takes the node or a view of it, in the graph's order."""
    views = [node]
    for view in views:
        views += (user for user in view.users if is_view(user) and user.all_input_nodes[0] is view)
    return sorted({user for view in views for user in view.users})


def listing(graph: Graph) -> str:
    lines = []
    for node in graph.nodes:
        value = node.meta.get("val")
        shape = f"  # {str(value.dtype)[6:]}{list(value.shape)}" if isinstance(value, torch.Tensor) else ""
        if node.op == "placeholder":
            lines.append(f"input {node.name}{shape}")
        elif node.op == "output":
            lines.append(f"return {node.args[0]}")
        else:
            is_operator = isinstance(node.target, compat.OpOverload | str)
            target = node.target if is_operator else getattr(node.target, "__name__", "?")
            arguments = ", ".join([*map(repr, node.args), *(f"{key}={value!r}" for key, value in node.kwargs.items())])
            lines.append(f"{node.name} = {str(target).removesuffix('.default')}({arguments}){shape}")
    return "\n".join(lines)


def traced_size(size: Any) -> int:
    """A size as it was traced. One that depends on data counts as zero, and so does a ragged one."""
    size = size if isinstance(size, int) else size.node.hint
    return size if isinstance(size, int) else 0


def nbytes(node: Node) -> int:
    value = node.meta.get("val")
    return value.itemsize * traced_size(value.numel()) if isinstance(value, torch.Tensor) else 0
