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

from .._base import compat, kernels, observed
from .._model.runtime import refuse_cuda_graph, step_purpose
from .anatomy import add_hook_tables, family_of, states_of, unhooked_step
from .lending import is_lent, parameters_of, stand_in
from .probe import refusal_of_closure
from .step import ShardOptimizer
from .whole import OwnerOptimizer


def take_over(optimizer: Any, held: ShardOptimizer) -> None:
    sharded = held.state.config.shards_state
    add_hook_tables(optimizer)
    optimizer._deepcompile = held
    optimizer._step_supports_amp_scaling = False  # GradScaler then unscales and skips by itself
    step: Any = Optimizer.profile_hook_step(_step)
    if hasattr(optimizer.step, "_wrapped_by_lr_sched"):
        step._wrapped_by_lr_sched = True
    methods = {"step": torch.compiler.disable(step), "zero_grad": _zero_grad}
    for name, method in inspect.getmembers_static(type(optimizer), inspect.isfunction):
        if name in ("train", "eval") and (sharded or held.state.weights.masters):
            methods[name] = _on_parts(method, name)
        elif (
            isinstance(held, OwnerOptimizer)
            and not (hasattr(Optimizer, name) or held.is_known)
            and _names_state(method)
        ):
            methods[name] = _without_owners(method, name)
    if sharded:
        _refuse_copies(optimizer, held)
    if sharded or held.state.weights.masters:
        methods["load_state_dict"] = _load_state_dict
    for name, method in methods.items():
        setattr(optimizer, name, types.MethodType(method, optimizer))


def _step(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    held = optimizer._deepcompile
    refuse_cuda_graph()
    observed.note_step(optimizer)
    closure = kwargs.pop("closure", None)
    if args and (args[0] is None or callable(args[0])):
        closure, args = args[0], (None, *args[1:]) if args[1:] else ()
    if closure and held.needs_closure:
        raise RuntimeError(refusal_of_closure(optimizer))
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


def _on_parts(method: Callable[..., Any], name: str) -> Callable[..., Any]:
    """A schedule-free optimizer's train() and eval() move the weights, so they run as its step does."""

    @functools.wraps(method)
    def run(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        held, results = optimizer._deepcompile, []
        if is_lent(optimizer) or not held.has_state():
            return method(optimizer, *args, **kwargs)
        refuse_cuda_graph()
        observed.note_step(optimizer)
        with torch.inference_mode(False), compat.no_autocast(), kernels.on_device(held.state.device):
            held.move_weights(lambda: results.append(method(optimizer, *args, **kwargs)), name)
        return results[-1]

    return torch.compiler.disable(run)


def _names_state(method: Callable[..., Any]) -> bool:
    def names_it(code: types.CodeType) -> bool:
        return "state" in code.co_names or any(map(names_it, filter(inspect.iscode, code.co_consts)))

    return names_it(getattr(inspect.unwrap(method), "__code__", method.__code__))


def _without_owners(method: Callable[..., Any], name: str) -> Callable[..., Any]:
    """Any other method would see all parameters, beside the state of only some."""

    @functools.wraps(method)
    def run(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_lent(optimizer):
            optimizer._deepcompile.refuse_use_of_state(name)
        return method(optimizer, *args, **kwargs)

    return torch.compiler.disable(run)


@torch.compiler.disable
def _zero_grad(optimizer: Any, *args: Any, **kwargs: Any) -> None:
    type(optimizer).zero_grad(optimizer, *args, **kwargs)
    optimizer._deepcompile.state.runtime.notice_cleared()  # frees the gradients now


def _load_state_dict(optimizer: Any, state_dict: dict[str, Any]) -> None:
    """Loading casts state to each parameter's dtype, so it is shown fp32 ones. State to be cut stays on the host."""
    held = optimizer._deepcompile
    if held.shows_settings:
        return type(optimizer).load_state_dict(optimizer, state_dict)
    sharded = held.state.config.shards_state

    def empty(param: Tensor) -> Tensor:
        dtype = torch.promote_types(param.dtype, torch.float32)
        return stand_in(param, torch.empty(0, dtype=dtype, device="cpu" if sharded else param.device))

    with held.lender.lending(optimizer, {param: empty(param) for param in parameters_of(optimizer)}):
        type(optimizer).load_state_dict(optimizer, state_dict)
    if sharded:
        held.take_whole_state()
        for bucket in held.offload.buckets:
            held.relocate(bucket)
        _refuse_pickles(optimizer)


def _refuse_copies(optimizer: Optimizer, held: ShardOptimizer) -> None:
    owner = weakref.ref(held)

    def refuse_copy_of_state(_: Optimizer) -> None:
        """Frameworks ask for it before the first step, when there is nothing to lose."""
        if (alive := owner()) and alive.has_state() and not alive.shows_settings:
            _refuse_copy()

    def refuse_uncut_load(member: Optimizer, _: object = None) -> None:
        if (alive := owner()) and not (is_lent(member) or alive.shows_settings):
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
    for state in states_of(optimizer):
        if isinstance(state, collections.defaultdict):
            state.default_factory = _Unpicklable(state.default_factory or dict)


def _refuse_copy(*args: Any, **kwargs: Any) -> NoReturn:
    raise RuntimeError(
        "at stages 1 to 3 an optimizer's state_dict(), and a copy or pickle of it or of its state, would hold only "
        "this rank's parts. Use deepcompile.save() and deepcompile.load()."
    )


class _Unpicklable(functools.partial):
    """A defaultdict is pickled with its factory. So optimizer.state can refuse that, and stay the same object."""

    __reduce_ex__ = _refuse_copy
