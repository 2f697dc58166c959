"""Every private torch API that the package uses, so that a new torch version touches one file."""

import contextlib
import functools
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from types import FunctionType, SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.backends.registry import register_backend
from torch._dynamo.eval_frame import OptimizedModule, cached_backends, innermost_backend, set_code_exec_strategy
from torch._dynamo.exc import SkipFrame
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, GlobalStateSource
from torch._dynamo.symbolic_convert import tls as _tracing
from torch._dynamo.types import FrameAction, FrameExecStrategy
from torch._dynamo.variables.base import AttributeMutationExisting, ValueMutationExisting
from torch._functorch import config as functorch_config
from torch._functorch._aot_autograd import descriptors
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._guards import CompileContext, TracingContext, compile_context, tracing
from torch._higher_order_ops.wrap import tag_activation_checkpoint as traced_checkpoint
from torch._inductor import config as inductor_config
from torch._inductor.custom_graph_pass import CustomGraphPass, CustomPartitionerFn, CustomRuntimeEstimator
from torch._inductor.runtime.cache_dir_utils import cache_dir
from torch._ops import OpOverload, _higher_order_ops
from torch._prims_common import is_non_overlapping_and_dense_or_false
from torch._subclasses.fake_tensor import FakeTensorMode, is_fake
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only

__all__ = [
    "AsyncCollectiveTensor",
    "CustomGraphPass",
    "CustomPartitionerFn",
    "CustomRuntimeEstimator",
    "FakeTensorMode",
    "OpOverload",
    "OptimizedModule",
    "SkipFrame",
    "TorchDispatchMode",
    "aot_autograd",
    "cache_dir",
    "descriptors",
    "functorch_config",
    "inductor_config",
    "is_fake",
    "is_non_overlapping_and_dense_or_false",
    "is_traceable_wrapper_subclass",
    "min_cut_rematerialization_partition",
    "register_backend",
    "traced_checkpoint",
    "tree_flatten",
    "tree_leaves",
    "tree_map_only",
]

TESTED_TORCH = ("2.11", "2.13", "2.16")
VIEW_BASE = "_base"  # the attribute, for graphs
no_torch_function: Any = torch._C._disabled_torch_function_impl
make_wrapper_subclass = torch.Tensor._make_wrapper_subclass
assert_on_device = torch._assert_async
flash_attention = torch.ops.aten._scaled_dot_product_flash_attention.default
cpu_attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
foreach_norm = torch._foreach_norm
current_autograd_node = torch._C._current_autograd_node
scoped_library = torch.library._scoped_library
# Returns the function that undoes it. Without it, a checkpoint around any Python side effect isn't compiled, even one
# that is taken back, as in transformers. The value tells it from a user's own setting.
allow_side_effects_in_checkpoints = torch._dynamo.config._make_closure_patcher(
    skip_fwd_side_effects_in_bwd_under_checkpoint="deepcompile"
)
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
    """Its parts take a second to import, so only on demand."""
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
    """Torch 2.11 tries to differentiate a view of a tensor subclass that a no_grad graph returns."""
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
    """Torch 2.11 skips a parameter's guard while its module holds the same one, and would never train it."""

    def still_frozen(builder: Any, guard: Any) -> None:
        condition = [f"not {builder.arg_ref(guard)}.requires_grad"]
        builder.add_python_lambda_leaf_guard_to_root(condition, condition)

    if torch.__version__ < "2.13":
        install_guard(placeholder._dynamo_source.make_guard(still_frozen))


def recompile_when(condition: Callable[[], object], why: str) -> None:
    def not_yet(builder: Any, guard: Any) -> None:
        builder.add_python_lambda_leaf_guard_to_root(["not condition()"], [why], {"condition": condition})

    if TracingContext.try_get():
        install_guard(GlobalStateSource().make_guard(not_yet))


def recompile_when_hooked() -> None:
    """Dynamo doesn't guard the empty tables of hooks that it has seen, so it would ignore a module's first hook."""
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
    return any(
        isinstance(each.mutation_type, existing) and not is_restored(each) for each in effects._get_modified_vars()
    )


def has_traced_value(example: Any) -> bool:
    """Whether tracing can read the number in this input: a float that has changed, or a scalar tensor on the CPU."""
    return getattr(example, "item_memo", None) is not None


