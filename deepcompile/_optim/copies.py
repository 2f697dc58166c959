"""Looks into an optimizer of unknown kind: what it wraps, what it counts, and how to copy it for a trial."""

import collections
import contextlib
import copy
import types
from collections.abc import Callable, Iterator
from typing import Any

from torch.optim import Optimizer

_NOT_COPIED = ("step", "_deepcompile", "state", "state_dict", "load_state_dict", "__getstate__", "__reduce_ex__")


def unhooked_step(optimizer: Optimizer) -> Callable[..., Any]:
    step = type(optimizer).step
    return step.__wrapped__ if getattr(step, "hooked", False) else step  # type: ignore[attr-defined]


def inner_optimizers(optimizer: Optimizer) -> list[Optimizer]:
    """Those that it wraps, as Lookahead does."""
    return [value for value in vars(optimizer).values() if isinstance(value, Optimizer)]


@contextlib.contextmanager
def as_one_step(optimizer: Optimizer) -> Iterator[Callable[[], None]]:
    """Offload calls step() once for each bucket, but what it counts in groups and attributes must advance only once.

    Call the yielded function before each call: it sets those numbers back. On leaving, they have their new values.
    """
    holders = [vars(each) for each in (optimizer, *inner_optimizers(optimizer))] + optimizer.param_groups

    def numbers(holder: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in holder.items() if isinstance(value, int | float)}

    before = [dict(holder) for holder in holders]
    changes: list[dict[str, Any]] = [{} for _ in holders]

    def rewind() -> None:
        for holder, old, changed in zip(holders, before, changes, strict=True):
            for key, value in numbers(holder).items() - numbers(old).items():
                changed[key] = value
                if key in old:
                    holder[key] = old[key]
                else:
                    del holder[key]

    yield rewind
    rewind()
    for holder, changed in zip(holders, changes, strict=True):
        holder.update(changed)


def copy_for_trial(optimizer: Optimizer, groups: list[dict[str, Any]], state: dict[Any, Any]) -> Optimizer:
    """An optimizer of the same kind and attributes, over other groups and state."""
    params = {id(param) for group in optimizer.param_groups for param in group["params"]}
    trial = object.__new__(type(optimizer))
    for key, value in vars(optimizer).items():
        if isinstance(value, Optimizer):
            shared = value.state is optimizer.state
            vars(trial)[key] = copy_for_trial(value, groups, state if shared else collections.defaultdict(dict))
        elif isinstance(value, list | tuple | set | frozenset | dict) and any(
            (item if isinstance(item, int) else id(item)) in params for item in value
        ):
            vars(trial)[key] = _refusing_lookups(key, value)
        elif not (isinstance(value, types.MethodType) and value.__self__ is optimizer) and key not in _NOT_COPIED:
            vars(trial)[key] = copy.copy(value)
    vars(trial).update(state=state, param_groups=groups, _deepcompile=None)
    vars(trial).update(_optimizer_step_pre_hooks={}, _optimizer_step_post_hooks={})
    return trial


class LooksUpParameters(Exception):
    pass


def _refusing_lookups(attribute: str, held: Any) -> Any:
    """A copy of a container of parameters, or of their ids, in which no stand-in would ever be found."""

    def refuse(*_: object) -> None:
        raise LooksUpParameters(f"self.{attribute}")

    base, lookups = (
        (dict, ["__contains__", "__getitem__", "get"]) if isinstance(held, dict) else (list, ["__contains__"])
    )
    return type("Held", (base,), dict.fromkeys(lookups, refuse))(held)
