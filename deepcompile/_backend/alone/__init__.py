"""The backend without prepare(). Only this folder searches the heap, and a prepared model never loads it."""

import functools
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..._torch import ops


@functools.cache
def watch_for_new_parameters() -> None:
    """Has the runtime report the leaves of a backward that belong to no model yet."""
    ops.load().set_adopter(_adopt)


def watch_optimizers() -> None:
    """Adds the package's one global hook. It is needed from the import on: Dynamo may never call the backend."""
    register_optimizer_step_pre_hook(_before_step)


@torch.compiler.disable
def _adopt(leaves: list[torch.Tensor]) -> None:
    from .adopt import adopt

    adopt(leaves)


@torch.compiler.disable
def _before_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    if not hasattr(optimizer, "_deepcompile"):
        from .adopt import before_unprepared_step

        before_unprepared_step(optimizer)
