"""Guards the step of an optimizer that prepare() never got."""

import warnings
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ... import _hooks
from ..._torch import compat
from ..._torch.modules import plain_name, wrapper_of
from ..._zero import debug
from ..._zero.registry import any_state, is_unreduced, states_of
from ..._zero.runtime import step_purpose
from ..._zero.step.lending import is_lent
from ..._zero.step.optimizers import family_of
from ..._zero.step.update import TO_ADD_PARAMETERS
from ..records import any_compiled, records_of
from .adopt import is_prepared, plain_leaves, roots_holding

_for_the_backend: Any = WeakIdKeyDictionary()  # by optimizer


def before_unprepared_step(optimizer: torch.optim.Optimizer) -> None:
    """Completes the optimizer's gradients, and raises if one would still be this rank's own."""
    if _hooks.observer:
        _hooks.observer.note_step(optimizer)
    if is_lent(optimizer):  # by the prepared optimizer that wraps this one
        return
    params = [param for group in optimizer.param_groups for param in group["params"]]
    states = states_of(params)
    # A wrapper such as SAM edits whole parameters, as any code may, and leaves the update to a prepared optimizer.
    if any(hasattr(inner, "_deepcompile") for inner in family_of(optimizer)):
        states = [state for state in states if not state.prepared]
    world = dist.get_world_size() if dist.is_initialized() else 1
    for state in states:
        if state.prepared and (state.config.shards_state or state.weights.masters):
            raise RuntimeError(
                f"this {type(optimizer).__name__} holds parameters of a prepared model, but was not given to "
                "prepare(). Pass it there, in a list if there are several, and in place of any optimizer that wraps "
                "it. A second prepare() with the same options adds an optimizer. To add parameters in mid-run, build "
                "a new model, load this one's deepcompile.full_state_dict() into it, and prepare that."
            )
        if not state.prepared and state.ranks.size != world:
            raise RuntimeError("this model's first backward came before init_distributed(). Call that first.")
        if isinstance(optimizer, torch.optim.LBFGS) and state.ranks.size > 1:
            raise RuntimeError("LBFGS steers by each rank's own loss, so the ranks would part. Use another optimizer.")
        state.gradients.flush(step_purpose(optimizer))
        if state.config.debug:
            debug.check_weights(state)
        state.end_step()
    for number, group in enumerate(optimizer.param_groups):
        for position, param in enumerate(group["params"]):
            if is_unreduced(param) and (states or param in plain_leaves or _is_for_the_backend(optimizer, params)):
                name = _describe(param, f"tensor {position} of parameter group {number}")
                remedy = "Call deepcompile.prepare() on the model, of which it must be an nn.Parameter."
                if is_prepared(roots_holding([param])):
                    remedy = f"It was not the model's at prepare(). {TO_ADD_PARAMETERS}"
                raise RuntimeError(
                    f"the gradient of {name} was not averaged over the ranks, since no compiled graph took it. {remedy}"
                )


def _is_for_the_backend(optimizer: torch.optim.Optimizer, params: list[Tensor]) -> bool:
    """Whether the user expects this backend to average for the optimizer. Warns once if that can't be told."""
    if optimizer not in _for_the_backend:
        in_use = any_compiled() or any_state() or "deepcompile" in compat.requested_backends()
        trained = [param for param in params if isinstance(param, nn.Parameter) and param.grad is not None]
        compiled = _compiled_with_backend(trained) if in_use and trained else False
        if compiled is None:  # it may be compiled through a function, be averaged by hand, or be meant to differ
            warnings.warn(
                f"the gradient of {_describe(trained[0], 'a parameter')} is this rank's own: no compiled graph holds "
                "any part of its model. To have it averaged, call deepcompile.prepare() on that model.",
                stacklevel=1,
            )
        _for_the_backend[optimizer] = bool(compiled)
    return _for_the_backend[optimizer]


def _compiled_with_backend(params: list[Any]) -> bool | None:
    """Whether any of the parameters' model is compiled so, or prepared. None if nothing has compiled or wrapped it."""
    roots = roots_holding(params)
    if any(map(wrapper_of, roots)):
        return False
    if is_prepared(roots):
        return True
    backends = {compat.backend_of(module) for root in roots for module in root.modules()} - {None}
    if "deepcompile" in backends or any(records_of(compat.parameters(root)) for root in roots):
        return True
    return False if backends else None


def _describe(param: Tensor, otherwise: str) -> str:
    names = [
        plain_name(name)
        for root in roots_holding([param])
        for name, other in nn.Module.named_parameters(root)
        if other is param
    ]
    return f"{names[0] if names else otherwise}, of shape {tuple(param.shape)},"
