"""Describes a model's parameters to the layout."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .._torch import compat
from .._torch.modules import bucketed_parameters, plain_name
from .config import Config
from .layout import Spec
from .precision import kept_params


def spec_of(name: str, param: Tensor, dtype: torch.dtype | None = None, **placement: Any) -> Spec:
    dense = compat.is_non_overlapping_and_dense_or_false(param)
    stride = param.stride() if dense else torch.empty(param.shape, device="meta").stride()
    compute_dtype = dtype if dtype and param.is_floating_point() else param.dtype
    return Spec(plain_name(name), tuple(param.shape), stride, compute_dtype, param.requires_grad, **placement)


def specs_of(module: nn.Module, optimizers: Sequence[Optimizer], config: Config) -> list[Spec]:
    """Those of all parameters that go into buckets, in the model's order."""
    places = {
        id(param): {"optimizer": number, "param_group": index}
        for number, optimizer in enumerate(optimizers)
        for index, group in enumerate(optimizer.param_groups)
        for param in group["params"]
    }
    # At stage 3 a bucket stays within one repeated block, so that live memory doesn't depend on depth.
    containers = [name for name, each in module.named_modules() if isinstance(each, nn.ModuleList | nn.Sequential)]
    prefixes = [f"{name}." if name else "" for name in containers]
    # Batch norm's kernels want its parameters in the dtype of its statistics, which as buffers stay as they are.
    norms = [each for each in module.modules() if getattr(each, "running_mean", None) is not None]
    uncast = {id(param) for norm in norms for param in norm.parameters(recurse=False)} | kept_params(module, config)
    specs, block = [], ""
    for name, param in bucketed_parameters(module).items():
        if (prefix := next((prefix for prefix in prefixes if name.startswith(prefix)), None)) is not None:
            block = prefix + name[len(prefix) :].split(".")[0]
        elif block and not block.startswith("after "):
            block = f"after {block}"
        dtype = None if id(param) in uncast else config.param_dtype
        specs.append(spec_of(name, param, dtype, block=block, **places.get(id(param), {})))
    return specs