def count_graphs() -> int:
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def is_symbolic_size(value: Any) -> bool:
    """The ragged dimension of a jagged tensor is symbolic too, but no number."""
    return isinstance(value, torch.SymInt) and not isinstance(value.node.hint, torch.SymInt)


class LaterCompile:
    """Made inside a backend, it lets that graph be compiled again after Dynamo has finished with it."""

    def __init__(self, inputs: list[Any]) -> None:
        self._tracing, self._compiling = TracingContext.get(), CompileContext.try_get()
        self._mode: Any = self._tracing.fake_mode
        self._inputs = [self._fake(each) if isinstance(each, torch.Tensor) else each for each in inputs]
        self._gpus = {each.device for each in inputs if isinstance(each, torch.Tensor) and each.is_cuda}

    def _fake(self, tensor: torch.Tensor) -> torch.Tensor:
        symbols = self._tracing.tensor_to_context.get(tensor)
        return self._mode.from_tensor(tensor, symbolic_context=symbols, source=symbols and symbols.tensor_source)

    @contextlib.contextmanager
    def resumed(self) -> Iterator[list[Any]]:
        """Gives inputs without values."""
        with (
            torch._dynamo.convert_frame.compile_lock,
            torch.random.fork_rng(self._gpus),  # Inductor times kernels on random tensors
            torch._dynamo.utils.chromium_event_timed("dynamo", log_pt2_compile_event=True),  # or caches miss
            torch._dynamo.utils.get_metrics_context(),
            compile_context(self._compiling),
            tracing(self._tracing),
        ):
            yield list(self._inputs)

    def guards(self) -> Callable[[Sequence[int]], bool]:
        """Tests the symbolic inputs for all that has been assumed of them, also since Dynamo made its guards."""
        shapes, symbols = self._mode.shape_env, list(filter(is_symbolic_size, self._inputs))
        code = shapes.produce_guards_expression(symbols, guards=shapes.get_pruned_guards(symbols), ignore_static=False)
        return functools.lru_cache(lambda sizes: not code or shapes.evaluate_guards_expression(code, sizes))


def forgetting_new_symbols() -> contextlib.AbstractContextManager[None]:
    """To weigh an operator the partitioner runs it again, and the sizes that this makes up belong to no graph."""
    mode: Any = TracingContext.get().fake_mode
    return mode.shape_env.ignore_fresh_unbacked_symbols()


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
    """A backward that may overwrite its saved tensors refuses retain_graph=True ever after."""
    context = TracingContext.try_get()
    if context and context.fw_metadata and context.fw_metadata.bw_donated_idxs:
        context.fw_metadata.bw_donated_idxs.clear()  # with tensor subclasses, two objects share the list


def saved_tensor_hooks() -> str | None:
    """The module that the active ones come from."""
    hooks: Any = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks and (getattr(hooks[0], "__module__", None) or "?")


def is_traced_in_backward(node: torch.fx.Node) -> bool:
    return node.meta.get("partitioner_tag") in ("is_backward", "must_be_in_backward")


def number_of(node: Any) -> int:
    """Each thread numbers its autograd nodes as it makes them."""
    return node._sequence_nr()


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


def persistent_buffers(module: torch.nn.Module) -> list[torch.Tensor]:
    """The buffers that belong in a state dict."""
    named = ((each, *item) for each in module.modules() for item in each._buffers.items())
    return [value for each, name, value in named if value is not None and name not in each._non_persistent_buffers_set]


def has_post_accumulate_hooks(param: torch.Tensor) -> bool:
    return bool(param._post_accumulate_grad_hooks)


