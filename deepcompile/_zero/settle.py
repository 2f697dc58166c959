"""Has the ranks settle their differences when a stage-3 model's forward returns.

A rank that took a longer path still needs the others' shards. They serve it here, because next they may wait for it in
a collective of the user's.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.fx import GraphModule

from .._torch import compat
from .registry import states_in
from .state import ModelState


def settle(module: nn.Module) -> None:
    """Returns once no rank needs this one's shards. Every rank calls it; it does nothing below stage 3."""
    for state in _sharded(states_in(module)):
        state.runtime.settle()


@compat.never_compiled
def after_forward(module: nn.Module, args: Any, output: Any) -> None:
    """The forward hook that settles. Pickled models name it."""
    if torch.compiler.is_dynamo_compiling():
        _forward_has_ended()
    else:
        settle_if_outermost(states_in(module), module)


@torch.compiler.allow_in_graph
def _forward_has_ended() -> None:
    """Marks a graph that holds the hook, since running that would break the graph."""


def take_marks(graph: GraphModule) -> bool:
    """Removes the marks from Dynamo's graph, and tells whether there were any."""
    found = False
    for module in graph.modules():
        if isinstance(module, GraphModule):
            for mark in module.graph.find_nodes(op="call_function", target=_forward_has_ended):
                module.graph.erase_node(mark)
                module.recompile()
                found = True
    return found


def settle_if_outermost(states: Iterable[ModelState], ending: nn.Module | None = None) -> None:
    """Settles, unless a model on the same ranks is still running around this one."""
    for state in () if compat.in_backward() else _sharded(states):
        callers = (module for module in compat.running_modules() if module is not ending and _has_hook(module))
        around = (other for module in callers for other in _sharded(states_in(module)))
        if not any(other.ranks.coordinator is state.ranks.coordinator for other in around):
            state.runtime.settle()


def _has_hook(module: nn.Module) -> bool:
    return any(after_forward in table.values() for table in compat.hook_tables(module))


def _sharded(states: Iterable[ModelState]) -> list[ModelState]:
    return [state for state in states if state.gathers_weights]
