"""Looks into an optimizer: whether its class is known, what it wraps, and where it keeps its settings and counts."""

import collections
import contextlib
import itertools
import types
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

from torch import Tensor, nn, optim
from torch.optim import Optimizer

from ..._zero.step.optimizers import ELEMENTWISE, class_of, family_of, groups_of, tables_of
from .variables import variables_of

_PER_TENSOR = optim.Adafactor, optim.Muon
_HOLD_NO_SETTINGS = Tensor | nn.Module | Optimizer | type | types.ModuleType | types.FunctionType | types.MethodType

Holder = MutableMapping[Any, Any]


def known_class(optimizer: Optimizer) -> type | None:
    """Its class, if it runs torch's code or ours: that treats each tensor on its own, and edits no gradient."""
    cls = class_of(optimizer)
    return cls if cls in (*ELEMENTWISE, *_PER_TENSOR) or cls.__module__.startswith("deepcompile.") else None


def add_hook_tables(optimizer: Optimizer) -> None:
    """Adds the tables of hooks that Optimizer's own methods need, since wrappers often skip its __init__()."""
    for call, when in itertools.product(("step", "state_dict", "load_state_dict"), ("pre", "post")):
        vars(optimizer).setdefault(f"_optimizer_{call}_{when}_hooks", collections.OrderedDict())


def group_numbers(optimizer: Optimizer) -> set[tuple[int, str, str]]:
    """The numbers in its groups, each with its group and key. They are text, which is equal for NaNs too."""
    groups = enumerate(groups_of(optimizer))
    return {(n, key, repr(each)) for n, group in groups for key, each in group.items() if isinstance(each, int | float)}


def holders_of(optimizer: Optimizer) -> list[Holder]:
    """The mappings where a step may keep things: groups, attributes, variables that it names, and what those hold."""
    holders: list[Holder] = [*tables_of(optimizer), *groups_of(optimizer)]
    for each in family_of(optimizer):
        for holder in (vars(each), *variables_of(each)):
            held = (value for value in holder.values() if not isinstance(value, _HOLD_NO_SETTINGS))
            inner = (value if isinstance(value, dict) else getattr(value, "__dict__", None) for value in held)
            holders += [holder, *(value for value in inner if isinstance(value, dict))]
    return list({id(holder): holder for holder in holders}.values())


@contextlib.contextmanager
def as_one_step(optimizer: Optimizer) -> Iterator[Callable[[], None]]:
    """Makes the numbers that step() counts advance once, though it is called for each bucket or round.

    Call the yielded function before each call: it sets those numbers back. On leaving, they have their new values.
    """
    holders = [] if known_class(optimizer) else holders_of(optimizer)

    def numbers(holder: Holder) -> dict[Any, Any]:
        return {key: value for key, value in holder.items() if isinstance(value, int | float)}

    before = [(dict(holder), numbers(holder)) for holder in holders]
    changes: list[dict[Any, Any]] = [{} for _ in holders]

    def rewind() -> None:
        for holder, (old, old_numbers), changed in zip(holders, before, changes, strict=True):
            for key, value in numbers(holder).items() - old_numbers.items():
                changed[key] = value
                if key in old:
                    holder[key] = old[key]
                else:
                    del holder[key]

    yield rewind
    rewind()
    for holder, changed in zip(holders, changes, strict=True):
        for key, value in changed.items():
            holder[key] = value
