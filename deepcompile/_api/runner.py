"""What happens around each call of a compiled graph."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from .._base import compat
from .._budget.ledger import Entry
from .._budget.planner import planners, recomputing, watching
from .._graph.idle_edges import watch_graph
from .._graph.passes import Pass
from .._layout.calls import Call
from .._model.registry import owner_of
from .._model.runtime import refuse_cuda_graph
from .._model.state import ModelState
from .trace_errors import explain_clash_in_graph
from .variants import Variants


class Runner:
    def __init__(
        self, variants: Variants, inputs: list[Any], passes: Sequence[Pass], has_several_outputs: bool
    ) -> None:
        self._has_several_outputs = has_several_outputs
        self._variants, self._record, self._passes = variants, variants.record, set(passes)
        self._params = [index for index, value in enumerate(inputs) if isinstance(value, nn.Parameter)]
        data = [index for index, value in enumerate(inputs) if not isinstance(value, nn.Parameter)]
        self._activations = [index for index in data if getattr(inputs[index], "requires_grad", False)]
        self._wrappers = [index for index in data if compat.is_traceable_wrapper_subclass(inputs[index])]
        self._fp16 = any(
            torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) == torch.float16
            for kind in ("cpu", "cuda")
        )

    def run(self, *args: Any) -> Any:
        state = None
        if self._params:
            param = args[self._params[0]]
            self._record.params[param] = True
            if state := owner_of(param):
                if state.config.shards_weights:
                    refuse_cuda_graph()
                state.gradients.scales_loss |= self._fp16
                if set(state.passes) - self._passes or (self._passes and not state.passes):
                    raise RuntimeError(
                        "Dynamo reused a graph that was compiled for a model with other passes. "
                        "Call torch.compiler.reset() between the two models."
                    )
        for index in self._wrappers:
            _wait_for_collectives(args[index])
        first_number = compat.next_node_number() if self._has_several_outputs else None
        try:
            if watching:
                outputs = self._run_within_budget(args, state)
            else:
                outputs = self._variants[self._variants.nearest(self._variants.fastest, args)].run(*args)
        except RuntimeError as error:
            explain_clash_in_graph(error, args)
            raise
        if first_number is not None:
            watch_graph([*outputs, *(args[index] for index in self._activations)], first_number)
        return outputs

    def _run_within_budget(self, args: Sequence[Any], owner: ModelState | None) -> Any:
        variants, planner = self._variants, planners.get(owner) if owner else None
        options, hooks = variants.options(args), compat.saved_tensor_hooks()
        # A checkpoint's second run must save just what its first did, so under any hooks the level is fixed.
        # Torch's checkpoint keeps none of it, and other hooks may keep all.
        chooses = planner in recomputing and not hooks and not compat.in_backward()
        level = 0 if planner in recomputing and hooks not in (None, "torch.utils.checkpoint") else variants.fastest
        if hooks:
            kept = sum(args[index].numel() * args[index].itemsize for index in self._activations)
            call = Call([options[level].checkpointed(kept)])
        else:
            call = Call(options if chooses else options[-1:])
        for each in watching:
            wanted = each.before_graph(call, len(self._params), each is planner)
            level = wanted if chooses and each is planner else level
        level = variants.nearest(level, args)
        outputs = variants[level].run(*args)
        nodes = (getattr(output, "grad_fn", None) for output in outputs)
        if not compat.in_backward() and (node := next(filter(None, nodes), None)):
            recomputed = variants[level].record.footprint.recomputed
            for each in watching:
                each.after_graph(Entry(call, level if chooses else 0, recomputed, is_own=each is planner), node)
        return outputs


def _inner_tensors(tensor: Any) -> list[Any]:
    return (
        [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
        if compat.is_traceable_wrapper_subclass(tensor)
        else []
    )


def wrapping(tensor: Any) -> Any:
    """Torch's cache key misses an async tensor inside another wrapper."""
    return type(tensor).__name__, [wrapping(inner) for inner in _inner_tensors(tensor)]


def _wait_for_collectives(tensor: Any) -> None:
    """A compiled graph reads inner tensors directly, past the wrapper that would have waited."""
    if isinstance(tensor, compat.AsyncCollectiveTensor):
        tensor.trigger_wait()
    for inner in _inner_tensors(tensor):
        _wait_for_collectives(inner)
