"""A bare `loss.backward()`: as in DeepSpeed, hooks divide the gradients where they enter the engine's outputs."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from ..._torch import compat, extras

# One entry for each engine.backward under way. All engines share it: in a GAN, one's loss runs through the other.
_scaled_backwards: list[None] = []


@contextlib.contextmanager
def already_scaled() -> Iterator[None]:
    """Switches the hooks off, for `engine.backward`, which scales the loss itself."""
    _scaled_backwards.append(None)
    try:
        yield
    finally:
        _scaled_backwards.pop()


@torch.compiler.disable
def divide_gradients_of(outputs: Any, on_backward: Callable[[bool], int]) -> None:
    """Makes a bare backward divide the gradients of `outputs` by `on_backward(chained)`.

    `chained` says that the backward goes on through the output of an earlier call, which would divide again.
    """
    hook = functools.partial(_divide, call := object(), on_backward)
    for output in _tensors_in(outputs):
        node: Any = output.grad_fn
        if node is not None and _mark(output.output_nr) not in node.metadata:
            node.metadata[_mark(output.output_nr)] = call
            output.register_hook(hook)


def _mark(output_number: int) -> str:
    return f"deepcompile: output {output_number} of this node left the engine"


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
        # Once a view is changed in place, its gradient goes straight to the base.
        yield from _tensors_in(compat.view_base(value))
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_in(item)
    elif dataclasses.is_dataclass(value):
        yield from _tensors_in([getattr(value, field.name, None) for field in dataclasses.fields(value)])


def _divide(call: object, on_backward: Callable[[bool], int], grad: Tensor | None) -> Tensor | None:
    if _scaled_backwards or grad is None:
        return None
    edges = _edges_below(compat.current_autograd_node())
    if not any(hasattr(child, "variable") for _, _, child, _ in edges):
        return None  # no .grad gets filled, as in torch.autograd.grad
    marked = [
        (node, index, mark) for node, index, child, number in edges if (mark := child.metadata.get(_mark(number)))
    ]
    divisor = on_backward(any(mark is not call for _, _, mark in marked))
    # A model may return logits and a loss made from them. The logits' hook will divide all that reaches them.
    for node, index, _ in marked:
        _multiply_once(node, index, divisor)
    return grad / divisor


def _multiply_once(node: Any, index: int, factor: int) -> None:
    """Multiplies the next gradient that `node` sends along its edge `index`."""
    metadata, key = node.metadata, f"deepcompile: hook on edge {index}"

    def multiply(grads: tuple, _: tuple) -> tuple:
        metadata.pop(key).remove()
        return tuple(grad * factor if i == index and grad is not None else grad for i, grad in enumerate(grads))

    if key not in metadata:
        metadata[key] = node.register_hook(multiply)


def _edges_below(root: Any) -> list[tuple[Any, int, Any, int]]:
    """What this backward runs after `root`, as (node, index of its edge, child, number of the child's output)."""
    edges, seen, waiting = [], {root}, [root]
    while waiting:
        node = waiting.pop()
        for index, (child, number) in enumerate(node.next_functions):
            if child is not None and extras.backward_will_run(child):
                edges.append((node, index, child, number))
                if child not in seen:
                    seen.add(child)
                    waiting.append(child)
    return edges
