"""The torch.compile backend: what becomes of one graph that Dynamo has traced.

    Dynamo's graph ─AOTAutograd─► forward and backward ─passes─► graphs with our operators ─Inductor─► kernels

Compiling never communicates, and knows no bucket or rank. So ranks may compile different graphs at different times,
and one graph serves every layer of its form.
"""

import importlib.metadata
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.fx import GraphModule

from .. import _hooks
from .._torch import compat, ops
from .._zero.registry import states_of
from .._zero.sharded.param import ShardedParam
from . import alone, like_eager, records
from .compilers import Options, compile_with, read_options, with_gathers_in_order
from .records import GraphRecord
from .rewriter import Rewriter
from .runner import Runner


def backend(
    graph: GraphModule,
    inputs: list[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
    name: str | None = None,
) -> Callable[..., Any]:
    """Compiles one graph, and returns the function that runs it. Dynamo calls this."""
    checked = read_options(mode, options)
    if any(isinstance(value, Tensor) and value.is_meta for value in inputs):
        return graph.forward  # there is nothing to compute or reduce, and eager gets the shapes right
    like_eager.guard(graph, inputs)
    ops.load()
    alone.watch_for_new_parameters()

    runner = Runner(graph, inputs)
    compilation, hook = Compilation(graph, inputs, checked), _hooks.compile_graph
    compat.recompile_when(lambda: _hooks.compile_graph is not hook, "a feature now takes part in compiling")
    with runner.naming_dtype(inputs):
        return runner.around(hook(compilation, inputs), compilation.passes, compilation.record)


class Compiled(NamedTuple):
    run: Callable[..., Any]
    record: GraphRecord  # for explain()


class Compilation:
    """One of Dynamo's graphs, with all that compiling it takes."""

    def __init__(self, graph: GraphModule, inputs: list[Any], options: Options) -> None:
        self.graph, self.options, self.added_outputs = graph, options, 0
        params = [value for value in inputs if isinstance(value, nn.Parameter)]
        self.names = records.parameter_names(graph, inputs)  # by their place among the inputs
        self.passes = tuple(dict.fromkeys(each for state in states_of(params) for each in state.passes))  # the user's
        self.identity = records.identity(inputs, options.disabled)
        self.record = GraphRecord.of(graph, inputs, self.identity, options.compiler, len(self.passes))
        self.can_cache = not self.passes and not records.escapes_cache_key(graph)  # no key covers users' passes

        placeholders = graph.graph.find_nodes(op="placeholder")
        if sharded := [node for node, value in zip(placeholders, inputs, strict=True) if type(value) is ShardedParam]:
            compat.detach_inputs_without_grad(graph, sharded)
            self.added_outputs = like_eager.return_shared_bases(graph)
            self.options = with_gathers_in_order(options)

    def compile(self, inputs: list[Any], make_rewriter: Callable[..., Rewriter] = Rewriter) -> Compiled:
        """Runs AOTAutograd, the rewriter's passes and the compiler. Torch's caches may skip all three."""
        rewriter = make_rewriter(self.names, self.passes, self.options, self.identity, self.record)
        with like_eager.async_inputs(inputs):
            run = compile_with(self.options, self.graph, inputs, rewriter, self.can_cache)
            if not rewriter.record.listings and not rewriter.record.restore():  # the cache had the graph, but no record
                run = compile_with(self.options, self.graph, inputs, rewriter, can_cache=False)
        return Compiled(like_eager.without_last(run, self.added_outputs), rewriter.record)


def install() -> None:
    """Makes the backend known by its name. An installed package has an entry point for that; a checkout has none."""
    if not importlib.metadata.entry_points(group="torch_dynamo_backends", name="deepcompile"):
        compat.register_backend(backend, name="deepcompile")
    alone.watch_optimizers()
