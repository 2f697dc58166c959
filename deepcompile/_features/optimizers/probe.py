"""Decides at prepare() how an optimizer runs on shards, and checks before each step that this is still right."""

import contextlib
import inspect
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, optim
from torch.optim import Optimizer

from ... import _hooks
from ..._torch import extras
from ..._zero.config import Config
from ..._zero.step.optimizers import ELEMENTWISE, unhooked_step
from .anatomy import known_class
from .entries import is_plain, tensors_in
from .trial import LARGE, SMALL, STEPS, Outcome, Step, Trial, trials

_NEVER = {optim.LBFGS: "it steers by each rank's own loss", optim.SparseAdam: "reduced gradients are dense"}
_LOUD, _MILD = 1e15, 30.0  # the first passes any threshold, such as a clip's, but may overflow
_EXACT, _ROUNDED = 1e-3, 0.05  # shares of an update; a batch of 16-bit products rounds otherwise in a smaller batch
_USUAL_STATE = 2  # where no trial tells


@dataclass(frozen=True)
class Needs:
    state_size: Any  # elements of state for each weight; None where only a budget would ask
    whole: bool = False  # it gets owners, and then:
    at_once: bool = False  # a rank must call step() only once, on all that it owns
    keeps_places: bool = True  # empty tensors may stand in its groups for those that a call leaves out


def probe(
    optimizer: Optimizer,
    config: Config,
    device: torch.device,
    world_size: int,
    elementwise: bool = False,
    offloads: bool = False,
) -> Needs:
    """Finds what the optimizer needs, and raises unless it suits the stage."""
    name, known = type(optimizer).__name__, known_class(optimizer)
    for kind, reason in _NEVER.items():
        if isinstance(optimizer, kind):
            raise ValueError(f"{name} is not supported, because {reason}. Use another optimizer.")
    if known in (optim.Adam, optim.AdamW):
        return Needs(2 + any(group["amsgrad"] for group in optimizer.param_groups))
    if known or not config.shards_state:
        whole = config.shards_state and known not in ELEMENTWISE
        return Needs(state_size(optimizer, device, whole) if known else None, whole)
    # The kernels of bitsandbytes end the process on an empty part.
    is_bitsandbytes = any(cls.__module__.startswith("bitsandbytes.") for cls in type(optimizer).__mro__)
    declared, is_alone = elementwise and not is_bitsandbytes, not offloads and world_size == 1
    with _NoCollectives():
        return _judge(optimizer, device, declared, offloads, is_alone)


def state_size(optimizer: Optimizer, device: torch.device, whole: bool = False) -> float:
    """The elements of state that it keeps for each weight."""
    for trial in trials(optimizer, device, [LARGE], keeps_places=not known_class(optimizer)):
        with contextlib.suppress(Exception), _NoCollectives():
            return _state_size(trial, trial.run(None), whole)
    return _USUAL_STATE


def _judge(optimizer: Optimizer, device: torch.device, declared: bool, offloads: bool, is_alone: bool) -> Needs:
    """Finds by trials what an optimizer that the package doesn't know needs above stage 0."""
    name, ran, failure = type(optimizer).__name__, [], None
    for keeps_places in (True, False):
        for trial in trials(optimizer, device, [LARGE], keeps_places, widens=declared):
            try:
                ran.append((trial, trial.run(None)))
                break
            except _Communicates as error:
                raise ValueError(
                    f"{name}'s step() communicates between ranks ({error}), but at stages 1 to 3 each rank's gets "
                    "other tensors. Use its single-device version, whose work prepare() divides among the ranks, or "
                    "zero_stage=0."
                ) from None
            except Exception as error:
                failure = error
    if not ran:
        if needs_closure(optimizer, device):
            raise ValueError(refusal_of_closure(optimizer)) from failure
        if is_alone or _needs_arguments(optimizer):  # which its first step will bring to the trial
            return Needs(_USUAL_STATE, whole=is_alone or not declared, at_once=not offloads)
        raise ValueError(_refusal_of_untried(name, repr(failure))) from failure

    trial, outcome = ran[0]
    size = _state_size(trial, outcome, whole=True)
    is_flat = _has_flat_state(outcome)
    if declared:
        if not (trial.lender.keeps_places and _agrees(trial, parts=True, rounds=False)):
            raise ValueError(_refusal_of_declaration(name))
        if is_flat and offloads and not _agrees(trial, parts=True, rounds=True):
            raise ValueError(_refusal_of_offload(name))
        if is_flat:
            return Needs(_state_size(trial, outcome, whole=False))
    for at_once, (each, _) in itertools.product((False, True), ran):
        if _agrees(each, parts=False, rounds=not at_once):
            if at_once and offloads:
                raise ValueError(_refusal_of_offload(name))
            return Needs(size, True, at_once, each.lender.keeps_places)
    if is_alone:  # the one owner gets all in one call, as in eager
        return Needs(size, whole=True, at_once=True)
    if is_flat and trial.lender.keeps_places and _agrees(trial, parts=True, rounds=offloads):
        raise ValueError(
            f"{name}'s step() fails or differs on a rank that updates only some of the parameters, though it treats "
            "each element on its own. Pass elementwise=True to prepare()."
        )
    raise ValueError(refusal_of_coupling(name))


