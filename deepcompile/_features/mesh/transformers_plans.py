"""Takes over a model that transformers has loaded with a DistributedConfig: keeps its plans, and replaces its FSDP."""

import functools
import gc
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Replicate
from torch.torch_version import TorchVersion

from ..._torch import compat, extras
from ..._torch.modules import wrapper_of
from ..._zero.loop import Override
from ..._zero.state_dict import full_state_dict
from . import local
from .split import Split


def take_over(root: nn.Module) -> Any:
    """Gives such a model plain parameters, and returns its data-parallel mesh. Collective, and safe to repeat."""
    model: Any = next((each for each in root.modules() if {"_device_mesh", "_tp_plan"} <= vars(each).keys()), None)
    if model is None:
        return None
    if (version := TorchVersion(sys.modules["transformers"].__version__)) < "5.27":  # its hooks sum param.grad
        raise ValueError(
            f'the plans of transformers {version} are not supported. Run pip install "transformers>=5.27".'
        )
    config = model.config.distributed_config
    if config.pp_size > 1:
        raise ValueError("pipeline parallelism is not supported. Leave pp_size out of the DistributedConfig.")
    if config.fsdp_mixed_precision or config.fsdp_cpu_offload:
        raise ValueError(
            "ZeRO takes FSDP's place, so leave fsdp_mixed_precision and fsdp_cpu_offload out of the DistributedConfig. "
            "Use the options param_dtype and offload_optimizer."
        )
    if "save_pretrained" not in vars(model):
        _refuse_misloaded(model, has_fsdp := wrapper_of(model) == "FSDP")
        if has_fsdp:
            _remove_fsdp(model)
        if config.ep_size > config.tp_size and hasattr(model, "generate"):  # ranks serve each other's tokens
            vars(model)["generate"] = functools.partial(model.generate, synced_gpus=True)
        for module in model.modules():
            _sum_in_backward(module)
        vars(model)["save_pretrained"] = Override(model.save_pretrained, functools.partial(_save_on_rank_0, model))
    return model._mesh_manager.get_mesh(("dp_replicate", "fsdp") if config.dp_replicate_size > 1 else "fsdp")


def _refuse_misloaded(model: nn.Module, has_fsdp: bool) -> None:
    """Refuses a packed linear layer whose rows transformers has dealt out otherwise than its forward reads them."""
    for path, module in model.named_modules():
        last: Any = getattr(vars(module)["_parameters"].get("weight"), "placements", [None])[-1]
        if hasattr(last, "split_factor") and last.dim == 0 and (has_fsdp or getattr(module, "bias", None) is not None):
            raise ValueError(
                f'{path} is "packed_colwise". If such a layer has a bias, or data-parallel ranks, transformers loads '
                'the wrong rows of it. In the tp_plan, make it "colwise_gather_output", and the layer after it '
                '"rowwise_split_input".'
            )


def _remove_fsdp(model: nn.Module) -> None:
    """Gathers the parameters for good. Those that were tied after FSDP had taken them stay tied."""
    sharded = [(module, *each) for module in model.modules() for each in local.own_dtensors(module)]
    extras.remove_fsdp(model)
    for module, name, old in sharded:
        if (new := getattr(module, name)) is not old:
            local.successors.setdefault(old, new)
    for module, name, old in sharded:
        setattr(module, name, local.successors.get(old, old))
    gc.collect()  # FSDP's state refers to itself, and to its weights


def _enclosed(function: Any) -> dict[str, Any]:
    """The variables that a plan's closure holds. Its styles leave no other trace on a module."""
    return dict(inspect.getclosurevars(function).nonlocals) if inspect.isfunction(function) else {}


def runs_locally(module: nn.Module) -> Callable[[nn.Module], bool] | None:
    """The style's test for whether it swaps the module's DTensors for local tensors, as it does for experts."""
    return getattr(_enclosed(inspect.unwrap(module.forward)).get("self"), "should_use_local_tensors", None)


def _sum_in_backward(module: nn.Module) -> None:
    """Replaces the hook that would all-reduce param.grad, as for a norm of each rank's own heads."""
    hooks = compat.hook_tables(module)[0]
    for number, hook in list(hooks.items()):
        if mesh := _enclosed(_enclosed(hook).get("_all_reduce_grad")).get("mesh"):
            del hooks[number]
            for name, param in module.named_parameters(recurse=False):
                local.read_as(module, name, Split(param.shape, param.stride(), mesh, (Replicate(),), is_summed=True))


def _save_on_rank_0(model: Any, save_pretrained: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    """Saves as a plain model does. Without a state_dict, every rank must call it."""
    if kwargs.get("state_dict") is None:
        kwargs["state_dict"] = full_state_dict(model, rank0_only=True)
    config, model.config.distributed_config = model.config.distributed_config, None
    try:
        if dist.get_rank() == 0:
            save_pretrained(*args, **kwargs)
    finally:
        model.config.distributed_config = config
