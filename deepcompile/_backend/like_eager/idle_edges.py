"""Gives no gradient to what feeds only outputs that a backward doesn't use.

A compiled graph is one autograd node, which takes zeros for such outputs and has an edge to every input. Eager would
never reach some of those inputs. Their edges are *idle*, and so are all edges of a node that only idle ones lead to.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._torch import compat
from ..._torch.ops import dc

_UNUSED = "deepcompile's unused outputs"  # in the metadata of a watched node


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
    return torch.ops.aten.alias(tangent)


def _is_used(tangent: Tensor, outputs: Sequence[int]) -> Tensor:
    return tangent.new_full((), _is_any_used(outputs), dtype=torch.bool)


_library = torch.library.Library("dc", "FRAGMENT")
for _schema, _real, _fake in (
    (
        "idle_unless_used(Tensor(a) tangent, int[] outputs, int[] edges) -> Tensor(a)",
        _idle_unless_used,
        lambda tangent, *_: torch.ops.aten.alias(tangent),
    ),
    (
        "is_used(Tensor tangent, int[] outputs) -> Tensor",
        _is_used,
        lambda tangent, _: tangent.new_empty((), dtype=torch.bool),
    ),
):
    _name = _library.define(_schema, tags=(torch.Tag.flexible_layout,))
    _library.impl(_name, _real, "CompositeExplicitAutograd")
    _library.impl(_name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"dc::{_name}", _fake, lib=_library)
    compat.inductor().make_fallback(getattr(dc, _name).default, warn=False)
