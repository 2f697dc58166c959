"""The backend without prepare(): finds models at their first backward, runs them at stage 0, and guards their steps.

A graph shows only some parameters, in an order that may differ by rank. The module that holds them gives
all of them, with names, and tells whether DDP or FSDP already reduces them.
"""

import gc
import warnings
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakIdKeyDictionary

from ... import _hooks
from ..._torch import compat
from ..._torch.modules import plain_name, wrapper_of
from ..._zero import debug
from ..._zero.config import Config, debug_from_environment
from ..._zero.kernels import checksum
from ..._zero.layout import make_layout
from ..._zero.loop import is_paused
from ..._zero.ranks.ranks import ranks_of
from ..._zero.registry import any_state, is_unreduced, state_of, states_of, wrapped
from ..._zero.runtime import attach, start_runtime, step_purpose
from ..._zero.specs import spec_of
from ..._zero.state import ModelState
from ..._zero.step.lending import is_lent
from ..._zero.step.optimizers import family_of
from ..._zero.step.update import TO_ADD_PARAMETERS
from ..records import any_compiled, records_of

Named = dict[str, nn.Parameter]

plain_leaves: Any = WeakIdKeyDictionary()  # leaves that are no parameters, so that nothing reduces them
_loose_states: list[ModelState] = []  # for parameters outside any module
_for_the_backend: Any = WeakIdKeyDictionary()  # by optimizer


def _wrapped_parts(module: nn.Module) -> list[nn.Module]:
    """The parts that a wrapper reduces: just what DDP holds, but all around FSDP or DTensor, which can't be told."""
    has_ddp = any(isinstance(each, DistributedDataParallel) for each in module.modules())
    if isinstance(module, DistributedDataParallel) or not has_ddp:
        return [module] if wrapper_of(module) else []
    return [part for child in module.children() for part in _wrapped_parts(child)]


def _live_roots(wanted: set[int]) -> list[nn.Module]:
    """The outermost modules on the heap, with those that gc.freeze() has hidden if a `wanted` id is hidden too."""
    objects = gc.get_objects()
    if wanted.difference(map(id, objects)) and gc.get_freeze_count():  # counting walks all that is frozen
        objects.clear()
        gc.collect()  # or freezing again would keep today's garbage for good
        gc.unfreeze()
        objects = gc.get_objects()
        gc.freeze()
    # Asking isinstance() would wake lazy proxies; a module under construction has no tables yet.
    modules = [each for each in objects if issubclass(type(each), nn.Module) and "_modules" in vars(each)]
    children = {id(child) for module in modules for child in vars(module)["_modules"].values()}
    return [module for module in modules if id(module) not in children]


def roots_holding(params: list[Any]) -> list[nn.Module]:
    """The outermost live modules with any of these parameters: wrappers first, then the largest."""
    wanted = set(map(id, params))
    roots = [root for root in _live_roots(wanted) if not wanted.isdisjoint(map(id, _named_parameters(root).values()))]
    return sorted(roots, key=lambda root: (not wrapper_of(root), -len(_named_parameters(root))))


def is_prepared(roots: list[nn.Module]) -> bool:
    return any(state.prepared for root in roots for state in states_of(compat.parameters(root)))


def _named_parameters(root: nn.Module) -> Named:
    return dict(nn.Module.named_parameters(root))


def adopt(leaves: list[Tensor]) -> None:
    """Starts a runtime for each model of these leaves. Their order, that of forward, alone tells equal ones apart."""
    plain_leaves.update({leaf: True for leaf in leaves if not isinstance(leaf, nn.Parameter)})
    unknown = {id(leaf): leaf for leaf in leaves if isinstance(leaf, nn.Parameter) and leaf not in wrapped}
    if not unknown:
        return
    for leaf in unknown.values():
        if (state := state_of(leaf)) and state.prepared:
            raise RuntimeError(
                f"{state.layout.slots[state.slot_of[id(leaf)]].name} changed its dtype or device after "
                "prepare(). Pass param_dtype= and device= to prepare() instead."
            )
    found = _find_models(unknown)

    def signature(named: Named) -> tuple[list[Any], int]:
        own = set(map(id, named.values()))
        first_use = next((position for position, key in enumerate(unknown) if key in own), -1)
        return [(name, param.shape, checksum(param)) for name, param in named.items()], first_use

    if len(found) > 1:  # every rank must start the models in the same order
        found.sort(key=lambda entry: signature(entry[1]))
    for holder, named in found:
        for device in dict.fromkeys(param.device for param in named.values()):
            _start(holder, {name: param for name, param in named.items() if param.device == device}, device)


