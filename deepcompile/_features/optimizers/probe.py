"""Decides by trials how an optimizer runs on shards, and checks before each step that this is still right."""

import copy
import inspect
import itertools
import math
from dataclasses import dataclass

import torch
from torch import Tensor, optim
from torch.optim import Optimizer

from ... import _hooks
from ..._zero.config import Config
from ..._zero.step.optimizers import ELEMENTWISE, unhooked_step
from .anatomy import known_class
from .entries import is_plain, tensors_in
from .trial import LARGE, SMALL, STEPS, Communicates, Outcome, Step, Trial, first_to_run, grouped, trials

_UNSUPPORTED = {optim.LBFGS: "it steers by each rank's own loss", optim.SparseAdam: "reduced gradients are dense"}
_LOUD, _MILD = 1e15, 30.0  # factors on gradients; the first passes any threshold, such as a clip's, but may overflow
_ROUNDED = 0.05  # a share of an update: a batch of 16-bit products rounds otherwise in a smaller batch
_USUAL_STATE = 2  # where no trial tells

STAGE_0 = "zero_stage=0 (without offload_optimizer)"
COUPLES = (
    "{} couples parameters: its step() gives other results when it gets only some of them, as a rank does at stages 1 "
    f"to 3. So does one that draws random numbers, or keeps views of the weights. Use {STAGE_0}. To clip a global "
    "norm, call deepcompile.clip_grad_norm_() before step()."
)
_COMMUNICATES = (
    "{}'s step() communicates between ranks ({}), but at stages 1 to 3 each rank's gets other tensors. Use "
    f"{STAGE_0}. Or use its single-device version, whose work prepare() divides among the ranks; if that stacks the "
    "parameters of a group, give each parameter a group of its own."
)
_JOINS_STATE = (
    "{} keeps the state of several parameters together, as one does that stacks a group, but at stages 1 to 3 they "
    f"are updated on different ranks. Give each parameter a group of its own, or use {STAGE_0}."
)
_NOT_ELEMENTWISE = (
    "{} was declared elementwise, but its step() fails or gives other weights on a flat part of the parameters. Leave "
    "out elementwise=True."
)
_ONLY_ELEMENTWISE = (
    "{}'s step() fails or differs on a rank that updates only some of the parameters, though it treats each element on "
    "its own. Pass elementwise=True to prepare()."
)
_COUNTS_CALLS = (
    "{} keeps a count or a log that would advance each time, when its step() is called once for each bucket, as "
    "offloading does. Use offload_optimizer=False."
)
_UNTRIED = (
    "{}'s step() fails on small trial weights ({!r}), so nothing shows that it treats each parameter on its own. If it "
    f"needs the true shapes, use {STAGE_0}."
)


@dataclass(frozen=True)
class Needs:
    """What an optimizer needs to run right on shards."""

    state_size: float  # elements of state for each weight
    whole: bool = False  # it gets owners, and then:
    at_once: bool = False  # a rank must call step() only once, on all that it owns
    keeps_places: bool = True  # empty tensors may stand in its groups for those that a call leaves out


def refuse_unsupported(optimizer: Optimizer) -> None:
    for kind, reason in _UNSUPPORTED.items():
        if isinstance(optimizer, kind):
            raise ValueError(f"{type(optimizer).__name__} is not supported, because {reason}. Use another optimizer.")


def probe(
    optimizer: Optimizer,
    config: Config,
    device: torch.device,
    world_size: int,
    elementwise: bool = False,
    offloads: bool = False,
) -> Needs:
    """Finds what the optimizer needs, and raises unless it suits the stage."""
    refuse_unsupported(optimizer)
    if (known := known_class(optimizer)) in (optim.Adam, optim.AdamW):
        return Needs(2 + any(group["amsgrad"] for group in optimizer.param_groups))
    if known or not config.shards_state:
        whole = config.shards_state and known not in ELEMENTWISE
        return Needs(_state_size(first_to_run(optimizer, device, LARGE, not known), whole), whole)
    # The kernels of bitsandbytes end the process on an empty part.
    is_bitsandbytes = any(cls.__module__.startswith("bitsandbytes.") for cls in type(optimizer).__mro__)
    return _judge(optimizer, device, elementwise and not is_bitsandbytes, offloads, not offloads and world_size == 1)


