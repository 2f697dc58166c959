"""What a training loop calls on a model, prepared or not, and the methods that are put on it for that."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .._torch import compat
from .._torch.modules import is_quantized, unwrap
from .registry import state_of, states_of
from .state import ModelState
from .weights import with_edits

_paused: list[nn.Module] = []  # inside no_sync()


@contextlib.contextmanager
def no_sync(model: nn.Module) -> Iterator[None]:
    """A context for all micro-batches but the last. Backwards send only what they must, and skip grad_transform."""
    model = unwrap(model)
    _paused.append(model)
    for state in states_of(compat.parameters(model)):
        state.runtime.sync, state.uses_no_sync = False, True
    try:
        with model.no_sync() if isinstance(model, DistributedDataParallel) else contextlib.nullcontext():
            yield
    finally:
        _paused.remove(model)
        for state in states_of(compat.parameters(model)):
            state.runtime.sync = not is_paused(state)


def is_paused(state: ModelState) -> bool:
    """Whether a part of the model is inside no_sync()."""
    return any(state_of(param) is state for model in _paused for param in compat.parameters(model))


@torch.compiler.disable
@torch.no_grad()
def clip_grad_norm_(model: nn.Module, max_norm: float) -> Tensor:
    """Scales the gradients to a 2-norm of at most `max_norm`, and returns the norm they had. Collective."""
    if not max_norm >= 0:
        raise ValueError(f"max_norm must be zero or more, not {max_norm!r}.")
    params = compat.parameters(unwrap(model))
    states = states_of(params)
    for state in states:
        state.gradients.flush("clip_grad_norm_()")
    if len(states) != 1 or states[0].slot_of.keys() != {id(param) for param in params if not is_quantized(param)}:
        return nn.utils.clip_grad_norm_(params, max_norm)
    return states[0].gradients.clip(max_norm)


@contextlib.contextmanager
def gathered(model: nn.Module) -> Iterator[None]:
    """Whole parameters of a model or submodule, for each rank to use on its own. Collective.

    On leaving, rank 0's edits become every rank's, in the shards and the master weights.
    """
    params = list(unwrap(model).parameters())
    with contextlib.ExitStack() as stack:
        for state in states_of(params):
            if state.prepared:
                slots = sorted(state.slot_of[id(param)] for param in params if id(param) in state.slot_of)
                stack.enter_context(_holding(state, slots))
        yield


@contextlib.contextmanager
def _holding(state: ModelState, slots: list[int]) -> Iterator[None]:
    buckets = sorted({state.layout.slots[slot].bucket for slot in slots})
    state.ranks.meet(f"gathered(), for buckets {buckets}")
    held = {bucket: state.runtime.hold(bucket) for bucket in buckets if state.config.shards_weights}
    state.weights.maybe_edited.update(held)
    try:
        yield
        state.ranks.meet("the end of gathered()")
        for bucket, whole in held.items() or [(state.layout.slots[n].bucket, state.params[n].data) for n in slots]:
            state.broadcast(whole, state.layout.buckets[bucket].spread)
        state.broadcast_copies(slots)
    finally:
        for bucket, whole in held.items():
            flat = state.weights.flats[bucket]
            flat.copy_(with_edits(flat, state.shard.of_bucket(bucket, whole)))
            state.runtime.unhold(bucket)


class Override:
    """Calls `run(original, ...)` in place of a module's method. A copy or pickle of the module gets the original."""

    def __init__(self, original: Callable[..., Any], run: Callable[..., Any]) -> None:
        self.__wrapped__, self.run = original, run  # inspect.signature() follows the former

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.run(self.__wrapped__, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (self.__wrapped__,)


def add_methods(model: nn.Module, param: nn.Parameter) -> None:
    """Gives the model the zero_grad() and no_sync() of DDP's wrapper. `param` is any of the prepared ones."""

    def zero_grad(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        if state := state_of(param):
            state.runtime.notice_cleared()  # frees the gradients now

    vars(model)["zero_grad"] = Override(model.zero_grad, torch.compiler.disable(zero_grad))
    inherited = vars(model).get("no_sync")
    if not hasattr(model, "no_sync") or getattr(inherited, "func", None) is contextlib.nullcontext:  # as in a copy
        vars(model)["no_sync"] = Override(contextlib.nullcontext, lambda _: no_sync(model))
