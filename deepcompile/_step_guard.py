"""The one global hook: before the step of an optimizer that prepare() never got."""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from . import _compat
from ._adopt import is_unreduced, roots_holding, strays
from ._compile.records import records_of
from ._registry import states_of

_beside_a_graph: Any = WeakIdKeyDictionary()  # by optimizer


@functools.cache
def install() -> None:
    register_optimizer_step_pre_hook(torch.compiler.disable(_before_step))


def _before_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    """No optimizer may use a gradient that is still local."""
    if hasattr(optimizer, "_deepcompile"):
        return
    params = [param for group in optimizer.param_groups for param in group["params"]]
    states = states_of(params)
    world = dist.get_world_size() if dist.is_initialized() else 1
    for state in states:
        if state.prepared and (state.config.zero_stage > 0 or state.masters):
            raise RuntimeError(
                f"this {type(optimizer).__name__} holds parameters of a prepared model, but was not given to "
                "prepare(). Pass it there; several optimizers go in a list."
            )
        if not state.prepared and state.ranks.size != world:
            raise RuntimeError("this model's first backward came before init_distributed(). Call that first.")
        if isinstance(optimizer, torch.optim.LBFGS) and state.ranks.size > 1:
            raise RuntimeError("LBFGS steers by each rank's own loss, so the ranks would part. Use another optimizer.")
        state.settle("optimizer.step()")
        if state.config.debug:
            state.check_replicas()
        state.steps += 1
    for number, group in enumerate(optimizer.param_groups):
        for position, param in enumerate(group["params"]):
            if is_unreduced(param) and (states or param in strays or _is_beside_a_graph(optimizer, params)):
                name = _describe(param, f"tensor {position} of parameter group {number}")
                raise RuntimeError(
                    f"the gradient of {name} was not averaged over the ranks. "
                    "Make it an nn.Parameter of the model, and call deepcompile.prepare()."
                )


def _is_beside_a_graph(optimizer: torch.optim.Optimizer, params: list[Tensor]) -> bool:
    """Whether the backend compiles a frozen part of the optimizer's model. Decided at its first step."""
    if optimizer not in _beside_a_graph:
        roots = roots_holding(params)
        _beside_a_graph[optimizer] = any(records_of(_compat.parameters(root)) for root in roots)
    return _beside_a_graph[optimizer]


def _describe(param: Tensor, otherwise: str) -> str:
    names = [
        name for root in roots_holding([param]) for name, other in nn.Module.named_parameters(root) if other is param
    ]
    return f"{names[0] if names else otherwise}, of shape {tuple(param.shape)},"