def _judge(optimizer: Optimizer, device: torch.device, declared: bool, offloads: bool, is_alone: bool) -> Needs:
    """Finds the cheapest way in which a rank does as one process does. `declared` is prepare()'s `elementwise`."""
    name = type(optimizer).__name__
    tried = [first_to_run(optimizer, device, LARGE, keeps_places, declared) for keeps_places in (True, False)]
    for failure in (each.failure for each in tried if isinstance(each.failure, Communicates)):
        raise ValueError(_COMMUNICATES.format(name, failure))
    if not (ran := [each for each in tried if each.outcome]):
        if refusal := refusal_of_closure(optimizer, device):
            raise ValueError(refusal)
        if is_alone or _needs_arguments(optimizer):  # which its first step will bring to the trial
            return Needs(_USUAL_STATE, whole=is_alone or not declared, at_once=not offloads)
        raise ValueError(_UNTRIED.format(name, tried[-1].failure))

    trial = ran[0]
    is_flat = _has_flat_state(trial)

    def suits_parts(rounds: bool) -> bool:
        return trial.lender.keeps_places and _agrees(trial, parts=True, rounds=rounds)

    if declared and not suits_parts(rounds=False):
        _judge(optimizer, device, False, offloads, is_alone)  # raises if it would be refused without the declaration
        raise ValueError(_NOT_ELEMENTWISE.format(name))
    if declared and is_flat:
        if offloads and not suits_parts(rounds=True):
            raise ValueError(_COUNTS_CALLS.format(name))
        return Needs(_state_size(trial, whole=False))
    joins_state = False
    for at_once, each in itertools.product((False, True), ran):
        if _agrees(each, parts=False, rounds=not at_once) and not (joins_state := _joins_state(each)):
            if at_once and offloads:
                raise ValueError(_COUNTS_CALLS.format(name))
            return Needs(_state_size(trial, whole=True), True, at_once, each.lender.keeps_places)
    if is_alone:  # the one owner gets all in one call, as in eager
        return Needs(_state_size(trial, whole=True), whole=True, at_once=True)
    if is_flat and suits_parts(rounds=offloads):
        raise ValueError(_ONLY_ELEMENTWISE.format(name))
    raise ValueError((_JOINS_STATE if joins_state else COUPLES).format(name))


def _agrees(trial: Trial, parts: bool, rounds: bool) -> bool:
    """Whether a rank does as one process does, whatever the gradients that it lacks, and also if it owns nothing."""
    for side in (side for side in (0, 1) if trial.sides[side]):
        wholes = [trial.outcome, *(trial.run(loud=(1 - side, factor)) for factor in (_MILD, _LOUD, math.nan))]
        if not trial.rank_matches(list(filter(None, wholes)), side, parts, rounds):
            return False
    idle = trial.outcome if parts else trial.run(calls=[[]])
    return bool(idle and trial.outcome and idle.numbers == trial.outcome.numbers)


def _joins_state(trial: Trial) -> bool:
    """Whether a rank can't go on from the state that one process has left, as it must after a load."""
    whole = (warm := copy.copy(trial)).warm_up() and warm.run()
    return bool(whole and not all(warm.rank_matches([whole], side, False, False) for side in (0, 1)))


class Guard:
    """Repeats the trial before each step, since a setting, a global or a count may switch coupling on at any time."""

    def __init__(self, optimizer: Optimizer, device: torch.device, needs: Needs) -> None:
        self._device, self._needs, self._trained, self._steps = device, needs, _trained(optimizer), 0
        # Made now, while the state is whole and the optimizer starts as it was built to.
        self._trials = self._new_trials(optimizer)
        self._prefer(next(filter(Trial.warm_up, self._trials), None))

    def _new_trials(self, optimizer: Optimizer) -> list[Trial]:
        return list(trials(optimizer, self._device, [SMALL, LARGE], self._needs.keeps_places, not self._needs.whole))

    def _prefer(self, trial: Trial | None) -> None:
        self._trials.sort(key=lambda each: each is not trial)

    def objection(self, optimizer: Optimizer, step: Step) -> str | None:
        """Why `step` must not run on this rank's share, if so."""
        if _hooks.is_recording() or (_hooks.observer and self._trials[0].lender.device.type != "cpu"):
            return None  # a captured call may not wait for the device
        if self._trained != (trained := _trained(optimizer)):
            self._trained, self._trials = trained, [*self._new_trials(optimizer), self._trials[0]]
        name, parts = type(optimizer).__name__, not self._needs.whole
        self._steps += 1
        # Two steps show what one leaves for the next, unless the optimizer has come to its last.
        ways = (STEPS[1:], _LOUD), (STEPS[1:], _MILD), (STEPS[1:2], _MILD)
        for trial, (steps, factor) in itertools.product(self._trials, ways):
            side = self._steps % 2 if trial.sides[1] else 0
            if trial.warm_up(step) and (whole := trial.run(step, steps, loud=(1 - side, factor))):
                self._prefer(trial)
                if trial.rank_matches([whole], side, parts, False, step, steps):
                    return None
                # On whole tensors, rounding explains a small difference if the other side's gradients have no effect.
                quiet = trial.run(step, steps)
                is_deaf = quiet and not trial.differ(whole, quiet, trial.sides[side])
                if is_deaf and trial.rank_matches([whole], side, False, False, step, steps, _ROUNDED):
                    return _NOT_ELEMENTWISE.format(name) if parts else None
                return COUPLES.format(name)
        return _UNTRIED.format(name, self._trials[0].failure)


