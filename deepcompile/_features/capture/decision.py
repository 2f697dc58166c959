"""Decides with the other ranks whether a call replays, records or runs plainly. Nothing here needs CUDA."""

import atexit
import functools
import itertools
import warnings
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar

import torch

from ... import _hooks
from ..._torch import extras
from ..._zero.runtime import step_purpose
from . import cuda, observed
from .facts import Facts
from .nested import Nested
from .observed import Obstacle
from .recording import Recording
from .rehearsal import STEP_OUTSIDE, Rehearsal
from .workload import Situation, Workload

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

MOST_GRAPHS = 8
_VOTE_SIZE = MOST_GRAPHS + 2  # the size of Objections, in csrc/compile/schedule/coordinator.h
_STALE_AFTER = 100  # calls without a replay, after which a graph gives its place to a new one
_MOST_FAILURES = 3  # of recordings; each runs the function's Python once more than the user asked for
_MOST_SITUATIONS = 64
_WARN_AFTER = 30  # plain runs in a row until a warning
_WARMING_UP = "it is warming up"
_OTHER_RANK = "another rank can't replay the same graph"


def capture(fn: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Returns a function with `fn`'s results, which replays it as a CUDA graph where it can. Each call is collective.

    `fn` holds a whole step, or one forward and backward. Its other Python code doesn't run on a replay.
    """
    captured = CapturedFunction(fn)

    @functools.wraps(fn, updated=())
    def step(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return captured.call(args, kwargs)

    return step


@dataclass
class _History:
    """What is known of calls with one set of facts."""

    calls: int = 0
    reason: str | None = _WARMING_UP  # None once a rehearsal has found nothing in the way
    launches: int = 0  # the most of Adam's kernel that the latest rehearsal's steps could make
    has_failed: bool = False  # this rank has tried to record it

    @property
    def wants_rehearsal(self) -> bool:
        """Whether to rehearse this call. An obstacle may pass, as when a cache fills, so we retry ever more rarely."""
        is_due = self.calls > 1 and (self.calls < 8 or self.calls.bit_count() == 1)
        return is_due and self.reason is not None and not self.has_failed


class CapturedFunction:
    """Runs calls with new facts plainly, then rehearses one, records the next, and replays the rest."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._workload = Workload(function)
        self._recorder: cuda.Recorder | None = None
        self._histories: dict[Facts, _History] = {}  # the least recent first
        self._recordings: list[Recording | None] = [None] * MOST_GRAPHS
        self._idle = [0] * MOST_GRAPHS  # calls since each was last replayed
        self._failures: list[str] = []  # of this rank's own recordings
        self._plain_in_a_row = 0
        self._last_obstacle: str | None = None  # what the latest rehearsal found
        self._head_starts = 0  # calls to come that count as repeats: their facts may be new only as more is watched
        self._reasons_told: set[str] = set()
        self._warned: set[str] = set()

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        workload = self._workload
        if _hooks.observer is not None or torch.compiler.is_compiling():
            return workload.function(*args, **kwargs)
        if reason := self._reason_on_all_ranks():
            return self._run(args, kwargs, reason)
        assert self._recorder
        situation = workload.situation(Nested((args, kwargs)))
        situation.obstacle = self._recorder.obstacle or situation.obstacle
        known, reason = self._count_call(situation)
        index, reason = self._choose(situation, known, reason)
        if index is not None:
            return self._replay(index, situation)
        # A function that changes its own facts never meets them again. Two rehearsals in a row then give the warning.
        is_due = known.wants_rehearsal or (known.calls == 1 and self._plain_in_a_row in (4, 5))
        if not is_due or situation.obstacle or not situation.is_plain:
            del situation  # it holds gradients that the function may free
            return self._run(args, kwargs, reason)
        for snapshot in situation.snapshots:
            snapshot.release_tensors()
        rehearsal = Rehearsal(workload, situation, self._recorder)
        with rehearsal.tracing_calls():
            result = self._run(args, kwargs, reason, rehearsal.call)
        known.reason = wait = rehearsal.reason_to_wait()
        known.launches = sum(len(group["params"]) for each in rehearsal.call.optimizers for group in each.param_groups)
        try:
            rehearsal.check(result)
            self._last_obstacle = None
        except Obstacle as obstacle:
            if str(obstacle) == self._last_obstacle and not any(self._recordings):  # one that is seen once may pass
                self._warn(str(obstacle))
            known.reason = self._last_obstacle = str(obstacle)
        if workload.variables.learn(rehearsal.calls) and not wait:
            self._head_starts = 2  # micro-batches with and without gradients take turns
        return result

    def _reason_on_all_ranks(self) -> str | None:
        """A reason for a plain run that holds on every rank, so that they need no vote."""
        states = self._workload.states
        if not states:
            return "it trains no model of deepcompile's" if self._plain_in_a_row else _WARMING_UP
        if any(state.config.debug for state in states):
            return "debug mode is on"
        if any(state.is_split for state in states):
            return "its model has DTensor parameters"
        if len({state.ranks.coordinator for state in states if state.ranks.size > 1}) > 1:
            return "its models are on different groups of ranks. Capture a function for each."
        self._recorder = self._recorder or cuda.recorder_for(states[0].device)
        return None if self._recorder else "the model is not on a GPU"

    def _count_call(self, situation: Situation) -> tuple[_History, str | None]:
        """Counts the call. Returns the history of its facts, and any reason why this rank can't record it."""
        latest = next(reversed(self._histories), None)
        known = self._histories.pop(situation.facts, None) or _History()
        self._histories[situation.facts] = known
        known.calls += 1
        if latest is None or self._head_starts or latest.keys() < situation.facts.keys():
            known.calls = max(known.calls, 2)  # more is watched than in the last call, which may have been just alike
        self._head_starts = max(self._head_starts - 1, 0)
        if len(self._histories) > _MOST_SITUATIONS:
            del self._histories[next(iter(self._histories))]
        if situation.obstacle:
            self._warn(situation.obstacle)
            return known, situation.obstacle
        if len(self._failures) >= _MOST_FAILURES:
            return known, self._failures[-1]
        if known.calls == 1 and latest is not None:
            if self._last_obstacle in self._reasons_told:  # it explains the change better
                return known, self._last_obstacle
            name = next(latest.differences(situation.facts), "something")
            is_setting = name.startswith("the optimizer's") and "(group" in name
            remedy = f", and only Adam and AdamW follow that. {STEP_OUTSIDE}" if is_setting else ""
            return known, f"{name} has changed{remedy}"
        if known.reason is None and not all(state.runtime.is_settled for state in self._workload.states):
            return known, "the plan of collectives is changing"
        return known, known.reason

    def _choose(self, situation: Situation, known: _History, reason: str | None) -> tuple[int | None, str]:
        """Agrees with the other ranks on a graph to replay, recording it if need be, or gives the reason for none."""
        if not (is_plain := situation.is_plain):
            reason = "it was called inside gathered() or a backward, or after .grad was assigned or unevenly edited"
        unfit = [not (is_plain and each and each.facts.equals(situation.facts)) for each in self._recordings]
        # Ranks with different rates run plainly, and the step then names the mismatch.
        rates = [step_purpose(optimizer) for optimizer in self._workload.optimizers]
        # Ranks may be in different functions, whose graphs were never recorded together.
        graphs = [each and (each.number, idle) for each, idle in zip(self._recordings, self._idle, strict=True)]
        *unfit, someone_cannot, disagree = self._vote(
            f"a call with {rates} and {graphs}", [*unfit, bool(reason), False]
        )
        if disagree:
            return None, reason or _OTHER_RANK
        self._idle = [calls + 1 for calls in self._idle]
        if not all(unfit):
            return unfit.index(False), ""
        if someone_cannot:
            return None, reason or _OTHER_RANK
        free = [index for index, each in enumerate(self._recordings) if not each or self._idle[index] > _STALE_AFTER]
        if not free:
            return None, f"it has {MOST_GRAPHS} graphs in use already. Pad the batches to fewer shapes."
        if failure := self._record(free[0], situation, known):
            known.reason, known.calls = failure, max(known.calls, 8)  # so the next try is not soon
            self._warn(failure)
            return None, failure
        return free[0], ""

    def _record(self, index: int, situation: Situation, known: _History) -> str | None:
        """Records the call as graph `index`. If that fails on any rank, all drop it and return the reason."""
        assert self._recorder
        self.discard(index)
        _with_graphs.add(self)
        extras.before_groups_end(_discard_all)
        failure, recording = None, None
        try:
            self._recordings[index] = recording = Recording(self._workload, situation, self._recorder, known.launches)
        except Obstacle as obstacle:
            failure, known.has_failed = str(obstacle), True
            self._failures.append(failure)
        objections = self._vote(f"a recording of {recording and recording.unsent_digest}", [not recording] * _VOTE_SIZE)
        if recording and not any(objections):
            recording.number = next(_graph_numbers.setdefault(self._workload.coordinators[0], itertools.count()))
            if names := ", ".join(sorted(self._workload.counters)):
                self._warn_once(f"replays of a captured function won't change {names}. Count outside it.")
            return None
        self.discard(index)
        return failure or "another rank could not record it, or takes another path through the model"

    def _replay(self, index: int, situation: Situation) -> Any:
        recording, first = self._recordings[index], self._workload.states[0]
        assert recording
        result = recording.replay(situation)
        for state in self._workload.states:
            observed.outcomes_of(state)["replayed"] += 1
        # NCCL's watchdog can't see into a graph. It can time this out, if a rank dies during the replay.
        first.ranks.collectives.sum(torch.zeros(1, device=first.device), "the end of a replay")
        self._idle[index] = self._plain_in_a_row = 0
        return result

    def _run(self, args: Any, kwargs: Any, reason: str, call: observed.CallObserver | None = None) -> Any:
        with self._workload.observing(call or observed.CallObserver()):
            result = self._workload.function(*args, **kwargs)
        for state in self._workload.states:
            observed.outcomes_of(state)[reason] += 1
        self._plain_in_a_row += 1
        is_on_gpu = self._recorder or (not self._workload.states and torch.cuda.is_initialized())
        if self._plain_in_a_row == _WARN_AFTER and is_on_gpu and not self._reasons_told:
            if reason.endswith("has changed"):
                reason += ". Pass what changes as a tensor on the GPU, or leave it out"
            self._warn(reason)
        return result

    def _vote(self, purpose: str, objections: list[bool]) -> list[bool]:
        """Returns which objections any rank has: all of them if the ranks give different purposes. Collective."""
        name = getattr(self._workload.function, "__qualname__", "a function")
        return list(map(bool, self._workload.coordinators[0].vote(f"capture({name}): {purpose}", objections)))

    def discard(self, index: int) -> None:
        recording, self._recordings[index] = self._recordings[index], None
        if recording and self._recorder:
            self._recorder.discard(recording.graph)

    def _warn(self, reason: str) -> None:
        self._reasons_told.add(reason)
        self._warn_once(f"a captured function runs plainly, because {reason.rstrip('.')}.")

    def _warn_once(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            warnings.warn(text, stacklevel=1)


_graph_numbers: weakref.WeakKeyDictionary[Any, Iterator[int]] = weakref.WeakKeyDictionary()  # by coordinator
_with_graphs: weakref.WeakSet[CapturedFunction] = weakref.WeakSet()


@atexit.register
def _discard_all() -> None:
    """Ends every graph. NCCL can't shut down while one holds a collective of its own."""
    for captured, index in itertools.product(_with_graphs, range(MOST_GRAPHS)):
        captured.discard(index)