class Guard:
    """Repeats the trial before each step, since a setting, a global or a count may switch coupling on at any time."""

    def __init__(self, optimizer: Optimizer, device: torch.device, parts: bool, keeps_places: bool) -> None:
        self._device, self._parts, self._keeps_places = device, parts, keeps_places
        self._trained, self._steps = _trained(optimizer), 0
        # Now, while the state is whole and the optimizer starts as it was built to. The first is the last that ran.
        self._trials = self._new_trials(optimizer)
        for trial in self._trials:
            with contextlib.suppress(Exception), _NoCollectives():
                trial.warm_up(None)
                self._prefer(trial)
                break

    def _new_trials(self, optimizer: Optimizer) -> list[Trial]:
        return list(trials(optimizer, self._device, [SMALL, LARGE], self._keeps_places, widens=self._parts))

    def _prefer(self, trial: Trial) -> None:
        self._trials.sort(key=lambda each: each is not trial)

    def objection(self, optimizer: Optimizer, step: Step) -> str | None:
        """Why `step` must not run on this rank's share, if so."""
        if _hooks.is_recording() or (_hooks.observer and self._trials[0].lender.device.type != "cpu"):
            return None  # a captured call may not wait for the device
        if self._trained != (trained := _trained(optimizer)):
            self._trained, self._trials = trained, [*self._new_trials(optimizer), self._trials[0]]
        name, failures = type(optimizer).__name__, []
        self._steps += 1
        # Two steps show what one leaves for the next, unless the optimizer has come to its last.
        ways = (STEPS[1:], _LOUD), (STEPS[1:], _MILD), (STEPS[1:2], _MILD)
        for trial, (steps, loudness) in itertools.product(self._trials, ways):
            side = self._steps % 2 if trial.sides[1] else 0
            try:
                trial.warm_up(step)
                whole = trial.run(step, steps, loud=trial.sides[1 - side], loudness=loudness)
            except Exception as error:
                failures.append(repr(error))
                continue
            self._prefer(trial)
            if self._agrees(trial, step, steps, side, whole):
                return None
            return _refusal_of_declaration(name) if self._parts else refusal_of_coupling(name)
        return _refusal_of_untried(name, failures[0])

    def _agrees(self, trial: Trial, step: Step, steps: tuple[int, ...], side: int, whole: Outcome) -> bool:
        matches = _as_a_rank(trial, step, steps, side, self._parts, rounds=False)
        if (is_same := matches(whole, _EXACT)) or self._parts:
            return is_same
        quiet = trial.run(step, steps)
        return matches(whole, _ROUNDED) and not trial.differ(whole, quiet, trial.sides[side], _uncut, _EXACT)


def _trained(optimizer: Optimizer) -> list[list[int]]:
    return [[id(param) for param in group["params"] if param.requires_grad] for group in optimizer.param_groups]


def _agrees(trial: Trial, parts: bool, rounds: bool) -> bool:
    """Whether a rank does as one process does, whatever the gradients that it lacks."""
    for side in (side for side in (0, 1) if trial.sides[side]):
        matches = _as_a_rank(trial, None, STEPS, side, parts, rounds)
        for loudness in (1.0, _MILD, _LOUD, math.nan):
            try:
                whole = trial.run(None, loud=trial.sides[1 - side] if loudness != 1 else (), loudness=loudness)
            except Exception:
                continue
            if not matches(whole, _EXACT):
                return False
    try:  # a rank may own nothing
        return parts or trial.run(None, calls=[[]]).numbers == trial.run(None).numbers
    except Exception:
        return False


def _as_a_rank(
    trial: Trial, step: Step | None, steps: tuple[int, ...], side: int, parts: bool, rounds: bool
) -> Callable[[Outcome, float], bool]:
    """Runs as a rank that has one side, or parts of it. Returns what compares that with one process's outcome."""
    own, others = trial.sides[side], trial.sides[1 - side]

    def part(param: Tensor, whole: Tensor) -> Tensor:
        margin = whole.numel() // 4
        return whole.flatten()[margin : whole.numel() - margin if param in set(own) else margin]

    cut = part if parts else _uncut
    try:
        rank = trial.run(step, steps, [others, own] if rounds else [others + own if parts else own], cut=cut)
        counts_once = not rounds or rank.tallies == trial.run(step, steps, cut=cut).tallies
    except Exception:
        return lambda whole, tolerance: False
    return lambda whole, tolerance: counts_once and not trial.differ(whole, rank, own, cut, tolerance)


