"""Looks into an optimizer: whose code it runs, and which others it wraps."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, optim
from torch.optim import Optimizer

# These treat each element on its own, so they give the same result on a flat part of a tensor.
ELEMENTWISE = (
    optim.ASGD, optim.Adadelta, optim.Adagrad, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam,
    optim.RMSprop, optim.Rprop, optim.SGD,
)  # fmt: skip
_TABLES = {"state", "param_groups", "defaults"}


def is_elementwise(optimizer: Optimizer) -> bool:
    return class_of(optimizer) in ELEMENTWISE


def class_of(optimizer: Optimizer) -> type:
    """The class whose code it runs: its own, or a base to which the subclasses add only a constructor."""
    for cls, base in zip(classes := type(optimizer).__mro__, classes[1:], strict=False):
        code = {name for name, value in vars(cls).items() if callable(value) or hasattr(value, "__get__")}
        # Torch may put a hooked copy of the base's step() into a subclass.
        has_own_step = _unhooked(getattr(base, "step", None)) is not unhooked_step(optimizer)
        if cls in ELEMENTWISE or has_own_step or code - {"__init__", "__repr__", "__dict__", "__weakref__", "step"}:
            break
    return cls


def _unhooked(step: Any) -> Callable[..., Any]:
    return step.__wrapped__ if getattr(step, "hooked", False) else step


def unhooked_step(optimizer: Optimizer) -> Callable[..., Any]:
    """Its class's step(), without the wrapper that runs the hooks."""
    return _unhooked(type(optimizer).step)


def family_of(optimizer: Optimizer) -> list[Optimizer]:
    """The optimizer itself, and then those that it wraps at any depth, as Lookahead does."""
    family = [optimizer]
    for member in family:
        for value in (value for key, value in vars(member).items() if key not in _TABLES):
            values = value.values() if isinstance(value, dict) else value if type(value) in (list, tuple) else [value]
            family += [each for each in values if isinstance(each, Optimizer) and each not in family]
    return family


def tables_of(optimizer: Optimizer) -> list[dict[Any, Any]]:
    """Its `state` first, then those of the optimizers that it wraps, unless they share it."""
    return list({id(each.state): each.state for each in family_of(optimizer)}.values())


def groups_of(optimizer: Optimizer) -> list[dict[str, Any]]:
    return list({id(group): group for each in family_of(optimizer) for group in each.param_groups}.values())


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return list({id(param): param for group in optimizer.param_groups for param in group["params"]}.values())
