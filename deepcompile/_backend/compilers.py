"""What runs a rewritten graph: the graph itself, or Inductor, which is told here how to call the operators."""

import functools
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from torch.fx import GraphModule

from .._torch import compat
from .._torch.ops import dc
from .passes.gather_params import ReleaseAfterLastUse
from .passes.graphs import calls, is_random
from .passes.verify import verify_gathers
from .rewriter import Rewriter

OPTIONAL_PASSES = ("matmul_into_slot",)


class Options(NamedTuple):
    compiler: str = "eager"  # or "inductor"
    disabled: Collection[str] = ()  # passes
    settings: dict[str, Any] = {}  # Inductor's  # noqa: RUF012
    partitioner: Any = None  # the user's own


def read_options(mode: str | None, options: dict[str, Any] | None) -> Options:
    """Checks torch.compile's arguments."""
    options = dict(options or {})
    compiler, disabled = options.pop("compiler", "inductor"), options.pop("disable_passes", ())
    if compiler not in ("inductor", "eager"):
        raise ValueError(f'the option "compiler" must be "inductor" or "eager", not {compiler!r}.')
    if isinstance(disabled, str) or not set(disabled) <= set(OPTIONAL_PASSES):
        raise ValueError(f'the option "disable_passes" must list names from {OPTIONAL_PASSES}, not {disabled!r}.')
    settings = compat.inductor_settings(mode, options)
    if settings.get("triton.cudagraphs", compat.inductor_config.triton.cudagraphs):
        culprit = f'mode="{mode}"' if mode else "the option triton.cudagraphs"
        raise ValueError(
            f"{culprit} runs CUDA graphs, which would skip the reduction of gradients. "
            'Use mode="default" or "max-autotune-no-cudagraphs", and pass your step to deepcompile.capture().'
        )
    partitioner = settings.get("custom_partitioner_fn", compat.inductor_config.custom_partitioner_fn)
    return Options(compiler, disabled, settings, partitioner)


def compile_with(options: Options, graph: GraphModule, inputs: list[Any], rewriter: Rewriter, can_cache: bool) -> Any:
    """Without `can_cache`, AOTAutograd's cache is off. Inductor's, which is keyed on the result, still works."""
    with compat.functorch_config.patch({} if can_cache else {"enable_autograd_cache": False}):
        if options.compiler == "eager":
            return compile_eagerly(graph, inputs, rewriter)
        return _compile_with_inductor(graph, inputs, rewriter, options.settings)


def compile_eagerly(graph: GraphModule, inputs: list[Any], rewriter: Rewriter, decompositions: Any = None) -> Any:
    def compile_as(kind: str, module: GraphModule, _: Any) -> Any:
        rewriter.rewrite(module, kind)
        return compat.boxed(module)

    compilers = {"fw_compiler": "forward", "bw_compiler": "backward", "inference_compiler": "inference"}
    # On a GPU, dropout inside a checkpoint would otherwise draw from a generator of its own.
    with compat.functorch_config.patch(graphsafe_rng_functionalization=False):
        return compat.aot_autograd(
            **{key: functools.partial(compile_as, kind) for key, kind in compilers.items()},
            partition_fn=rewriter,
            decompositions=decompositions,
            keep_inference_input_mutations=True,
        )(graph, inputs)


def _compile_with_inductor(graph: GraphModule, inputs: list[Any], rewriter: Rewriter, settings: dict[str, Any]) -> Any:
    inductor = compat.inductor()
    _register_lowerings()

    def inner_compile(part: GraphModule, part_inputs: Any, **kwargs: Any) -> Any:
        kind = "backward" if kwargs.get("is_backward") else "inference" if kwargs.get("is_inference") else "forward"
        if calls(part.graph, dc.read_param):
            inductor.remove_noop_ops(part.graph)  # later, it would turn a copy of a weight into a use after release
        rewriter.rewrite(part, kind)
        # reduce_grad checks such a length itself, and names the parameter; Inductor's assertions would come first.
        unchecked = {"size_asserts": False, "scalar_asserts": False}
        patches = unchecked if _reduces_data_dependent_length(part) else {}
        if kind == "inference" and any(map(is_random, part.graph.nodes)):
            patches["reorder_for_locality"] = False  # a reentrant checkpoint's second run must draw in the same order
        with compat.inductor_config.patch(patches):
            return inductor.compile_fx_inner(part, part_inputs, **kwargs)

    settings = settings | {"custom_partitioner_fn": rewriter}
    return inductor.compile_fx(graph, inputs, inner_compile=inner_compile, config_patches=settings)


def with_gathers_in_order(options: Options) -> Options:
    """The options for a stage-3 graph, in which Inductor must not move reads of weights."""
    last_pass = options.settings.get("post_grad_custom_post_pass", compat.inductor_config.post_grad_custom_post_pass)
    settings = options.settings | {
        "reorder_for_peak_memory": False,  # would move gathers away from their uses
        "reorder_for_locality": False,  # would move uses past a release
        "post_grad_custom_post_pass": ReleaseAfterLastUse(last_pass),
    }
    return options._replace(settings=settings)


def _reduces_data_dependent_length(module: GraphModule) -> bool:
    """Whether the graph has just one data-dependent size, and that is a gradient's."""
    gradients = [reduce.all_input_nodes[0] for reduce in calls(module.graph, dc.reduce_grad)]
    in_gradients = compat.data_dependent_sizes(gradients)
    return bool(in_gradients) and len(compat.data_dependent_sizes(list(module.graph.nodes))) == 1


@functools.cache
def _register_lowerings() -> None:
    inductor = compat.inductor()
    for name in ("reduce_grad", "reduce_grad_mm", "sync_grad", "allgather_param", "wait_allgather", "release_param"):
        op = getattr(dc, name).default
        inductor.make_fallback(op, warn=False)
        inductor.lowerings[op] = _called_unboxed(name, inductor.lowerings[op])
    release = dc.release_param.default
    inductor.lowerings[release] = _after_its_readers(inductor.lowerings[release])


def _called_unboxed(name: str, fallback: Callable[..., Any]) -> Callable[..., Any]:
    """Has Inductor's code call the operator without torch.ops, whose host time shows at seven calls a parameter."""
    inductor = compat.inductor()

    def lower(*args: Any, **kwargs: Any) -> Any:
        lowering = inductor.current.graph
        before = len(lowering.operations)
        result = fallback(*args, **kwargs)
        for operation in lowering.operations[before:]:
            if isinstance(operation, inductor.MultiOutput):
                operation.skip_size_stride_alignment_checks = True  # it is an alias, or a slot
            elif getattr(operation, "op_overload", None) is getattr(dc, name).default and not lowering.cpp_wrapper:
                operation.python_kernel_name = f"torch.ops.dc.unboxed.{name}"
        return result

    return lower


def _after_its_readers(release: Callable[..., Any]) -> Callable[..., Any]:
    """Lowers a release after its tensor's pending readers, which Inductor would emit too late."""

    def lower(param: Any, handle: Any) -> Any:
        lowering = compat.inductor().current.graph
        if lowering.current_node is calls(lowering.module.graph, dc.release_param)[0]:
            verify_gathers(lowering.module)
        lowering.mark_buffer_mutated(param.get_name())
        return release(param, handle)

    return lower
