"""What happens around each call of a compiled graph."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from .._torch import compat
from .._zero import settle
from .._zero.registry import state_of, states_of
from .._zero.runtime import refuse_cuda_graph
from .._zero.sharded.param import ShardedParam
from .._zero.specs import name_dtype_in
from .._zero.state import ModelState
from .passes.graphs import Pass
from .records import GraphRecord


class Runner:
    def __init__(self, graph: GraphModule, inputs: list[Any]) -> None:
        """Notes which inputs need what. It also takes the marks for the end of a forward out of the graph."""
        self._params = [index for index, value in enumerate(inputs) if isinstance(value, nn.Parameter)]
        data = [index for index, value in enumerate(inputs) if not isinstance(value, nn.Parameter)]
        self._activations = [index for index in data if getattr(inputs[index], "requires_grad", False)]
        self._wrappers = [index for index in data if compat.is_traceable_wrapper_subclass(inputs[index])]
        sharded = [index for index in self._params if isinstance(inputs[index], ShardedParam)]
        self._settles = sharded[:1] if settle.take_marks(graph) else []
        kinds = ("cpu", "cuda")
        self._fp16 = any(torch.is_autocast_enabled(k) and torch.get_autocast_dtype(k) == torch.float16 for k in kinds)
        self._watch: Callable[[Sequence[Any], int], None] | None = None
        if _has_several_outputs(graph):
            from .like_eager.idle_edges import watch_graph

            self._watch = watch_graph

    def around(self, compiled: Callable[..., Any], passes: Sequence[Pass], record: GraphRecord) -> Callable[..., Any]:
        """The function that Dynamo calls in the graph's place."""

        def run(*args: Any) -> Any:
            if self._params:
                record.params[param := args[self._params[0]]] = True
                if state := state_of(param):
                    self._check(state, passes)
            for index in self._wrappers:
                _wait_for_collectives(args[index])
            first_number = compat.next_node_number() if self._watch else 0
            with self.naming_dtype(args):
                outputs = compiled(*args)
            if self._watch:
                self._watch([*outputs, *(args[index] for index in self._activations)], first_number)
            if self._settles:
                settle.settle_if_outermost(states_of(args[index] for index in self._settles))
            return outputs

        return run

    def _check(self, state: ModelState, passes: Sequence[Pass]) -> None:
        if state.config.shards_weights:
            refuse_cuda_graph()
        state.gradients.scales_loss |= self._fp16
        if set(state.passes).difference(passes) or (passes and not state.passes):
            raise RuntimeError(
                "Dynamo reused a graph that was compiled for a model with other passes. "
                "Call torch.compiler.reset() between the two models."
            )

    @staticmethod
    @contextlib.contextmanager
    def naming_dtype(inputs: Sequence[Any]) -> Iterator[None]:
        """Names param_dtype in a clash of dtypes, since the model's own hook for that is compiled away."""
        try:
            yield
        except RuntimeError as error:
            for state in states_of(inputs):
                name_dtype_in(error, state.config.param_dtype)
            raise


def _has_several_outputs(module: GraphModule) -> bool:
    """Whether Dynamo's graph has several results that need a gradient. An input that it may have changed is one."""
    inputs = [node.meta.get("example_value") for node in module.graph.find_nodes(op="placeholder")]
    changed = [each for each in inputs if isinstance(each, Tensor) and compat.version_of(each)]
    results = [node.meta.get("example_value") for node in module.graph.output_node().all_input_nodes]
    return sum(getattr(each, "requires_grad", False) for each in [*results, *changed]) > 1


def _wait_for_collectives(tensor: Any) -> None:
    """Waits for an async tensor. A compiled graph reads inner tensors directly, past the wrapper that would wait."""
    if isinstance(tensor, compat.AsyncCollectiveTensor):
        tensor.trigger_wait()
    for inner in compat.inner_tensors(tensor):
        _wait_for_collectives(inner)
