"""What happens around each call of a compiled graph."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._base import compat
from .._budget.planner import watching
from .._graph.passes import Pass
from .._graph.records import GraphRecord
from .._model.registry import owner_of
from .._model.runtime import refuse_cuda_graph
from .trace_errors import explain_clash_in_graph


class Runner:
    def __init__(
        self, compiled: Callable[..., Any], record: GraphRecord, inputs: list[Any], passes: Sequence[Pass]
    ) -> None:
        self._compiled, self._record, self._passes = compiled, record, set(passes)
        is_param = [isinstance(value, nn.Parameter) for value in inputs]
        self._params = [index for index, flag in enumerate(is_param) if flag]
        self._data = [index for index, value in enumerate(inputs) if isinstance(value, Tensor) and not is_param[index]]
        self._wrappers = [index for index in self._data if compat.is_traceable_wrapper_subclass(inputs[index])]
        self._data_numel = [inputs[index].numel() for index in self._data]
        self._fp16 = any(
            torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) == torch.float16
            for kind in ("cpu", "cuda")
        )

    def run(self, *args: Any) -> Any:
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
        try:
            return self._run_within_budget(args) if watching else self._compiled(*args)
        except RuntimeError as error:
            explain_clash_in_graph(error, args)
            raise

    def _run_within_budget(self, args: Sequence[Any]) -> Any:
        # A dynamic graph was estimated for the shapes that it was compiled with.
        ratios = [
            args[index].numel() / numel
            for index, numel in zip(self._data, self._data_numel, strict=True)
            if numel and args[index].numel() != numel
        ]
        scale, activations = min(ratios, default=1), self._record.activations
        for planner in watching:
            planner.before_graph(int(activations.peak * scale), [args[index] for index in self._params])
        outputs = self._compiled(*args)
        if node := next(filter(None, (getattr(output, "grad_fn", None) for output in outputs)), None):
            for planner in watching:
                planner.after_graph(node, int(activations.saved * scale))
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
