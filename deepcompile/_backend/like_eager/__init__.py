"""Mends the places where a compiled graph would give another result than eager code."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor, nn
from torch.fx import GraphModule, Node

from ..._torch import compat
from .side_effects import skip_frame_if_run_twice


def guard(graph: GraphModule, inputs: list[Any]) -> None:
    """Leaves the frame to eager if no graph can stand for it, and adds the guards that Dynamo lacks."""
    skip_frame_if_run_twice(graph)
    compat.recompile_when_hooked()
    for placeholder, value in zip(graph.graph.find_nodes(op="placeholder"), inputs, strict=True):
        if isinstance(value, nn.Parameter) and not value.requires_grad:
            compat.recompile_when_unfrozen(placeholder)


def async_inputs(inputs: list[Any]) -> AbstractContextManager[None]:
    if not any(isinstance(each, compat.AsyncCollectiveTensor) for each in inputs):
        return nullcontext()
    from ..._torch.async_inputs import traced_like_their_wrappers

    return traced_like_their_wrappers(inputs)


def return_shared_bases(module: GraphModule) -> int:
    """Appends the tensors that several outputs view, as x[:, 0] and x[:, 1:] do, to the outputs. Returns their number.

    AOTAutograd would add each by itself, but refuses to do so beside tensor subclasses, such as stage-3 parameters.
    """
    output: Any = module.graph.output_node()
    views: dict[int, list[Node]] = defaultdict(list)
    for node in output.all_input_nodes:
        value = node.meta.get("example_value")
        if isinstance(value, Tensor) and value.requires_grad and (base := compat.view_base(value)) is not None:
            views[id(base)].append(node)
    known = {id(node.meta.get("example_value")) for node in module.graph.find_nodes(op="placeholder")}
    known |= {id(node.meta.get("example_value")) for node in output.all_input_nodes}
    with module.graph.inserting_before(output):
        bases = [
            module.graph.call_function(getattr, (nodes[0], compat.VIEW_BASE))
            for base, nodes in views.items()
            if len(nodes) > 1 and base not in known
        ]
    if bases:
        output.args = ((*output.args[0], *bases),)
        module.recompile()
    return len(bases)


def without_last(compiled: Callable[..., Any], count: int) -> Callable[..., Any]:
    return (lambda *args: compiled(*args)[:-count]) if count else compiled
