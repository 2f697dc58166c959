"""The private torch APIs that the core uses. extras.py has the rest, so a new torch version touches one folder."""

import functools
import operator
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from datetime import timedelta
from types import FunctionType, SimpleNamespace
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.backends.registry import register_backend
from torch._dynamo.eval_frame import OptimizedModule, cached_backends, innermost_backend, set_code_exec_strategy
from torch._dynamo.exc import SkipFrame
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.output_graph import GraphCompileReason
from torch._dynamo.source import AttrSource, GlobalStateSource
from torch._dynamo.symbolic_convert import tls as _tracing
from torch._dynamo.types import FrameAction, FrameExecStrategy
from torch._dynamo.variables.base import AttributeMutationExisting, ValueMutationExisting
from torch._functorch import config as functorch_config
from torch._functorch._aot_autograd import descriptors
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._guards import TracingContext
from torch._higher_order_ops.wrap import tag_activation_checkpoint as traced_checkpoint
from torch._inductor import config as inductor_config
from torch._inductor.custom_graph_pass import CustomGraphPass, CustomPartitionerFn
from torch._inductor.runtime.cache_dir_utils import cache_dir
from torch._ops import OpOverload
from torch._prims_common import is_non_overlapping_and_dense_or_false
from torch._subclasses.fake_tensor import is_fake
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = [
    "AsyncCollectiveTensor", "CustomGraphPass", "CustomPartitionerFn", "OpOverload", "OptimizedModule",
    "aot_autograd", "cache_dir", "descriptors", "functorch_config", "inductor_config", "is_fake",
    "is_non_overlapping_and_dense_or_false", "is_traceable_wrapper_subclass", "min_cut_rematerialization_partition",
    "register_backend", "traced_checkpoint", "tree_leaves", "tree_map_only",
]  # fmt: skip

TESTED_TORCH = ("2.11", "2.13", "2.16")
VIEW_BASE = "_base"  # the attribute, for graphs
no_torch_function: Any = torch._C._disabled_torch_function_impl
view_base = operator.attrgetter(VIEW_BASE)
version_of = operator.attrgetter("_version")
post_accumulate_hooks = operator.attrgetter("_post_accumulate_grad_hooks")
schema_of = operator.attrgetter("_schema")
number_of = operator.methodcaller("_sequence_nr")  # of an autograd node. Each thread counts its nodes as it makes them
no_autocast = torch._C._DisableAutocast
make_wrapper_subclass = torch.Tensor._make_wrapper_subclass
foreach_norm = torch._foreach_norm
current_autograd_node = torch._C._current_autograd_node
# Returns the function that undoes it. Without it, a checkpoint around any Python side effect isn't compiled, even one
# that is taken back. The value tells it from a user's own setting.
allow_side_effects_in_checkpoints = torch._dynamo.config._make_closure_patcher(
    skip_fwd_side_effects_in_bwd_under_checkpoint="deepcompile"
)
graph_breaks = torch._dynamo.utils.graph_break_reasons  # all so far, each with a reason and a stack
next_node_number = torch.autograd._get_sequence_nr
try_latest_graph_first = torch._C._dynamo.eval_frame._set_lru_cache  # type: ignore[attr-defined]


def torch_is_tested() -> bool:
    return ".".join(torch.__version__.split(".")[:2]) in TESTED_TORCH


def inductor_settings(mode: str | None, options: dict[str, Any]) -> dict[str, Any]:
    """What torch.compile's own backend makes of these arguments, with its checks."""
    return dict(torch._TorchCompileInductorWrapper(mode, options, None).config)


def requested_backends() -> set[str | None]:
    """The names given to torch.compile since Dynamo's last reset, whether or not a graph has followed."""
    return {getattr(backend, "compiler_name", None) for backend in cached_backends.values()}


def backend_of(module: torch.nn.Module) -> str | None:
    """The name of the backend that this very module is compiled with, in any of the three ways."""
    for call in map(vars(module).get, ("_compiled_call_impl", "forward")):
        if hasattr(call, "_torchdynamo_orig_callable") and isinstance(call, FunctionType):
            closure = dict(zip(call.__code__.co_freevars, call.__closure__ or (), strict=True))
            if "callback" in closure:
                return getattr(innermost_backend(closure["callback"].cell_contents), "compiler_name", None)
    return None


