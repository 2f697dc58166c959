"""prepare(): checks everything first, then moves the weights into buckets."""

import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Any, Literal, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from .. import _module_hooks
from .._base import ops
from .._base.config import Config, debug_from_environment
from .._base.modules import bucketed_parameters, is_quantized, unwrap
from .._budget.optimizers import with_optimizers
from .._budget.planner import Planner, planners
from .._comm.ranks import ranks_of
from .._graph.passes.reduced_graph import ReducedGraph
from .._layout.buckets import make_layout
from .._layout.memory import MemoryModel
from .._layout.owners import Owners
from .._layout.rounding import warn_of_rounded_teachers
from .._layout.specs import specs_of
from .._model import settle
from .._model.registry import forget, states_of
from .._model.runtime import attach, start_runtime
from .._model.sharded.param import ShardedParam
from .._model.state import ModelState
from .._optim.fused_adam import has_kernel
from .._optim.methods import take_over
from .._optim.probe import Needs, probe
from .._optim.step import ShardOptimizer
from .._optim.whole import OwnerOptimizer
from . import checks, methods, wrappers
from .alone import adopt
from .blocks import callable_parts
from .initializers import check_initializers
from .materialize import Materializer
from .receive import rank_0_has_values, receive_attributes, receive_settings
from .swap import Swapper

Model = TypeVar("Model", bound=nn.Module)
Optimizers = TypeVar("Optimizers", bound=Optimizer | Sequence[Optimizer] | None)


def prepare(
    model: Model,
    optimizer: Optimizers,
    *,
    zero_stage: int = 2,
    param_dtype: torch.dtype | None = None,
    cast_inputs: bool = True,
    keep_fp32: Collection[str] = (),
    reduce_dtype: torch.dtype | None = None,
    bucket_mb: float | None = None,
    process_group: dist.ProcessGroup | None = None,
    shard_size: int | Literal["node"] | None = None,
    grad_transform: Callable[[Tensor], Tensor] | None = None,
    elementwise: bool = False,
    memory_budget: int | str | None = None,
    offload_optimizer: bool | Literal["auto"] = False,
    recompute: Literal[False, "auto"] = False,
    device: torch.device | str | None = None,
    init_fn: Callable[[nn.Module], None] | None = None,
    debug: bool = False,
) -> tuple[Model, Optimizers]:
    """Sets up ZeRO for a model and its optimizers, and returns the same objects. Collective.

    Every rank gets rank 0's weights and buffers. A second call with the same keywords adds optimizers.
    See docs/api.md for the keywords.
    """
    config = Config(
        zero_stage, param_dtype, reduce_dtype, bucket_mb, grad_transform, memory_budget, offload_optimizer,
        debug or debug_from_environment(), cast_inputs, keep_fp32, shard_size, recompute, elementwise,
    )  # fmt: skip
    module, optimizers = unwrap(model), optimizer_list(optimizer)
    named = bucketed_parameters(module)
    if state := checks.earlier_state(named, optimizers, config):
        checks.check_optimizers(optimizers, named)
        state.ranks.meet("prepare()")
        needs = {each: probe(each, config, state.device) for each in optimizers}
        memory, owners = with_optimizers(planners[state].model, state.params, needs, later=True)
        planners[state].add_optimizers(memory)
        _take_optimizers(optimizer, state, needs, owners)
        return model, optimizer
    checks.check_model(module, named)
    checks.check_optimizers(optimizers, named)
    target = checks.choose_device(named, device, init_fn)
    may_be_inside_ddp = wrappers.may_be_inside_ddp(named.values())
    ops.load()
    needs = {each: probe(each, config, target) for each in optimizers}
    specs = specs_of(module, optimizers, config)
    ranks = ranks_of(process_group, target)
    checks.check_ranks_agree(ranks, module, specs, config)
    has_values = rank_0_has_values(ranks, module)
    if has_values:
        receive_settings(ranks, module)
    elif init_fn is None:
        check_initializers(module)
    shards = checks.agree_on_shards(ranks, config)
    warn_of_rounded_teachers(module, specs)
    rounds = any(spec.dtype.itemsize == 2 < p.itemsize for spec, p in zip(specs, named.values(), strict=True))
    layout = make_layout(specs, config, target.type, shards, ranks.size // shards)
    state = ModelState(list(named.values()), layout, ranks, config, target)
    has_kernels = all(has_kernel(bucket, target) for bucket in layout.buckets if bucket.trainable)
    memory = MemoryModel(layout, config, (), has_kernels, pools_buckets=target.type == "cpu")
    memory, owners = with_optimizers(memory, state.params, needs)
    planner = Planner(state, memory)

    grads = [param.grad for param in state.params]
    for earlier in states_of(state.params):
        forget(earlier)
    state.weights.place_master = planner.offload.place
    with torch.no_grad():
        _install(state, module, init_fn, has_values)
        state.weights.note_base()
    state.prepared, planners[state] = True, planner
    attach(state, module.modules())
    for param, grad in zip(state.params, grads, strict=True):
        if param.is_floating_point() and param.itemsize == 2:
            param.grad_dtype = None  # it accumulates in fp32
        if type(grad) is Tensor:
            param.grad = grad.to(param.device, param.dtype)
    if grad_transform:
        state.reduced_graph = ReducedGraph(layout, grad_transform, ())
    _take_optimizers(optimizer, state, needs, owners)
    methods.install(module, state.params[0])
    _module_hooks.install(module, state, rounds)
    for part in callable_parts(module) if config.shards_weights and shards > 1 else ():
        part.register_forward_hook(settle.after_forward, prepend=True)
    wrappers.install(module, optimizers, state, may_be_inside_ddp)
    planner.start()
    adopt.install()
    return model, optimizer


def _listed(optimizer: Any) -> list[Any]:
    return [] if optimizer is None else list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]


