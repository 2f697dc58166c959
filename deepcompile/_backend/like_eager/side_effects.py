"""Leaves code with side effects to eager where a checkpoint runs it twice.

Eager's second run repeats the effects that come before the last saved tensor. A graph would repeat none of Python's,
nor any of a checkpoint inside it.
"""

import re
from typing import Any

from torch import Tensor
from torch.fx import GraphModule, Node

from ..._torch import compat

_IN_PLACE = re.compile(r"(?!and_|or_|requires_grad_).*[^_]_|i(add|sub|mul|truediv)|setitem")


def skip_frame_if_run_twice(module: GraphModule) -> None:
    """Has Dynamo run such a frame eagerly. It still compiles what that calls."""
    checkpoints: list[Any] = module.graph.find_nodes(op="call_function", target=compat.traced_checkpoint)
    if any(_changes_an_input(getattr(module, call.args[0].target)) for call in checkpoints):
        compat.skip_frame("a checkpoint changes a tensor in place")
    if compat.frame_has_side_effects():
        if _is_in_checkpoint() or (checkpoints and compat.has_allowed_side_effects()):
            compat.skip_frame("a checkpoint would repeat its side effects")
        compat.recompile_when(_is_in_checkpoint, "it runs inside a checkpoint")


def _is_in_checkpoint() -> bool:
    return compat.saved_tensor_hooks() == "torch.utils.checkpoint"


def _changes_an_input(body: GraphModule) -> bool:
    """Whether the graph changes an input in place, as a batch norm does its buffers."""
    inputs = {_memory_of(node) for node in body.graph.find_nodes(op="placeholder")}
    return any(
        _memory_of(node.all_input_nodes[0]) in inputs - {None} for node in body.graph.nodes if _is_in_place(node)
    )


def _is_in_place(node: Node) -> bool:
    name = getattr(node.target, "__name__", str(node.target))
    return node.op.startswith("call") and bool(node.all_input_nodes) and bool(_IN_PLACE.fullmatch(name))


def _memory_of(node: Node) -> int | None:
    if not isinstance(value := node.meta.get("example_value"), Tensor):
        return None
    return id(value if (base := compat.view_base(value)) is None else base)