@functools.cache
def inductor() -> SimpleNamespace:
    """Inductor's private parts, which take a second to import."""
    from torch._inductor import compile_fx, decomposition, ir, lowering, virtualized
    from torch._inductor.fx_passes import post_grad

    return SimpleNamespace(
        compile_fx=compile_fx.compile_fx,
        compile_fx_inner=compile_fx.compile_fx_inner,
        decompositions=decomposition.select_decomp_table,
        lowerings=lowering.lowerings,
        make_fallback=lowering.make_fallback,
        MultiOutput=ir.MultiOutput,
        remove_noop_ops=post_grad.remove_noop_ops,
        current=virtualized.V,
    )


def data_dependent_sizes(nodes: list[torch.fx.Node]) -> set[Any]:
    values = tree_leaves([node.meta.get("val") for node in nodes])
    sizes = tree_leaves([list(value.shape) if isinstance(value, torch.Tensor) else value for value in values])
    expressions = [size.node._expr for size in sizes if isinstance(size, torch.SymInt)]
    return {symbol for expression in expressions for symbol in free_unbacked_symbols(expression)}


def detach_inputs_without_grad(graph: torch.fx.GraphModule, inputs: list[torch.fx.Node]) -> None:
    """Detaches these inputs of a no_grad graph. Torch 2.11 would differentiate a returned view of a subclass."""
    switches_grad = graph.graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled)
    if torch.__version__ >= "2.13" or torch.is_grad_enabled() or switches_grad:
        return
    for node in inputs:
        readers = list(node.users)
        with graph.graph.inserting_after(graph.graph.find_nodes(op="placeholder")[-1]):
            detached = graph.graph.call_method("detach", (node,))
        for reader in readers:
            reader.replace_input_with(node, detached)
    graph.recompile()


def recompile_when_unfrozen(placeholder: Any) -> None:
    """Guards that a parameter is still frozen. Torch 2.11 skips that while its module holds the same one."""

    def still_frozen(builder: Any, guard: Any) -> None:
        condition = [f"not {builder.arg_ref(guard)}.requires_grad"]
        builder.add_python_lambda_leaf_guard_to_root(condition, condition)

    if torch.__version__ < "2.13":
        install_guard(placeholder._dynamo_source.make_guard(still_frozen))


def recompile_when(condition: Callable[[], object], why: str) -> None:
    """Adds a guard to the graph that is being compiled, which fails once the condition holds."""

    def not_yet(builder: Any, guard: Any) -> None:
        builder.add_python_lambda_leaf_guard_to_root(["not condition()"], [why], {"condition": condition})

    if TracingContext.try_get():
        install_guard(GlobalStateSource().make_guard(not_yet))


def recompile_when_hooked() -> None:
    """Guards the empty tables of hooks that Dynamo has seen. By itself it would ignore a module's first hook."""
    if not (translator := getattr(_tracing, "current_tx", None)):
        return
    skipped = (each for each in translator.output.guards if each.create_fn is GuardBuilder.EMPTY_NN_MODULE_HOOKS_DICT)
    if tables := [guard.originating_source for guard in skipped]:
        module = translator.import_source("torch.nn.modules.module")
        kinds = "forward_pre", "forward", "backward_pre", "backward"
        tables += (AttrSource(module, f"_global_{kind}_hooks") for kind in kinds)
        install_guard(*(table.make_guard(GuardBuilder.SEQUENCE_LENGTH) for table in tables))


def has_allowed_side_effects() -> bool:
    return str(torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint) == "deepcompile"


def frame_has_side_effects() -> bool:
    """Whether the frame that Dynamo has just traced leaves a Python object changed that it didn't make."""
    if not (translator := getattr(_tracing, "current_tx", None)):
        return False
    effects = translator.output.side_effects

    def is_restored(changed: Any) -> bool:
        before, stored = getattr(changed, "value", None), effects.store_attr_mutations.get(changed)
        return bool(stored) and all(
            after.is_python_constant() and after.as_python_constant() is getattr(before, name, effects)
            for name, after in stored.items()
        )

    existing = AttributeMutationExisting | ValueMutationExisting
    changed = (each for each in effects._get_modified_vars() if isinstance(each.mutation_type, existing))
    return not all(map(is_restored, changed))


def has_traced_value(example: Any) -> bool:
    """Whether tracing can read the number in this input: a float that has changed, or a scalar tensor on the CPU."""
    return getattr(example, "item_memo", None) is not None


def skip_frame(why: str) -> NoReturn:
    """Has Dynamo run the frame that it has just traced eagerly, and lists that among its graph breaks."""
    code = _tracing.current_tx.f_code
    GraphCompileReason(why, [traceback.FrameSummary(code.co_filename, code.co_firstlineno, code.co_name)])
    raise SkipFrame(why)


