"""The methods that prepare() puts on an optimizer object, in front of those of its class."""

import collections
import functools
import inspect
import types
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.optim import Optimizer

from ... import _hooks
from ..._torch import compat
from .. import kernels
from ..runtime import refuse_cuda_graph, step_purpose
from .lending import is_lent, lending, stand_in
from .optimizers import family_of, parameters_of, tables_of, unhooked_step
from .update import ShardOptimizer


def take_over(optimizer: Any, held: ShardOptimizer) -> None:
    """Makes the optimizer's step() run `held`'s, and guards its state against being taken for the whole."""
    sharded = held.state.config.shards_state
    optimizer._deepcompile = held
    optimizer._step_supports_amp_scaling = False  # GradScaler then unscales and skips by itself
    step: Any = Optimizer.profile_hook_step(_step)
    if hasattr(optimizer.step, "_wrapped_by_lr_sched"):
        step._wrapped_by_lr_sched = True
    methods = {"step": torch.compiler.disable(step), "zero_grad": _zero_grad, **held.more_methods()}
    if sharded:
        _refuse_copies(optimizer, held)
        methods["state_dict"] = _state_dict
    if sharded or held.state.weights.masters:
        methods["load_state_dict"] = _load_state_dict
    for name, method in methods.items():
        setattr(optimizer, name, types.MethodType(method, optimizer))


def _step(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    held = optimizer._deepcompile
    saver = None if optimizer.state else _hooks.saver()
    if saver and saver.start_state(held, lambda: unhooked_step(optimizer)(optimizer)):
        return None
    refuse_cuda_graph()
    if _hooks.observer:
        _hooks.observer.note_step(optimizer)
    closure = kwargs.pop("closure", None)
    if args and (args[0] is None or callable(args[0])):
        closure, args = args[0], (None, *args[1:]) if args[1:] else ()
    if closure:
        held.check_closure()
    purpose = ""
    if args or kwargs:
        inspect.signature(unhooked_step(optimizer)).bind(optimizer, *args, **kwargs)  # the fused step ignores them
        # The ranks compare this text, and so notice an argument such as each one's own loss.
        values = [
            each.tolist() if isinstance(each, Tensor) and each.numel() == 1 else each
            for each in (*args, *kwargs.values())
        ]
        purpose = f" with the arguments {[each for each in values if isinstance(each, int | float | str | list)]}"
    optimizer._opt_called = True  # for schedulers
    with torch.enable_grad():
        loss = closure() if closure else None
    with compat.no_autocast(), kernels.on_device(held.state.device):
        held.step(lambda: unhooked_step(optimizer)(optimizer, *args, **kwargs), step_purpose(optimizer) + purpose)
    return loss


@torch.compiler.disable
def _zero_grad(optimizer: Any, *args: Any, **kwargs: Any) -> None:
    type(optimizer).zero_grad(optimizer, *args, **kwargs)
    optimizer._deepcompile.state.runtime.notice_cleared()  # frees the gradients now


def _state_dict(optimizer: Any) -> dict[str, Any]:
    """Shows sharded state only to the saver of the hooks, since any other would take a part for all."""
    held = optimizer._deepcompile
    if not held.shows_settings and ((saver := _hooks.saver()) or held.has_state()):
        return saver.state_dict(held) if saver else _refuse_copy()
    return type(optimizer).state_dict(optimizer)


def _load_state_dict(optimizer: Any, state_dict: dict[str, Any]) -> None:
    """Loads whole state and keeps this rank's parts. Torch casts to each parameter's dtype, so it sees fp32 ones."""
    held = optimizer._deepcompile
    if held.shows_settings:
        return type(optimizer).load_state_dict(optimizer, state_dict)
    sharded, earlier = held.state.config.shards_state, tables_of(optimizer)

    def empty(param: Tensor) -> Tensor:
        dtype = torch.promote_types(param.dtype, torch.float32)
        return stand_in(param, torch.empty(0, dtype=dtype, device="cpu" if sharded else param.device))

    with lending({param: empty(param) for param in parameters_of(optimizer)}):
        type(optimizer).load_state_dict(optimizer, state_dict)
    if sharded and (saver := _hooks.saver()):
        saver.keep_memory(held, earlier)
    if sharded:
        held.take_whole_state()
        for bucket in held.placement.away:
            held.relocate(bucket)
        _refuse_pickles(optimizer)


def _refuse_copies(optimizer: Optimizer, held: ShardOptimizer) -> None:
    reference = weakref.ref(held)

    def refuse_copy_of_state(_: Optimizer) -> None:
        """Refuses state_dict(), except before the first step, when there is nothing to lose."""
        if (alive := reference()) and alive.has_state() and not alive.shows_settings:
            _refuse_copy()

    def refuse_uncut_load(member: Optimizer, _: object = None) -> None:
        if (alive := reference()) and not (is_lent(member) or alive.shows_settings):
            _refuse_copy()

    optimizer.register_state_dict_pre_hook(refuse_copy_of_state)  # these two are for calls through the class
    optimizer.register_load_state_dict_pre_hook(refuse_uncut_load)
    for each in family_of(optimizer):
        vars(each).update(dict.fromkeys(["__getstate__", "__reduce_ex__"], _refuse_copy))
        vars(each)["state_dict"] = types.MethodType(_after(refuse_copy_of_state, "state_dict"), each)
        vars(each)["load_state_dict"] = types.MethodType(_after(refuse_uncut_load, "load_state_dict"), each)
    _refuse_pickles(optimizer)


def _after(check: Callable[[Optimizer], None], name: str) -> Callable[..., Any]:
    def method(optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        check(optimizer)
        return getattr(type(optimizer), name)(optimizer, *args, **kwargs)

    return method


def _refuse_pickles(optimizer: Optimizer) -> None:
    for state in tables_of(optimizer):
        if isinstance(state, collections.defaultdict):
            state.default_factory = _Unpicklable(state.default_factory or dict)


def _refuse_copy(*args: Any, **kwargs: Any) -> NoReturn:
    raise RuntimeError(
        "at stages 1 to 3 an optimizer's state_dict(), and a copy or pickle of it or of its state, would hold only "
        "this rank's parts. Use deepcompile.save() and deepcompile.load(), or torch's get_state_dict()."
    )


class _Unpicklable(functools.partial):
    """A defaultdict's factory that refuses to be pickled, and so makes optimizer.state refuse that."""

    __reduce_ex__ = _refuse_copy
