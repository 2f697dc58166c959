"""Mends the places where a compiled graph would give another result than eager code."""

from typing import Any

from torch import nn
from torch.fx import GraphModule

from ..._torch import compat
from .side_effects import skip_frame_if_run_twice


def guard(graph: GraphModule, inputs: list[Any]) -> None:
    """Leaves the frame to eager if no graph can stand for it, and adds the guards that Dynamo lacks."""
    skip_frame_if_run_twice(graph)
    compat.recompile_when_hooked()
    for placeholder, value in zip(graph.graph.find_nodes(op="placeholder"), inputs, strict=True):
        if isinstance(value, nn.Parameter) and not value.requires_grad:
            compat.recompile_when_unfrozen(placeholder)
