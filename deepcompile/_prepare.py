"""prepare(): checks everything first, then moves the weights into buckets."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from . import _adopt, _ops
from ._config import Config, debug_from_environment
from ._distributed import Ranks, ranks_of
from ._fused_adam import suits_kernel
from ._layout import Spec, make_layout
from ._materialize import Materializer
from ._optimizer import ShardOptimizer
from ._passes.reduced_graph import ReducedGraph
from ._planner import Planner
from ._probe import probe
from ._sharded_param import ShardedParam
from ._state import ModelState, forget, owner_of, spec_of, states_of, unwrap

Model = TypeVar("Model", bound=nn.Module)
Optimizers = TypeVar("Optimizers", bound=Optimizer | Sequence[Optimizer] | None)


def prepare(
    model: Model,
    optimizer: Optimizers,
    *,
    zero_stage: int = 2,
    param_dtype: torch.dtype | None = None,
    reduce_dtype: torch.dtype | None = None,
    bucket_mb: float | None = None,
    process_group: dist.ProcessGroup | None = None,
    grad_transform: Callable[[Tensor], Tensor] | None = None,
    memory_budget: int | str | None = None,
    offload_optimizer: bool | Literal["auto"] = False,
    device: torch.device | str | None = None,
    init_fn: Callable[[nn.Module], None] | None = None,
    debug: bool = False,
) -> tuple[Model, Optimizers]:
    """Sets up ZeRO for a model and its optimizers, and returns the same objects. Collective.

    Every rank gets rank 0's weights and buffers. See docs/api.md for the keywords.
    """
    config = Config(
        zero_stage, param_dtype, reduce_dtype, bucket_mb, grad_transform, memory_budget, offload_optimizer,
        debug or debug_from_environment(),
    )  # fmt: skip
    module, optimizers = unwrap(model), optimizer_list(optimizer)
    named = dict(module.named_parameters())
    _check_model(module, named)
    _check_optimizers(optimizers, named)
    target = _choose_device(named, device, init_fn)
    _ops.load()
    state_sizes = [probe(each, config, target) for each in optimizers]
    specs = specs_of(module, optimizers, config)
    ranks = ranks_of(process_group, target)
    _check_ranks_agree(ranks, module, specs, config)
    layout = make_layout(specs, config, target.type, ranks.size)
    state = ModelState(list(named.values()), layout, ranks, config, target)
    planner = Planner(state, state_sizes, all(map(suits_kernel, optimizers)))

    grads = [param.grad for param in state.params]
    for earlier in states_of(state.params):
        forget(earlier)
    with torch.no_grad():
        _install(state, planner, module, Materializer(module, init_fn, ranks, target))
    state.planner = planner
    state.attach(module.modules())
    for param, grad in zip(state.params, grads, strict=True):
        if param.is_floating_point() and param.itemsize == 2:
            param.grad_dtype = None  # it accumulates in fp32
        if type(grad) is Tensor:
            param.grad = grad.to(param.device, param.dtype)
    state.scales_loss = any(param.dtype == torch.float16 for param in state.params)
    if grad_transform:
        state.reduced_graph = ReducedGraph(layout, grad_transform, ())
    for each in optimizers:
        ShardOptimizer(each, state)
    if param_dtype:
        module.register_forward_pre_hook(functools.partial(_cast_inputs, param_dtype), with_kwargs=True)
    for submodule in module.modules() if state.masters and zero_stage < 3 else ():
        submodule.register_load_state_dict_pre_hook(_load_masters)
    planner.start()
    _adopt.install()
    return model, optimizer


def optimizer_list(optimizer: Any) -> list[Optimizer]:
    optimizers = (
        [] if optimizer is None else list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]
    )
    for each in optimizers:
        if not isinstance(each, Optimizer):
            raise TypeError(
                f"optimizer must be a torch.optim.Optimizer, a list of them or None, not a {type(each).__name__}."
            )
    return optimizers


def specs_of(module: nn.Module, optimizers: Sequence[Optimizer], config: Config) -> list[Spec]:
    places = {
        id(param): {"optimizer": number, "param_group": index}
        for number, optimizer in enumerate(optimizers)
        for index, group in enumerate(optimizer.param_groups)
        for param in group["params"]
    }
    # At stage 3 a bucket stays within one repeated block, so that live memory doesn't depend on depth.
    containers = [
        name for name, each in module.named_modules() if isinstance(each, nn.ModuleList | nn.Sequential)
    ]
    prefixes = [f"{name}." if name else "" for name in containers] if config.zero_stage == 3 else []
    # Batch norm's kernels want its parameters in the dtype of its statistics, which as buffers stay as they are.
    norms = [each for each in module.modules() if getattr(each, "running_mean", None) is not None]
    uncast = {id(param) for norm in norms for param in norm.parameters(recurse=False)}
    specs, block = [], ""
    for name, param in module.named_parameters():
        if (prefix := next((prefix for prefix in prefixes if name.startswith(prefix)), None)) is not None:
            block = prefix + name[len(prefix) :].split(".")[0]
        elif block and not block.startswith("after "):
            block = f"after {block}"
        dtype = None if id(param) in uncast else config.param_dtype
        specs.append(spec_of(name, param, dtype, block=block, **places.get(id(param), {})))
    return specs


def _check_model(module: nn.Module, named: dict[str, nn.Parameter]) -> None:
    if not named:
        raise ValueError("the model has no parameters, so there is nothing to prepare.")
    if any(state.prepared for state in states_of(named.values())):
        raise RuntimeError(
            "prepare() was already called on this model, or on one that shares parameters with it. Call it once."
        )
    wrappers = [module, *(_adopt.roots_holding(list(named.values())) if dist.is_initialized() else [])]
    if wrapper := next(filter(None, map(_adopt.wrapper_of, wrappers)), None):
        raise RuntimeError(
            f"this model is already distributed by {wrapper}. Remove that: prepare() replaces DDP and FSDP."
        )
    for name, each in module.named_modules():
        if isinstance(each, nn.Embedding | nn.EmbeddingBag) and each.max_norm is not None:
            raise ValueError(
                f"{name or 'the model'} has max_norm, which edits the rows that each rank happens to read, so the "
                "ranks would part. Drop it, and renormalise the weight after step(), inside gathered()."
            )
    addresses: dict[int, str] = {}
    for name, param in named.items():
        if isinstance(param, nn.UninitializedParameter):
            raise ValueError(
                f"{name} belongs to a lazy module and has no shape yet. Run one forward before prepare()."
            )
        if type(param).__torch_dispatch__ is not Tensor.__torch_dispatch__ or param.layout != torch.strided:
            raise ValueError(
                f"{name} is a {type(param).__name__} with layout {param.layout}. prepare() takes plain dense parameters."
            )
        if (
            param.data_ptr()
            and param.numel()
            and (other := addresses.setdefault(param.data_ptr(), name)) != name
        ):
            raise ValueError(
                f"{name} and {other} are two parameters on the same memory. Tie them by assigning the parameter itself."
            )


def _check_optimizers(optimizers: list[Optimizer], named: dict[str, nn.Parameter]) -> None:
    names, seen = {id(param): name for name, param in named.items()}, set()
    for optimizer in optimizers:
        kind = type(optimizer).__name__
        if "step" in vars(optimizer) and not hasattr(optimizer.step, "_wrapped_by_lr_sched"):
            raise ValueError(
                f"this {kind}'s step() has been replaced. Call prepare() first, and wrap it afterwards."
            )
        for number, group in enumerate(optimizer.param_groups):
            for param in group["params"]:
                if id(param) not in names:
                    raise ValueError(
                        f"group {number} of the optimizer ({kind}) holds a parameter of shape {tuple(param.shape)} "
                        "that is not the model's. Register it in the model, or build the optimizer from model.parameters()."
                    )
                if id(param) in seen:
                    raise ValueError(
                        f"{names[id(param)]} is in the optimizers twice. Give it to one group only."
                    )
                seen.add(id(param))


def _choose_device(named: dict[str, nn.Parameter], device: Any, init_fn: Any) -> torch.device:
    devices = {param.device for param in named.values()}
    if init_fn is not None and not (callable(init_fn) and torch.device("meta") in devices):
        raise ValueError('init_fn must be a function, for a model built under torch.device("meta").')
    if device is None and len(real := devices - {torch.device("meta")}) == 1:
        return real.pop()
    if device is None and init_fn is not None and len(devices) == 1:
        device = "cuda" if dist.is_initialized() and "nccl" in dist.get_backend() else "cpu"
    if device is None or torch.device(device).type == "meta":
        raise ValueError(
            f"the parameters are on {' and '.join(sorted(map(str, devices)))}. Pass the device to train on as device=."
        )
    return torch.empty(0, device=device).device  # with its index


def _check_ranks_agree(ranks: Ranks, module: nn.Module, specs: list[Spec], config: Config) -> None:
    ranks.meet("prepare()")
    options = [
        f"{key}={value}"
        for key, value in vars(config).items()
        if key not in ("grad_transform", "memory_budget")
    ]
    options += [
        f"{key} {'unset' if getattr(config, key) is None else 'set'}"
        for key in ("grad_transform", "memory_budget")
    ]
    params = [
        f"{spec.name} of shape {spec.size} and strides {spec.stride}, {param.dtype}, "
        f"requires_grad={spec.trainable}, in optimizer {spec.optimizer}, group {spec.param_group}"
        for spec, param in zip(specs, module.parameters(), strict=True)
    ]
    buffers = [
        f"the buffer {name} of shape {tuple(buffer.shape)}, {buffer.dtype}"
        for name, buffer in module.named_buffers()
    ]
    if difference := ranks.first_difference([*options, *params, *buffers], "prepare()"):
        raise RuntimeError(
            f"the models differ between ranks: {difference}. Build and prepare the same model on every rank."
        )


def _install(state: ModelState, planner: Planner, module: nn.Module, materializer: Materializer) -> None:
    sharded = state.config.zero_stage == 3
    with materializer.undo_on_error():
        if sharded:
            materializer.check_replaceable()
        else:
            materializer.allocate_params()
            materializer.initialize()
        sources = [param.detach() for param in state.params]
        for index in range(len(state.layout.buckets)):
            _fill_bucket(state, planner, index, sources)
        state.start_runtime()
        if sharded:
            for slot, param in enumerate(state.params):
                materializer.replace(param, ShardedParam.new(state, slot))
            materializer.initialize(state)
    for buffer in module.buffers():
        buffer.data = buffer.to(state.device)
        state.ranks.broadcast(buffer)


def _fill_bucket(state: ModelState, planner: Planner, index: int, sources: list[Any]) -> None:
    bucket, sharded = state.layout.buckets[index], state.config.zero_stage == 3
    precise_dtype = bucket.master_dtype if bucket.trainable else bucket.dtype
    whole = torch.zeros(bucket.numel, dtype=precise_dtype, device=state.device)
    for slot in bucket.slots:
        if not sources[slot].is_meta:
            state.layout.slots[slot].view(whole).copy_(sources[slot])
        else:
            Materializer.poison(state.layout.slots[slot].view(whole))
    if not all(sources[slot].is_meta for slot in bucket.slots):
        state.ranks.broadcast(whole)
    shard = whole.view(state.layout.shards, -1)[state.shard]
    if precise_dtype != bucket.dtype:
        state.masters[index] = planner.offload.place(shard, index)
    state.weights.append(shard.to(bucket.dtype, copy=True) if sharded else whole.to(bucket.dtype))
    for slot in bucket.slots:
        sources[slot] = None
        if not sharded:
            state.params[slot].grad = None
            state.params[slot].data = state.layout.slots[slot].view(state.weights[index])


def _cast_inputs(dtype: torch.dtype, module: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
    return _cast(args, dtype), _cast(kwargs, dtype)


def _cast(value: Any, dtype: torch.dtype) -> Any:
    """Containers with nothing to cast stay the same objects, since forward may change them."""
    if isinstance(value, Tensor):
        return value.to(dtype) if value.is_floating_point() and value.dtype != dtype else value
    if type(value) not in (dict, list, tuple) and not hasattr(value, "_fields"):
        return value
    items = list(value.values() if isinstance(value, dict) else value)
    cast = [_cast(item, dtype) for item in items]
    if all(new is old for new, old in zip(cast, items, strict=True)):
        return value
    if isinstance(value, dict):
        return dict(zip(value, cast, strict=True))
    return type(value)(*cast) if hasattr(value, "_fields") else type(value)(cast)


def _load_masters(module: nn.Module, loaded: dict[str, Any], prefix: str, *_: Any) -> None:
    """load_state_dict() rounds into the 16-bit weights; the masters get every bit."""
    for name, param in module.named_parameters(recurse=False):
        value = loaded.get(prefix + name)
        if (state := owner_of(param)) and isinstance(value, Tensor) and value.shape == param.shape:
            slot = state.slot_of[id(param)]
            state.write_master(slot, state.own_part(slot, value.detach()))
