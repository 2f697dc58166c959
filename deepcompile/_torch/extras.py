"""The private torch APIs that only features use. The core never imports this file."""

import contextlib
import functools
import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch._guards import CompileContext, TracingContext, compile_context, tracing
from torch._inductor.custom_graph_pass import CustomRuntimeEstimator as CustomRuntimeEstimator
from torch._subclasses.fake_tensor import FakeTensorMode as FakeTensorMode
from torch.optim._muon import _zeropower_via_newtonschulz
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_flatten as tree_flatten

assert_on_device = torch._assert_async
flash_attention = torch.ops.aten._scaled_dot_product_flash_attention.default
cpu_attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
orthogonalize = _zeropower_via_newtonschulz
scoped_library = torch.library._scoped_library
TENSOR_HOOKS = "_backward_hooks", "_post_accumulate_grad_hooks"  # the attributes that hold them
STEP_HOOKS = "_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"


def is_symbolic_size(value: Any) -> bool:
    """Whether it is a symbolic number. The ragged dimension of a jagged tensor is symbolic too, but no number."""
    return isinstance(value, torch.SymInt) and not isinstance(value.node.hint, torch.SymInt)


class LaterCompile:
    """Lets a graph be compiled again after Dynamo has finished with it. Make it inside the backend."""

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
        """Restores Dynamo's context, and gives inputs without values."""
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
    """A context that ignores new sizes. The partitioner makes some up when it runs an operator to weigh it."""
    mode: Any = TracingContext.get().fake_mode
    return mode.shape_env.ignore_fresh_unbacked_symbols()


def without_guards() -> contextlib.AbstractContextManager[None]:
    """A context in which Dynamo doesn't note what is assumed of symbolic sizes."""
    mode: Any = TracingContext.get().fake_mode
    return mode.shape_env.suppress_guards()


def persistent_buffers(module: torch.nn.Module) -> list[torch.Tensor]:
    """The buffers that belong in a state dict."""
    named = ((each, *item) for each in module.modules() for item in each._buffers.items())
    return [value for each, name, value in named if value is not None and name not in each._non_persistent_buffers_set]


def member_tables(module: torch.nn.Module) -> list[Any]:
    return [module._modules, module._parameters, module._buffers]


def is_inside_compiler() -> bool:
    """Whether this thread is compiling a graph just now, be it a backward one."""
    return CompileContext.try_get() is not None


def is_at_recompile_limit(compiled: Callable[..., Any]) -> bool:
    """Whether Dynamo will compile no more graphs for this result of torch.compile."""
    graphs = torch._dynamo.eval_frame._debug_get_cache_entry_list(inspect.unwrap(compiled).__code__)
    return len(graphs) >= torch._dynamo.config.recompile_limit


def backend_failure(compiled: Callable[..., Any]) -> str | None:
    """Why the backend lately failed on this result of torch.compile, which Dynamo then ran eagerly."""
    name = inspect.unwrap(compiled).__code__.co_name
    reasons = (each.fail_reason for each in torch._dynamo.utils.get_compilation_metrics() if each.co_name == name)
    found = re.search(r"failed with (\S+?)\.?\s", " ".join(filter(None, reasons)))
    return found and f"its forward or backward can't be traced at {found[1]}"


def checkpoint_inputs() -> list[Any]:
    """The SavedTensors in which the running checkpoint keeps its inputs, unless they have hooks already."""
    pack, _ = torch._C._autograd._top_saved_tensors_default_hooks(True)
    frame = inspect.getclosurevars(pack).nonlocals["frame"]
    node = None if hasattr(frame, "saved_args") else frame.input_saver.grad_fn  # as in torch 2.11
    inputs = node._raw_saved_tensors if node else frame.saved_args
    saved: list[Any] = [each for each in inputs if isinstance(each, torch._C._autograd.SavedTensor)]
    if any(each.unpack_hook for each in saved):
        return []
    _ = node.saved_tensors if node else [each.unpack() for each in saved]  # raises if one was edited since
    return saved


def free_unused_pinned_memory(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)  # a block counts as used until its copies have ended
        torch._C._host_emptyCache()


def free_blas_workspaces() -> None:
    torch._C._cuda_clearCublasWorkspaces()


def stop_allocating_to_pool(device: torch.device, pool: Any) -> None:
    with contextlib.suppress(RuntimeError):  # it has stopped already
        torch._C._cuda_endAllocateToPool(device.index, pool)


class _LastGroup(functools.partial):
    shutdown = abort = functools.partial.__call__


def before_groups_end(callback: Callable[[], None]) -> None:
    """Has destroy_process_group() call back first. It shuts down all that has a name, from the last to the first."""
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


def remove_fsdp(model: torch.nn.Module) -> None:
    """Undoes fully_shard(), and leaves the parameters as they were before it. Collective."""
    from torch.distributed.fsdp import FSDPModule

    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.unshard()
            module.__class__ = type(module).__bases__[1]
    for attributes in map(vars, model.modules()):
        for key, table in list(attributes.items()):
            if key.startswith(("__composable", "_is_fsdp_", "_fsdp_use_")):
                del attributes[key]
            for number, hook in list(table.items()) if key.endswith("_hooks") and isinstance(table, dict) else ():
                if getattr(hook, "__module__", "").startswith("torch.distributed.fsdp"):
                    del table[number]


def start_fake_group(world: int) -> None:
    from torch.distributed.tensor.debug import _clear_sharding_prop_cache
    from torch.testing._internal.distributed.fake_pg import FakeStore

    _clear_sharding_prop_cache()  # or results would carry an earlier group's equal mesh, which torch can't trace
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=world)


def backward_will_run(node: Any) -> bool:
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:  # torch's answer for a leaf whose gradient autograd.grad returns
        return False
