"""The torch.compile backend."""

import functools
import hashlib
import importlib.metadata
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from . import _adopt, _compat, _ops, _planner
from ._passes import OPTIONAL_PASSES, Pass
from ._passes.gather_params import ReleaseAfterLastUse
from ._passes.verify import verify_gathers
from ._records import GraphRecord
from ._rewriter import Rewriter, source_digest
from ._sharded_param import ShardedParam
from ._state import owner_of, states_of
from ._trace_errors import naming_parameters


def backend(
    graph: GraphModule,
    inputs: list[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
    name: str | None = None,
) -> Callable[..., Any]:
    """Never communicates: ranks may compile different graphs, at different times."""
    options = dict(options or {})
    compiler, disabled = options.pop("compiler", "inductor"), options.pop("disable_passes", ())
    settings = _inductor_settings(compiler, disabled, mode, options)
    tensors = [value for value in inputs if isinstance(value, Tensor)]
    if any(tensor.is_meta for tensor in tensors):
        return graph.forward  # there is nothing to compute or reduce, and eager gets the shapes right
    _ops.load()
    _adopt.install()

    params = {index: value for index, value in enumerate(inputs) if isinstance(value, nn.Parameter)}
    placeholders = graph.graph.find_nodes(op="placeholder")
    names = {index: _name(param, placeholders[index].name) for index, param in params.items()}
    passes = tuple(dict.fromkeys(each for state in states_of(params.values()) for each in state.passes))
    identity = repr(
        (
            sorted(params),
            sorted(disabled),
            [_wrapping(tensor) for tensor in tensors if type(tensor) not in (Tensor, nn.Parameter)],
        )
    )
    shapes = [getattr(node.meta.get("example_value"), "shape", None) for node in placeholders]
    modes = torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled("cuda")
    facts = (graph.code, shapes, [(tensor.dtype, tensor.device, tensor.requires_grad) for tensor in tensors], modes)
    key = hashlib.sha256(repr((facts, identity, compiler, len(passes), source_digest(), torch.__version__)).encode())
    record = GraphRecord(key.hexdigest()[:32], _graph_break(graph))
    for param in params.values():
        record.params[param] = True

    own_partitioner = settings.get("custom_partitioner_fn", _compat.inductor_config.custom_partitioner_fn)
    rewriter = Rewriter(names, identity, record, passes, disabled, own_partitioner)
    if sharded := [placeholders[index] for index, value in enumerate(inputs) if isinstance(value, ShardedParam)]:
        _compat.detach_inputs_without_grad(graph, sharded)
        # The first would move gathers away from their uses, and the second would move uses past a release.
        settings |= {"reorder_for_peak_memory": False, "reorder_for_locality": False}
        last_pass = settings.get("post_grad_custom_post_pass", _compat.inductor_config.post_grad_custom_post_pass)
        settings["post_grad_custom_post_pass"] = ReleaseAfterLastUse(last_pass)
    # No key can cover what a user's pass depends on. Inductor's own cache, keyed on the result, still works.
    uncached = {"enable_autograd_cache": False} if passes else {}
    with naming_parameters(placeholders, inputs, names), _compat.functorch_config.patch(uncached):
        if compiler == "eager":
            compiled = compile_eagerly(graph, inputs, rewriter)
        else:
            settings["custom_partitioner_fn"] = rewriter
            compiled = _compat.compile_with_inductor(graph, inputs, settings, rewriter.rewrite, verify_gathers)
    if not record.listings:
        record.restore()
    return _Runner(compiled, record, inputs, passes).run


def compile_eagerly(graph: GraphModule, inputs: list[Any], rewriter: Rewriter) -> Any:
    def compile_as(kind: str, module: GraphModule, _: Any) -> Any:
        rewriter.rewrite(module, kind)
        return _compat.boxed(module)

    compilers = {"fw_compiler": "forward", "bw_compiler": "backward", "inference_compiler": "inference"}
    return _compat.aot_autograd(
        **{key: functools.partial(compile_as, kind) for key, kind in compilers.items()},
        partition_fn=rewriter,
        keep_inference_input_mutations=True,
    )(graph, inputs)


def register_if_not_installed() -> None:
    """An installed package is found through its entry point; a checkout has none."""
    if not importlib.metadata.entry_points(group="torch_dynamo_backends", name="deepcompile"):
        _compat.register_backend(backend, name="deepcompile")


class _Runner:
    """What happens around each call of a compiled graph."""

    def __init__(
        self, compiled: Callable[..., Any], record: GraphRecord, inputs: list[Any], passes: Sequence[Pass]
    ) -> None:
        self._compiled, self._record, self._passes = compiled, record, set(passes)
        is_param = [isinstance(value, nn.Parameter) for value in inputs]
        self._first_param = is_param.index(True) if any(is_param) else None
        self._data = [index for index, value in enumerate(inputs) if isinstance(value, Tensor) and not is_param[index]]
        self._wrappers = [index for index in self._data if _compat.is_traceable_wrapper_subclass(inputs[index])]
        self._data_numel = [inputs[index].numel() for index in self._data]
        self._fp16 = any(
            torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) == torch.float16
            for kind in ("cpu", "cuda")
        )

    def run(self, *args: Any) -> Any:
        if self._first_param is not None:
            param = args[self._first_param]
            self._record.params[param] = True
            if state := owner_of(param):
                state.scales_loss |= self._fp16
                if set(state.passes) - self._passes or (self._passes and not state.passes):
                    raise RuntimeError(
                        "Dynamo reused a graph that was compiled for a model with other passes. "
                        "Call torch.compiler.reset() between the two models."
                    )
        for index in self._wrappers:
            _wait_for_collectives(args[index])
        return self._run_within_budget(args) if _planner.watching else self._compiled(*args)

    def _run_within_budget(self, args: Sequence[Any]) -> Any:
        # A dynamic graph was estimated for the shapes that it was compiled with.
        ratios = [
            args[index].numel() / numel
            for index, numel in zip(self._data, self._data_numel, strict=True)
            if numel and args[index].numel() != numel
        ]
        scale, activations = min(ratios, default=1), self._record.activations
        for planner in _planner.watching:
            planner.before_graph(int(activations.peak * scale))
        outputs = self._compiled(*args)
        if node := next(filter(None, (getattr(output, "grad_fn", None) for output in outputs)), None):
            for planner in _planner.watching:
                planner.after_graph(node, int(activations.saved * scale))
        return outputs


