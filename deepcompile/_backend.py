"""The torch.compile backend."""

import importlib.metadata
import re
from collections.abc import Callable, Collection
from typing import Any

from torch import Tensor, nn
from torch.fx import GraphModule

from ._api.alone import adopt
from ._api.runner import Runner, wrapping
from ._api.side_effects import skip_frame_if_run_twice
from ._api.trace_errors import naming_parameters
from ._api.variants import Variant, Variants
from ._base import compat, ops
from ._budget.planner import recomputing
from ._graph.compilers import compile_eagerly, compile_with_inductor, read_options, with_gathers_in_order
from ._graph.recompute import Cut, Leanest
from ._graph.records import GraphRecord
from ._graph.rewriter import Rewriter, source_digest
from ._graph.shared_bases import return_shared_bases, without_last
from ._graph.unused_outputs import has_several_outputs
from ._model.registry import owner_of, states_of
from ._model.settle import settling, take_marks
from ._model.sharded.param import ShardedParam


def backend(
    graph: GraphModule,
    inputs: list[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
    name: str | None = None,
) -> Callable[..., Any]:
    """Never communicates: ranks may compile different graphs, at different times."""
    compiler, disabled, settings = read_options(mode, options)
    tensors = [value for value in inputs if isinstance(value, Tensor)]
    if any(tensor.is_meta for tensor in tensors):
        return graph.forward  # there is nothing to compute or reduce, and eager gets the shapes right
    skip_frame_if_run_twice(graph)
    compat.recompile_when_hooked()
    several_outputs = has_several_outputs(graph)
    ops.load()
    adopt.install()
    ends_forward = take_marks(graph)

    params = {index: value for index, value in enumerate(inputs) if isinstance(value, nn.Parameter)}
    placeholders = graph.graph.find_nodes(op="placeholder")
    names = {index: _name(param, placeholders[index].name) for index, param in params.items()}
    passes = tuple(dict.fromkeys(each for state in states_of(params.values()) for each in state.passes))
    wrappers = [wrapping(tensor) for tensor in tensors if type(tensor) not in (Tensor, nn.Parameter)]
    first_cut = _first_cut(inputs, params.values())
    identity = repr((sorted(params), sorted(disabled), wrappers, first_cut))
    record = GraphRecord.of(graph, tensors, identity, compiler, len(passes), source_digest())
    for index, param in params.items():
        record.params[param] = True
        if not param.requires_grad:
            compat.recompile_when_unfrozen(placeholders[index])

    own_partitioner = settings.get("custom_partitioner_fn", compat.inductor_config.custom_partitioner_fn)
    added_outputs = 0
    if sharded := [placeholders[index] for index, value in enumerate(inputs) if isinstance(value, ShardedParam)]:
        compat.detach_inputs_without_grad(graph, sharded)
        added_outputs = return_shared_bases(graph)
        settings = with_gathers_in_order(settings)

    # AOTAutograd's key can't cover what a user's pass depends on, and omits numbers that tracing reads from tensors.
    # Inductor's own cache, keyed on the result, still works.
    can_cache = not passes and not any(compat.has_traced_value(each.meta.get("example_value")) for each in placeholders)

    def compile_as(cut: Cut | Leanest, inputs: list[Any], record: GraphRecord, cached: bool = can_cache) -> Variant:
        rewriter = Rewriter(names, identity, record, passes, disabled, cut, own_partitioner)
        with compat.functorch_config.patch({} if cached else {"enable_autograd_cache": False}):
            if compiler == "eager":
                compiled = compile_eagerly(graph, inputs, rewriter)
            else:
                compiled = compile_with_inductor(graph, inputs, rewriter, settings)
        if cached and not record.listings and not record.restore():  # the cache has the graph, but not its record
            return compile_as(cut, inputs, record, cached=False)
        return Variant(without_last(compiled, added_outputs), record)

    with naming_parameters(placeholders, inputs, names):
        first = compile_as(first_cut, inputs, record)
    run = Runner(Variants(first, inputs, compile_as), inputs, passes, several_outputs).run
    return settling(run, inputs) if ends_forward else run


def _first_cut(inputs: list[Any], params: Collection[Tensor]) -> Cut | Leanest:
    """Dynamo shares graphs between models, so while one model recomputes, every graph with weights gets ready to."""
    if not params:
        return Cut()
    if not recomputing:
        compat.recompile_when(lambda: recomputing, 'a model has recompute="auto"')
        return Cut()
    return Leanest.of(inputs, sum(param.numel() for state in states_of(params) for param in state.params))


def register_if_not_installed() -> None:
    """An installed package is found through its entry point; a checkout has none."""
    if not importlib.metadata.entry_points(group="torch_dynamo_backends", name="deepcompile"):
        compat.register_backend(backend, name="deepcompile")


def _name(param: Tensor, placeholder: str) -> str:
    if state := owner_of(param):
        return state.layout.slots[state.slot_of[id(param)]].name
    path = re.sub(r"^[lg]_(self_|fn_)?(modules_|parameters_)?", "", placeholder.lower()).rstrip("_")
    return re.sub(r"_(modules|parameters)_", ".", path)
