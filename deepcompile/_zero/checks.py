"""What prepare() refuses, before it changes anything."""

import weakref
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from .._torch.modules import bucketed_parameters, is_quantized, wrapper_of
from .config import Config
from .homes import check_no_overlap
from .kernels import checksum
from .ranks.ranks import Ranks
from .registry import states_of
from .specs import specs_of
from .state import ModelState

_AGAIN = "prepare() was already called on this model, or on one that shares parameters with it."


def earlier_state(module: nn.Module, optimizers: list[Optimizer]) -> ModelState | None:
    """The state from an earlier prepare() of this model, to which this call may only add optimizers."""
    params = bucketed_parameters(module).values()
    if not (states := [state for state in states_of(params) if state.prepared]):
        return None
    are_new = optimizers and not any(hasattr(each, "_deepcompile") for each in optimizers)
    if not are_new or states[0].slot_of.keys() != set(map(id, params)):
        raise RuntimeError(
            f"{_AGAIN} A second call can only add new optimizers. To add adapters or resize parameters later, load "
            "deepcompile.full_state_dict(model) into a new model, change that, and prepare it with a new optimizer."
        )
    return states[0]


def check_same_keywords(earlier: Mapping[str, Any], keywords: Mapping[str, Any]) -> None:
    if changed := [f"{key}={value!r}" for key, value in earlier.items() if value != keywords[key]]:
        raise RuntimeError(f"{_AGAIN} To add an optimizer, pass the same options again: {', '.join(changed)}.")


def check_job(module: nn.Module, optimizers: list[Optimizer]) -> None:
    if not (named := bucketed_parameters(module)):
        raise ValueError("the model has no parameters, so there is nothing to prepare.")
    _refuse_wrapper_inside(module)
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
            raise ValueError(f"{name} is a {type(param).__name__} of layout {param.layout}, not a plain dense tensor.")
    check_no_overlap(module)
    check_optimizers(module, optimizers)


def _refuse_wrapper_inside(module: nn.Module) -> None:
    if wrapper := wrapper_of(module):
        raise RuntimeError(f"this model is distributed by {wrapper} too. Remove {wrapper}: prepare() replaces it.")


def refuse_later_fsdp(module: nn.Module, optimizer: Optimizer, state: ModelState) -> None:
    """Looks again at the first step. FSDP replaces the parameters, so the optimizer would silently train nothing."""
    reference = weakref.ref(module)

    def before_step(*_: Any) -> None:
        if state.steps == 0 and (alive := reference()) is not None:
            _refuse_wrapper_inside(alive)

    optimizer.register_step_pre_hook(before_step)


def check_optimizers(module: nn.Module, optimizers: list[Optimizer]) -> None:
    names, seen = {id(param): name for name, param in module.named_parameters()}, set()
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


def choose_device(module: nn.Module, device: Any, init_fn: Any) -> torch.device:
    """The device to train on: the one given, or else that of the parameters."""
    devices = {param.device for param in bucketed_parameters(module).values()}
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


def check_ranks_agree(
    ranks: Ranks, module: nn.Module, optimizers: list[Optimizer], config: Config, keywords: Mapping[str, Any]
) -> None:
    """Raises on all ranks unless they have the same model, optimizers and keywords. Collective."""
    specs = specs_of(module, optimizers, config)
    ranks.meet("prepare()")
    options = [f"{key} set" if callable(value) else f"{key}={value}" for key, value in keywords.items()]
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
        raise RuntimeError(f"the models differ between ranks: {difference}. Prepare the same model on every rank.")