def view_base(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def version_of(tensor: torch.Tensor) -> int:
    return tensor._version


def is_held_in_cpp(tensor: Any) -> bool:
    return tensor._use_count() > 1


def tensors_on(storage: torch.UntypedStorage) -> int:
    """Counts the live tensors that use this storage object."""
    return torch._C._storage_Use_Count(storage._cdata) - 1


def running_modules() -> Iterator[torch.nn.Module]:
    """The modules whose calls are under way on this thread, innermost first. Compiled graphs hide those inside them."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code is torch.nn.Module._call_impl.__code__:
            yield frame.f_locals["self"]


def running_ddp() -> torch.nn.Module | None:
    """The DDP whose forward this is."""
    return DistributedDataParallel._active_ddp_module


def state_dict_hooks(module: torch.nn.Module) -> list[Any]:
    return list(module._state_dict_hooks.values())


def hook_tables(module: torch.nn.Module) -> list[Any]:
    return [module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks]


def member_tables(module: torch.nn.Module) -> list[Any]:
    return [module._modules, module._parameters, module._buffers]


TENSOR_HOOKS = "_backward_hooks", "_post_accumulate_grad_hooks"  # the attributes that hold them
STEP_HOOKS = "_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"


def global_hook_tables() -> list[Any]:
    modules, optimizers = torch.nn.modules.module, sys.modules["torch.optim.optimizer"]
    forward = modules._global_forward_pre_hooks, modules._global_forward_hooks
    backward = modules._global_backward_pre_hooks, modules._global_backward_hooks
    return [*forward, *backward, optimizers._global_optimizer_pre_hooks, optimizers._global_optimizer_post_hooks]


def global_hooks() -> tuple[Any, ...]:
    """The numbers of the hooks that are on all modules. Torch never gives one twice."""
    return tuple(number for table in global_hook_tables()[:4] for number in table)


def is_inside_compiler() -> bool:
    """Whether this thread is compiling a graph just now, be it a backward one."""
    return CompileContext.try_get() is not None


def never_compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Nor is what it calls. Unlike torch.compiler.disable, it adds no frame that Dynamo would look at."""
    set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))
    return function


def free_blas_workspaces() -> None:
    torch._C._cuda_clearCublasWorkspaces()


def stop_allocating_to_pool(device: torch.device, pool: Any) -> None:
    with contextlib.suppress(RuntimeError):  # it has stopped already
        torch._C._cuda_endAllocateToPool(device.index, pool)


class _LastGroup(functools.partial):
    shutdown = abort = functools.partial.__call__


def before_groups_end(callback: Callable[[], None]) -> None:
    """destroy_process_group() has no hook. It shuts down all that has a name, from the last name to the first."""
    names: Any = dist.distributed_c10d._world.pg_names
    if dist.is_initialized() and "~deepcompile" not in names.values():
        names[_LastGroup(callback)] = "~deepcompile"


def count_own_groups() -> int:
    """Part of the name of each group that is made without the other ranks."""
    return len(dist.distributed_c10d._world.pg_names)


def new_group_alone(ranks: list[int], number: int, **options: Any) -> Any:
    """Makes a process group without the ranks that are not in it. All in it pass one `number` >= count_own_groups()."""
    world: Any = dist.distributed_c10d._world
    # Torch names it after this rank's number of groups. 2.16 takes group_count, and raises it on these ranks alone.
    padding = dict.fromkeys((object() for _ in range(number - count_own_groups())), "")
    world.pg_names.update(padding)
    count, world.group_count = world.group_count, number
    # Torch would split the communicator off a default group that has a device, which takes all of its ranks.
    device, world.default_pg.bound_device_id = world.default_pg.bound_device_id, None
    try:
        return dist.new_group(ranks, use_local_synchronization=True, device_id=device, **options)
    finally:
        world.group_count, world.default_pg.bound_device_id = count, device
        for key in padding:
            del world.pg_names[key]


def backward_will_run(node: Any) -> bool:
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:  # torch's answer for a leaf whose gradient autograd.grad returns
        return False


def higher_order_operators() -> list[Any]:
    return list(_higher_order_ops.values())


def calls_being_traced() -> Iterator[tuple[Any, list[torch.fx.Node]]]:
    """The operators whose bodies Dynamo is in, and the call that it recorded last, each with its operands."""
    if translator := getattr(_tracing, "current_tx", None):
        for tracer in translator.output.tracers[1:]:
            yield tracer.source_target, tracer.graph.find_nodes(op="placeholder")
        if last := next(iter(reversed(translator.output.graph.nodes)), None):
            yield last.target, last.all_input_nodes


def schema_of(op: OpOverload) -> Any:
    return op._schema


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


@contextlib.contextmanager
def no_autocast() -> Iterator[None]:
    with torch._C._DisableAutocast():
        yield
