"""Methods that are put on a user's module, in front of its own."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .loop import no_sync
from .registry import state_of


class Override:
    """Calls `run(original, ...)` in place of a module's method. A copy or pickle of the module gets the original."""

    def __init__(self, original: Callable[..., Any], run: Callable[..., Any]) -> None:
        self.__wrapped__, self.run = original, run  # inspect.signature() follows the former

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.run(self.__wrapped__, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (self.__wrapped__,)


def install(model: nn.Module, param: nn.Parameter) -> None:
    """Gives the model the zero_grad() and no_sync() of DDP's wrapper. `param` is any of the prepared ones."""

    def zero_grad(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        if state := state_of(param):
            state.runtime.notice_cleared()  # frees the gradients now

    vars(model)["zero_grad"] = Override(model.zero_grad, torch.compiler.disable(zero_grad))
    inherited = vars(model).get("no_sync")
    if not hasattr(model, "no_sync") or getattr(inherited, "func", None) is contextlib.nullcontext:  # as in a copy
        vars(model)["no_sync"] = Override(contextlib.nullcontext, lambda _: no_sync(model))