def count_graphs() -> int:
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def boxed(graph: torch.fx.GraphModule) -> Callable[[list[Any]], Any]:
    """Runs the graph in AOTAutograd's convention, which frees each input after its last use."""
    graph.graph.set_codegen(torch.fx.graph._BoxedCodeGen())
    graph.recompile()
    _LazyGraphModule.force_recompile(graph)  # or its first run would call the hooks of all modules

    def run(inputs: list[Any]) -> Any:
        return graph.forward(inputs)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def keep_saved_tensors_intact() -> None:
    """Forbids backward to overwrite its saved tensors. One that may do so refuses retain_graph=True ever after."""
    context = TracingContext.try_get()
    if context and context.fw_metadata and context.fw_metadata.bw_donated_idxs:
        context.fw_metadata.bw_donated_idxs.clear()  # with tensor subclasses, two objects share the list


def saved_tensor_hooks() -> str | None:
    """The name of the module that the active saved-tensor hooks come from, if there are any."""
    hooks: Any = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks and (getattr(hooks[0], "__module__", None) or "?")


def is_traced_in_backward(node: torch.fx.Node) -> bool:
    return node.meta.get("partitioner_tag") in ("is_backward", "must_be_in_backward")


def skip_backward(node: Any, skips: bool) -> None:
    """Makes the node of a Python function return no gradients without running, or undoes that."""
    nothing = (None,) * len(node.needs_input_grad)
    for name in ("apply", "apply_boxed"):
        if skips:
            vars(node)[name] = lambda *_: nothing
        else:
            vars(node).pop(name, None)


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def parameters(module: torch.nn.Module) -> list[torch.nn.Parameter]:
    """Module.parameters() in another order, without the names whose making takes most of its time."""
    modules: list[Any] = [module]
    seen, found = {None, module}, []
    for each in modules:
        tables = each.__dict__  # Module's __getattr__ slows every attribute down
        if tables["_parameters"]:
            found += tables["_parameters"].values()
        for child in tables["_modules"].values() if tables["_modules"] else ():
            if child not in seen:
                seen.add(child)
                modules.append(child)
    return list({id(param): param for param in found if param is not None}.values())


def inner_tensors(tensor: Any) -> list[Any]:
    """The tensors that a wrapper subclass holds."""
    names = tensor.__tensor_flatten__()[0] if is_traceable_wrapper_subclass(tensor) else ()
    return [getattr(tensor, name) for name in names]


def tensors_on(storage: torch.UntypedStorage) -> int:
    """Counts the live tensors that use this storage object."""
    return torch._C._storage_Use_Count(storage._cdata) - 1


def running_modules() -> Iterator[torch.nn.Module]:
    """The modules whose calls are under way on this thread, innermost first. Compiled graphs hide those inside them."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code is torch.nn.Module._call_impl.__code__:
            yield frame.f_locals["self"]


def state_dict_hooks(module: torch.nn.Module) -> list[Any]:
    return list(module._state_dict_hooks.values())


def hook_tables(module: torch.nn.Module) -> list[Any]:
    return [module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks]


def global_hook_tables() -> list[Any]:
    modules, optimizers = torch.nn.modules.module, sys.modules["torch.optim.optimizer"]
    forward = modules._global_forward_pre_hooks, modules._global_forward_hooks
    backward = modules._global_backward_pre_hooks, modules._global_backward_hooks
    return [*forward, *backward, optimizers._global_optimizer_pre_hooks, optimizers._global_optimizer_post_hooks]


def global_hooks() -> tuple[Any, ...]:
    """The numbers of the hooks that are on all modules. Torch never gives one twice."""
    return tuple(number for table in global_hook_tables()[:4] for number in table)


def never_compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes Dynamo skip this function and all that it calls. Unlike torch.compiler.disable, it adds no frame."""
    set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))
    return function


def written_arguments(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Any]:
    for position, argument in enumerate(schema_of(op).arguments):
        if argument.alias_info and argument.alias_info.is_write:
            yield from tree_leaves(args[position] if position < len(args) else kwargs.get(argument.name))


def group_timeout(group: dist.ProcessGroup, device: torch.device) -> timedelta:
    return group._get_backend(device).options._timeout


def lazy_gloo_group(store: dist.Store, rank: int, size: int, timeout: timedelta) -> dist.ProcessGroupGloo:
    """A group that connects two ranks when they first talk, on the interface that gloo would choose itself."""
    gloo: Any = dist.ProcessGroupGloo
    options, interface = gloo._Options(), os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
    device = gloo.create_device(interface=interface, lazy_init=True) if interface else gloo.create_default_device(True)
    options._devices, options._timeout, options._threads = [device], timeout, 1
    return gloo(store, rank, size, options)
