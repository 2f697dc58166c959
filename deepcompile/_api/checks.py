"""What prepare() refuses, before it changes anything."""

import itertools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from .._base.checksum import checksum
from .._base.config import Config
from .._base.modules import bucketed_parameters, is_quantized
from .._base.overlap import check_no_overlap
from .._comm.ranks import Ranks
from .._layout.buckets import Spec
from .._model.registry import states_of
from .._model.state import ModelState
from .wrappers import refuse_wrapper_inside


def earlier_state(named: dict[str, nn.Parameter], optimizers: list[Optimizer], config: Config) -> ModelState | None:
    """That of an earlier prepare(), to which this call may only add optimizers."""
    if not (states := [state for state in states_of(named.values()) if state.prepared]):
        return None
    state, problem = states[0], "prepare() was already called on this model, or on one that shares parameters with it."
    are_new = optimizers and not any(hasattr(each, "_deepcompile") for each in optimizers)
    if not are_new or state.slot_of.keys() != set(map(id, named.values())):
        raise RuntimeError(
            f"{problem} A second call can only add new optimizers. To add adapters or resize parameters later, load "
            "deepcompile.full_state_dict(model) into a new model, change that, and prepare it with a new optimizer."
        )
    earlier = vars(state.config) | {"elementwise": config.elementwise}  # that one describes each call's optimizers
    if changed := [f"{key}={value!r}" for key, value in earlier.items() if value != vars(config)[key]]:
        raise RuntimeError(f"{problem} To add an optimizer, pass the same options again: {', '.join(changed)}.")
    return state


def check_model(module: nn.Module, named: dict[str, nn.Parameter]) -> None:
    if not named:
        raise ValueError("the model has no parameters, so there is nothing to prepare.")
    refuse_wrapper_inside(module)
    for name, each in module.named_modules():
        if isinstance(each, nn.Embedding | nn.EmbeddingBag) and each.max_norm is not None:
            raise ValueError(
                f"{name or 'the model'} has max_norm, which edits the rows that each rank happens to read, so the "
                "ranks would part. Drop it, and renormalise the weight after step(), inside gathered()."
            )
    for name, param in named.items():
        if isinstance(param, nn.UninitializedParameter):
            raise ValueError(f"{name} belongs to a lazy module and has no shape yet. Run one forward before prepare().")
        if type(param).__torch_dispatch__ is not Tensor.__torch_dispatch__ or param.layout != torch.strided:
            raise ValueError(
                f"{name} is a {type(param).__name__} of layout {param.layout}. prepare() takes plain dense parameters."
            )
    check_no_overlap(module)


def check_optimizers(optimizers: list[Optimizer], named: dict[str, nn.Parameter]) -> None:
    names, seen = {id(param): name for name, param in named.items()}, set()
    for optimizer in optimizers:
        kind = type(optimizer).__name__
        if "step" in vars(optimizer) and not hasattr(optimizer.step, "_wrapped_by_lr_sched"):
            raise ValueError(f"this {kind}'s step() has been replaced. Call prepare() first, and wrap it afterwards.")
        for number, group in enumerate(optimizer.param_groups):
            for param in group["params"]:
                if is_quantized(param):
                    continue
                if id(param) not in names:
                    raise ValueError(
                        f"group {number} of the optimizer ({kind}) holds a parameter of shape {tuple(param.shape)} "
                        "that is not the model's. Register it in the model, or take it out of the optimizer."
                    )
                if id(param) in seen:
                    raise ValueError(f"{names[id(param)]} is in the optimizers twice. Give it to one group only.")
                seen.add(id(param))


def choose_device(named: dict[str, nn.Parameter], device: Any, init_fn: Any) -> torch.device:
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


def agree_on_shards(ranks: Ranks, config: Config) -> int:
    """How many neighbouring ranks share one copy of the state. Collective."""
    if config.shard_size != "node":
        return config.shards(ranks.size)
    first, *_ = nodes = ranks.by_node()
    for node in nodes:
        if len(node) != len(first):
            raise ValueError(
                f"shard_size=\"node\" needs nodes of one size: rank 0's has {len(first)} ranks, but rank {node[0]}'s "
                f"has {len(node)}. Pass a number of ranks instead."
            )
        for rank, following in itertools.pairwise(node):
            if following != rank + 1:
                raise ValueError(
                    f'shard_size="node" needs consecutive ranks on each node: ranks {rank} and {following} share a '
                    f"node, but rank {rank + 1} is on another. Have the launcher fill one node after another, as "
                    "torchrun, srun --distribution=block and mpirun --map-by slot do."
                )
    return len(first) if config.shards_state else 1


def check_ranks_agree(ranks: Ranks, module: nn.Module, specs: list[Spec], config: Config) -> None:
    ranks.meet("prepare()")
    options = [
        f"{key}={value}" for key, value in vars(config).items() if key not in ("grad_transform", "memory_budget")
    ]
    options += [
        f"{key} {'unset' if getattr(config, key) is None else 'set'}" for key in ("grad_transform", "memory_budget")
    ]
    params = [
        f"{spec.name} of shape {spec.size} and strides {spec.stride}, {param.dtype}, "
        f"requires_grad={spec.trainable}, in optimizer {spec.optimizer}, group {spec.param_group}"
        for spec, param in zip(specs, bucketed_parameters(module).values(), strict=True)
    ]
    params += [  # these can't be sent from rank 0
        f"the quantized {name} with checksum {'none, on meta' if param.is_meta else checksum(param.data)}"
        for name, param in module.named_parameters()
        if is_quantized(param)
    ]
    buffers = [
        f"the buffer {name} of shape {tuple(buffer.shape)}, {buffer.dtype}" for name, buffer in module.named_buffers()
    ]
    if difference := ranks.first_difference([*options, *params, *buffers]):
        raise RuntimeError(
            f"the models differ between ranks: {difference}. Build and prepare the same model on every rank."
        )