def _without_wrapper(optimizer: Any) -> Any:
    """Those of Accelerate and Lightning only decide when the optimizer inside them steps."""
    wraps = {"AcceleratedOptimizer", "LightningOptimizer"} & {cls.__name__ for cls in type(optimizer).__mro__}
    return _without_wrapper(optimizer.optimizer) if wraps else optimizer


def optimizer_list(optimizer: Any) -> list[Optimizer]:
    optimizers = [_without_wrapper(each) for each in _listed(optimizer)]
    for each in optimizers:
        if not isinstance(each, Optimizer):
            raise TypeError(
                f"optimizer must be a torch.optim.Optimizer, a list of them or None, not a {type(each).__name__}."
            )
    return optimizers


def _take_optimizers(
    given: Any, state: ModelState, needs: dict[Optimizer, Needs], owners: dict[Optimizer, Owners]
) -> None:
    for outer, optimizer in zip(_listed(given), optimizer_list(given), strict=True):
        for group in optimizer.param_groups:
            kept = [not is_quantized(param) for param in group["params"]]
            for key in group.keys() & {"params", "param_names"}:
                group[key][:] = itertools.compress(group[key], kept)
        if optimizer in owners:
            keeps_places = needs[optimizer].keeps_places
            held: ShardOptimizer = OwnerOptimizer(optimizer, state, planners[state], owners[optimizer], keeps_places)
        else:
            held = ShardOptimizer(optimizer, state, planners[state])
        planners[state].optimizers.add(held)
        take_over(optimizer, held)
        if outer is not optimizer and getattr(outer, "scaler", None):
            outer.__setstate__({})  # Accelerate's wrapper then looks up step() again


def _install(
    state: ModelState, module: nn.Module, init_fn: Callable[[nn.Module], None] | None, has_values: bool
) -> None:
    """`has_values` tells whether rank 0 has them. If not, the model is initialised here."""
    sharded, swapper = state.config.shards_weights, Swapper(module)
    materializer = None if has_values else Materializer(swapper, init_fn, state.ranks, state.device)
    with swapper.replacing():
        if sharded:
            swapper.make_replaceable()
        elif materializer:
            materializer.allocate_params()
            materializer.initialize()
        for index in range(len(state.layout.buckets)):
            _fill_bucket(state, index, swapper, has_values)
        start_runtime(state)
        if sharded:
            for slot, param in enumerate(state.params):
                swapper.replace(param, ShardedParam.for_slot(state, slot))
            if materializer:
                materializer.initialize(state)
        for buffer in module.buffers():
            if buffer.is_meta:
                swapper.replace(buffer, torch.empty_like(buffer, device=state.device))
    for param in filter(is_quantized, module.parameters()):
        param.data = param.to(state.device).data  # its to() moves its other parts in place
    for buffer in module.buffers():
        buffer.data = buffer.to(state.device)
        state.ranks.broadcast(buffer)
    if has_values:
        receive_attributes(state.ranks, module)


def _fill_bucket(state: ModelState, index: int, swapper: Swapper, has_values: bool) -> None:
    bucket, weights, sharded = state.layout.buckets[index], state.weights, state.config.shards_weights
    params = {slot: state.params[slot] for slot in bucket.slots}
    is_narrowed = any(param.itemsize > bucket.dtype.itemsize for param in params.values())
    precise_dtype = bucket.master_dtype if bucket.trainable or is_narrowed else bucket.dtype
    whole = torch.zeros(bucket.numel, dtype=precise_dtype, device=state.device)
    for slot, param in params.items():
        place = state.layout.slots[slot].view(whole)
        Materializer.poison(place) if param.is_meta else place.copy_(param)
    if has_values or not all(param.is_meta for param in params.values()):
        state.ranks.broadcast(whole)
    shard = state.shard.of_bucket(whole)
    if precise_dtype != bucket.stored_dtype and bucket.trainable:
        weights.masters[index] = weights.place_master(shard, index)
    elif precise_dtype != bucket.stored_dtype:
        weights.frozen_masters[index] = shard.to("cpu", copy=True)
    weights.flats.append(shard.to(bucket.stored_dtype, copy=True) if sharded else whole.to(bucket.dtype))
    if not sharded:
        for param in params.values():
            if param.is_meta:
                swapper.replace(param, whole.new_empty(0))
            param.grad = None
        weights.homes.move_in(params)
