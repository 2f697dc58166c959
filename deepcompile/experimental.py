"""Names that may still change."""

import torch
from torch import nn

from ._backend.passes.graphs import Pass as _Pass
from ._backend.passes.reduced_graph import ReducedGraph as _ReducedGraph
from ._backend.records import any_compiled as _any_compiled
from ._zero.registry import prepared_state as _prepared_state

__all__ = ["register_pass"]


def register_pass(model: nn.Module, fn: _Pass) -> None:
    """Runs `fn(graph_module, context)` on each graph of a prepared model, before the verifier.

    `context.kind` is "forward", "backward", "inference" or "reduced". See docs/passes.md.
    """
    state = _prepared_state(model, "register_pass()")
    passes = (*state.passes, fn)
    state.reduced_graph = _ReducedGraph(state.layout, state.config.grad_transform, passes)
    state.passes = passes
    if _any_compiled():
        torch.compiler.reset()  # Dynamo would reuse graphs that this pass never saw