def _find_models(unknown: dict[int, nn.Parameter]) -> list[tuple[nn.Module | None, Named]]:
    """The modules around these parameters, each with what is left to reduce. Loose parameters go under None."""
    claimed: set[int] = set()
    wrappers: set[str] = set()
    found: list[tuple[nn.Module | None, Named]] = []
    for root in roots_holding(list(unknown.values())):
        named = {name: param for name, param in _named_parameters(root).items() if id(param) not in claimed}
        claimed.update(map(id, named.values()))
        if wrapper := wrapper_of(root):
            for part in _wrapped_parts(root):
                wrapped.update({param: True for param in _named_parameters(part).values()})
            wrappers.add(wrapper)
            named = {name: param for name, param in named.items() if param not in wrapped}
        if named := {name: param for name, param in named.items() if id(param) in unknown or not state_of(param)}:
            found.append((root, named))
    loose = [leaf for key, leaf in unknown.items() if key not in claimed]
    if loose and "FSDP" in map(wrapper_of, _live_roots(set(unknown))):  # it keeps unsharded parameters out of the model
        wrapped.update({leaf: True for leaf in loose})
        wrappers.add("FSDP")
    elif loose := [leaf for leaf in loose if not compat.is_traceable_wrapper_subclass(leaf)]:
        loose.sort(key=lambda leaf: (leaf.shape, checksum(leaf)))
        found.append((None, {f"loose parameter {index}": leaf for index, leaf in enumerate(loose)}))
    for wrapper in wrappers:
        warnings.warn(
            f"deepcompile leaves the reduction of gradients to {wrapper}, which wraps this model.", stacklevel=1
        )
    return found


def _start(root: nn.Module | None, named: Named, device: torch.device) -> None:
    named = {name: param for name, param in named.items() if param.requires_grad or type(param) is nn.Parameter}
    config = Config(zero_stage=0, debug=debug_from_environment())
    ranks, specs = ranks_of(None, device), [spec_of(*entry) for entry in named.items()]
    layout = make_layout(specs, config, device.type, shards=1, replicas=ranks.size)
    state = ModelState(list(named.values()), layout, ranks, config)
    if ranks.size > 1 and (difference := debug.weight_difference(state)):
        if root is not None and is_prepared([root]):
            raise RuntimeError(f"{plain_name(next(iter(named)))} was not the model's at prepare(). {TO_ADD_PARAMETERS}")
        raise RuntimeError(
            f"the ranks start from different models: {difference}. They were seeded differently, or have trained "
            "apart in eager code. Call deepcompile.prepare(), which gives every rank rank 0's weights."
        )
    for name, param in named.items():
        if ranks.size > 1 and param.grad is not None and compat.post_accumulate_hooks(param):
            raise RuntimeError(
                f"a hook on {plain_name(name)} has run on this rank's own gradient, before any compiled graph's "
                "backward. Call deepcompile.prepare() on the model."
            )
    start_runtime(state)
    attach(state, root.modules() if root is not None else [])
    state.runtime.sync = not is_paused(state)
    if root is None:
        _loose_states.append(state)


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
                "any part of its model. To have it averaged, call deepcompile.prepare() on that model. If it is "
                "meant to train alone, ignore this.",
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
    named = (item for root in roots_holding([param]) for item in _named_parameters(root).items())
    name = next((plain_name(name) for name, other in named if other is param), otherwise)
    return f"{name}, of shape {tuple(param.shape)},"
