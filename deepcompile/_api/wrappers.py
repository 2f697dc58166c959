"""Refuses DDP and FSDP around a prepared model, whether they come before prepare() or after it."""

import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

from torch import nn
from torch.optim import Optimizer

from .._base import compat
from .._base.modules import wrapper_of
from .._model.state import ModelState
from .._module_hooks import refuse_running_ddp, refuse_wrapper


def refuse_wrapper_inside(model: nn.Module) -> None:
    if wrapper := wrapper_of(model):
        refuse_wrapper(wrapper)


def may_be_inside_ddp(params: Iterable[Any]) -> bool:
    """DDP leaves no mark on a model, but its C++ holds the parameters. So does the output of an earlier forward."""
    return any(map(compat.is_held_in_cpp, params))


def install(model: nn.Module, optimizers: Sequence[Optimizer], state: ModelState, watch_forward: bool) -> None:
    """Most models get no forward hook, which would cost time and follow them into copies and pickles."""
    key = "_ddp_params_and_buffers_to_ignore"
    vars(model)[key] = _RefusesDdp(getattr(model, key, ()))
    if watch_forward:
        model.register_forward_pre_hook(refuse_running_ddp)
    reference = weakref.ref(model)

    def before_step(*_: Any) -> None:  # FSDP replaces the parameters, so the optimizer would train nothing
        if state.steps == 0 and (alive := reference()) is not None:
            refuse_wrapper_inside(alive)

    for optimizer in optimizers:
        optimizer.register_step_pre_hook(before_step)


class _RefusesDdp:
    """Stands for a list that DDP's constructor reads before it changes anything. A copy is that list again."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names = list(names)

    def __iter__(self) -> NoReturn:
        refuse_wrapper("DDP")

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self.names,)