def _uncut(param: Tensor, whole: Tensor) -> Tensor:
    return whole


def _state_size(trial: Trial, outcome: Outcome, whole: bool) -> float:
    """Of the group that has most, by its matrices if there are any. On flat parts, only whole tensors count."""
    params, sizes = [param for param in trial.params if param.dim() > 1] or trial.params, [0.0]
    for group in trial.optimizer.param_groups:
        if weights := {p: trial.weights[p] for p in set(params).intersection(group["params"])}:
            state = [(each, w) for p, w in weights.items() for each in tensors_in([e.get(p) for e in outcome.entries])]
            if whole:
                sizes.append(sum(each.nbytes for each, _ in state) / sum(w.nbytes for w in weights.values()))
            else:
                sizes.append(sum(each.shape == w.shape for each, w in state) / len(weights))
    return max(sizes)


def _has_flat_state(outcome: Outcome) -> bool:
    """A checkpoint can't join the parts of tensors that lie inside a list, an object or a wrapped optimizer."""
    own, *wrapped = outcome.entries
    nested = [value for entry in own.values() for value in entry.values() if not is_plain(value)]
    return not any(each.dim() for each in tensors_in([nested, [list(each.values()) for each in wrapped]]))


def made_state(optimizer: Optimizer, device: torch.device) -> set[tuple[str, torch.dtype, bool]]:
    """The keys of the tensors that it keeps for fp32 weights, each with its dtype, and whether it is one number."""
    for trial in trials(optimizer, device, [SMALL], keeps_places=not known_class(optimizer), widens=True):
        with contextlib.suppress(Exception), _NoCollectives():
            entries = [entry for each in trial.run(None).entries for entry in each.values()]
            items = [item for entry in entries for item in entry.items() if isinstance(item[1], Tensor)]
            return {(key, value.dtype, value.numel() == 1) for key, value in items}
    return set()


def _needs_arguments(optimizer: Optimizer) -> bool:
    try:
        inspect.signature(unhooked_step(optimizer)).bind(optimizer)
    except TypeError:
        return True
    return False


def needs_closure(optimizer: Optimizer, device: torch.device) -> bool:
    """Whether step(closure) does more than call the closure first, as SAM does, or one that steers by the loss."""

    def run(trial: Trial, passes_closure: bool) -> Outcome | None:
        def closure() -> Tensor:
            for param in trial.params:
                param.grad = param.detach().sin()
            return trial.params[0].detach().abs().square().mean() / 1000

        def step() -> None:
            closure()
            unhooked_step(optimizer)(optimizer, **({"closure": closure} if passes_closure else {}))

        with contextlib.suppress(Exception):
            return trial.run(step)
        return None

    for trial in trials(optimizer, device, [SMALL], keeps_places=False):
        if given := run(trial, True):
            without = run(trial, False)
            return not without or trial.differ(
                without, given._replace(numbers=without.numbers), trial.params, _uncut, 0
            )
    return False


class _Communicates(Exception):
    pass


class _NoCollectives(extras.TorchDispatchMode):
    """Stops an optimizer before it communicates. Ranks may try different things, or not try at all."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in op.namespace:
            raise _Communicates(op.overloadpacket.__name__.strip("_"))
        return op(*args, **(kwargs or {}))


def refusal_of_closure(optimizer: Optimizer) -> str:
    inner = [f"optimizer.{key}" for key, value in vars(optimizer).items() if isinstance(value, Optimizer)]
    remedy = "Make those passes in the training loop, around an optimizer that needs no closure."
    if inner:
        remedy = f"Pass the optimizer that it wraps, {inner[0]}, to prepare() in its place, and go on calling this one."
    return (
        f"{type(optimizer).__name__}'s step() runs the closure itself, or steers by its loss, but a prepared "
        f"optimizer's closure runs once, before the step. {remedy}"
    )


def refusal_of_coupling(name: str) -> str:
    return (
        f"{name} couples parameters: its step() gives other results when it gets only some of them, as a rank does at "
        "stages 1 to 3. So does one that draws random numbers, or keeps views of the weights. Use zero_stage=0 "
        "(without offload_optimizer). To clip a global norm, call deepcompile.clip_grad_norm_() before step()."
    )


def _refusal_of_declaration(name: str) -> str:
    return (
        f"{name} was declared elementwise, but its step() fails or gives other weights on a flat part of the "
        "parameters. Leave out elementwise=True."
    )


def _refusal_of_offload(name: str) -> str:
    return (
        f"{name} keeps a count or a log that would advance each time, when its step() is called once for each bucket, "
        "as offloading does. Use offload_optimizer=False."
    )


def _refusal_of_untried(name: str, failure: str) -> str:
    return (
        f"{name}'s step() fails on small trial weights ({failure}), so nothing shows that it treats each parameter "
        "on its own. If it needs the true shapes, use zero_stage=0 (without offload_optimizer)."
    )
