"""What other libraries do to a module: torch.compile, DDP and FSDP wrap it, and some quantize it."""

import sys

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from . import compat


def plain_name(name: str) -> str:
    return name.replace("_orig_mod.", "")


def unwrap(model: nn.Module) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected the model, a torch.nn.Module, not a {type(model).__name__}.")
    while isinstance(model, compat.OptimizedModule):
        model = model.get_submodule("_orig_mod")
    return model


def is_quantized(param: Tensor) -> bool:
    """Whether it is a frozen parameter that moves itself, and so has parts that a bucket would lose."""
    return not param.requires_grad and type(param).to is not Tensor.to


def bucketed_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """The parameters that prepare() takes. Quantized ones stay whole on every rank."""
    return {name: param for name, param in model.named_parameters() if not is_quantized(param)}


def is_split(model: nn.Module) -> bool:
    """Whether it has DTensor parameters, has had them, or was loaded by transformers onto a mesh."""
    is_marked = any(
        vars(each).get("_deepcompile_splits") or vars(each).get("_mesh_manager") for each in model.modules()
    )
    return is_marked or wrapper_of(model) == "DTensor"


def wrapper_of(model: nn.Module) -> str | None:
    """The name of whatever already distributes the model."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    for module in model.modules():
        if isinstance(module, DistributedDataParallel):
            return "DDP"
        if fsdp and isinstance(module, fsdp.FSDPModule | fsdp.FullyShardedDataParallel):
            return "FSDP"
    tensor = sys.modules.get("torch.distributed.tensor")
    return "DTensor" if tensor and any(isinstance(param, tensor.DTensor) for param in model.parameters()) else None