def _inductor_settings(compiler: str, disabled: Any, mode: str | None, options: dict[str, Any]) -> dict[str, Any]:
    if compiler not in ("inductor", "eager"):
        raise ValueError(f'the option "compiler" must be "inductor" or "eager", not {compiler!r}.')
    if isinstance(disabled, str) or not set(disabled) <= set(OPTIONAL_PASSES):
        raise ValueError(
            f'the option "disable_passes" must be a list of names from {OPTIONAL_PASSES}, not {disabled!r}.'
        )
    settings = _compat.inductor_settings(mode, options)
    if settings.get("triton.cudagraphs", _compat.inductor_config.triton.cudagraphs):
        culprit = f'mode="{mode}"' if mode else "the option triton.cudagraphs"
        raise ValueError(
            f"{culprit} replays CUDA graphs, which would skip the reduction of gradients. "
            'Use mode="default" or "max-autotune-no-cudagraphs".'
        )
    return settings


def _name(param: Tensor, placeholder: str) -> str:
    if state := owner_of(param):
        return state.layout.slots[state.slot_of[id(param)]].name
    path = re.sub(r"^[lg]_(self_|fn_)?(modules_|parameters_)?", "", placeholder.lower()).rstrip("_")
    return re.sub(r"_(modules|parameters)_", ".", path)


def _graph_break(graph: GraphModule) -> str | None:
    reason = getattr(graph, "compile_subgraph_reason", None)
    if reason is None or not reason.graph_break:
        return None
    place = f" at {reason.user_stack[-1].filename}:{reason.user_stack[-1].lineno}" if reason.user_stack else ""
    return reason.reason.strip().splitlines()[0] + place


def _inner_tensors(tensor: Any) -> list[Any]:
    return (
        [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
        if _compat.is_traceable_wrapper_subclass(tensor)
        else []
    )


def _wrapping(tensor: Any) -> Any:
    """Torch's cache key misses an async tensor inside another wrapper."""
    return type(tensor).__name__, [_wrapping(inner) for inner in _inner_tensors(tensor)]


def _wait_for_collectives(tensor: Any) -> None:
    """A compiled graph reads inner tensors directly, past the wrapper that would have waited."""
    if isinstance(tensor, _compat.AsyncCollectiveTensor):
        tensor.trigger_wait()
    for inner in _inner_tensors(tensor):
        _wait_for_collectives(inner)