def _trained(optimizer: Optimizer) -> list[list[int]]:
    return [[id(param) for param in params if param.requires_grad] for params in grouped(optimizer)]


def _state_size(trial: Trial, whole: bool) -> float:
    """Elements of state for each weight of the fullest group's matrices. On flat parts, only whole tensors count."""
    if not (outcome := trial.outcome):
        return _USUAL_STATE
    params, sizes = [param for param in trial.params if param.dim() > 1] or trial.params, [0.0]
    for group in trial.optimizer.param_groups:
        if weights := {p: trial.weights[p] for p in set(params).intersection(group["params"])}:
            state = [(each, w) for p, w in weights.items() for each in tensors_in([e.get(p) for e in outcome.entries])]
            if whole:
                sizes.append(sum(each.nbytes for each, _ in state) / sum(w.nbytes for w in weights.values()))
            else:
                sizes.append(sum(each.shape == w.shape for each, w in state) / len(weights))
    return max(sizes)


def _has_flat_state(trial: Trial) -> bool:
    """Whether its state can be saved in parts: no tensor lies inside a list, an object or a wrapped optimizer."""
    own, *wrapped = trial.outcome.entries if trial.outcome else [{}]
    nested = [value for entry in own.values() for value in entry.values() if not is_plain(value)]
    return not any(each.dim() for each in tensors_in([nested, [list(each.values()) for each in wrapped]]))


def made_state(optimizer: Optimizer, device: torch.device) -> set[tuple[str, torch.dtype, bool]]:
    """The keys of the tensors that it keeps for fp32 weights, each with its dtype, and whether it is one number."""
    outcome = first_to_run(optimizer, device, SMALL, not known_class(optimizer), widens=True).outcome
    items = [item for each in outcome.entries for entry in each.values() for item in entry.items()] if outcome else []
    return {(key, value.dtype, value.numel() == 1) for key, value in items if isinstance(value, Tensor)}


def _needs_arguments(optimizer: Optimizer) -> bool:
    _, *arguments = inspect.signature(unhooked_step(optimizer)).parameters.values()
    return any(each.default is each.empty and not str(each).startswith("*") for each in arguments)


def refusal_of_closure(optimizer: Optimizer, device: torch.device) -> str | None:
    """The error for a step(closure) that does more than call the closure first, as SAM's does, or uses its loss."""

    def run(trial: Trial, passes_closure: bool) -> Outcome | None:
        def closure() -> Tensor:
            for param in trial.params:
                param.grad = param.detach().sin()
            return trial.params[0].detach().abs().square().mean() / 1000

        keywords = {"closure": closure} if passes_closure else {}
        return trial.run(lambda: (closure(), unhooked_step(optimizer)(optimizer, **keywords)))

    for trial in trials(optimizer, device, [SMALL], keeps_places=False):
        if given := run(trial, True):
            without = run(trial, False)
            if without and not trial.differ(without, given._replace(numbers=without.numbers), trial.params, 0):
                return None
            remedy = "Make those passes in the training loop, around an optimizer that needs no closure"
            for key in (key for key, value in vars(optimizer).items() if isinstance(value, Optimizer)):
                remedy = f"Pass the optimizer that it wraps, optimizer.{key}, to prepare(), and go on calling this one"
            return (
                f"{type(optimizer).__name__}'s step() runs the closure itself, or steers by its loss, but a prepared "
                f"optimizer's closure runs once, before the step. {remedy}."
            )
    return None
