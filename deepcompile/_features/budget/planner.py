"""Keeps one model within its memory budget, and spends that on the fastest plan.

1. Before each graph, a rank refuses a forward that can't fit, and has a LevelChooser choose the call's level.
   If even the leanest levels don't fit, it falls back to the leanest plan, and takes the other ranks along.
   What exceeds the room is parked, if it may be.
2. When backward starts, the Ledger remembers the forward, if that was larger than any before.
3. At the step, if any rank has learnt something, the fullest one searches for a plan, and all take it.

The first step runs the leanest plan and levels. Graphs don't know the plan, so a new one needs no recompile.
"""

import warnings
import weakref
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from ... import _hooks
from ..._torch import compat, extras
from ..._zero.state import ModelState
from ..offload.activations import Parker
from ..offload.optimizer_state import Offload
from . import allocator
from .calls import Activations, Call, pass_seconds
from .costs import Costs
from .ledger import Entry, Ledger, LevelChooser
from .memory import MemoryModel, MemoryPlan
from .search import Search
from .simulation import Job
from .sizes import format_size

planners: "weakref.WeakKeyDictionary[ModelState, Planner]" = weakref.WeakKeyDictionary()  # of models with a budget

_MEETING = "a memory plan"
_GROWTH = 1 / 16  # between the checks of a new forward; less than a device has to spare, so refusals come in time


class Planner(_hooks.Feature):
    def __init__(self, state: ModelState, model: MemoryModel, costs: Costs) -> None:
        self._state, self.model, self._costs, self.budget = weakref.proxy(state), model, costs, costs.budget
        model.require(self.budget, model.least(()), (), is_whole=False)
        self.plan = self._leanest_that_fits((), MemoryPlan())
        if isinstance(placement := state.weights.placement, Offload):
            placement.away, placement.hosted = set(self.plan.offloaded), set(self.plan.hosted)
        self.parker = Parker(state.device) if model.options.offload_activations else None
        self._is_parking = False  # around the call that is running
        self.ledger, self.latest_plan = Ledger(), self.plan  # under which the ledger's latest forward ran
        self.job: Job | None = None  # what the latest plan was made for; None in the first step
        self._misses = allocator.Misses(self._state, self.ledger)
        self._unstepped: deque[list[Entry]] = deque(maxlen=64)  # forwards since the last step
        self._stepped: list[list[Entry]] = []  # those of that step
        self._speed = costs.speed
        self._micro_batches, self._no_sync = 1, False  # the most in a step so far, and whether no_sync() held them
        self._usual: LevelChooser | None = None  # for the largest forward so far
        self._chooser: LevelChooser | None = None  # for the one that is running
        self._is_outdated, self._in_own_forward, self._has_fallen_back = True, False, False
        self._checked = 0, 0  # the place and the bytes of activations at the latest check of a forward
        self._ran_last = True  # a discarded model may long await the garbage collector, and must refuse nothing

    def count_optimizers(self, model: MemoryModel) -> None:
        """Takes on a model with optimizers that came after prepare(), unless the budget can't hold their state."""
        model = replace(
            self.model, state_sizes=model.state_sizes, one_pass_step=model.one_pass_step, owners=model.owners
        )
        calls = self.ledger.largest
        model.require(self.budget, model.least(calls), calls, is_whole=bool(self.ledger.latest))
        self.model = model
        self._outdate()

    def _outdate(self) -> None:
        """Has the next forward share out its room anew, and the next step agree on another plan."""
        self._is_outdated, self._usual = True, None

    def _learn(self, **facts: Any) -> None:
        if any(getattr(self.model, name) != value for name, value in facts.items()):
            self.model = replace(self.model, **facts)
            self._outdate()

    # During a forward, on this rank alone.

    def before_graph(self, call: Call, params: int, is_own: bool) -> int:
        """Gives the call's level, or refuses it. Graphs of other models only count towards the next plan."""
        if (level := self._level(call, params, is_own)) or len(call.options) == 1:
            return level
        # A level in tiles saves as much as the next, so it is of use only to a call that lacks room itself.
        leanest, next_one = call.options[:2]
        return int(next_one.saved <= leanest.saved and self._excess(next_one) <= 0)

    def _excess(self, option: Activations) -> int:
        """By how much the next call would exceed the room, if all gradients stood beside it and nothing was parked."""
        usage = self.model.usage(self.plan)
        need = option.peak + usage["gradients"] + usage["buckets in flight"]
        need += max(self._misses.at_start - self.model.unseen, 0) if self.job is None else 0
        return self.ledger.held + need - self.model.room(self.budget, self.plan)

    def _level(self, call: Call, params: int, is_own: bool) -> int:
        self._ran_last = is_own if params else self._ran_last
        ledger = self.ledger
        has_begun = ledger.own > 0
        self._in_own_forward = is_own or (has_begun and not self._state.runtime.forward_has_ended)
        if not call.options[0].curve or compat.in_backward():
            self._before_passing(call.options[0].peak)
            return 0
        if is_own and not has_begun:
            self._begin_forward()
        if self._ran_last and ledger.is_new(ledger.place, call) and self._is_time_to_check(call.options[0].peak):
            is_a_part = 0 < params < len(self._state.params) / 2  # so more graphs will follow
            self._check(so_far := [*(entry.call for entry in ledger.waiting), call], is_whole=not is_a_part)
            if self.job is None:
                self._fall_back_for(so_far)
        if self.job is None:
            return 0
        if self._usual is None:
            self._chooser = self._usual = self._make_room(self.ledger.largest)
        if self._chooser is None or ledger.place == 1:  # a new forward
            self._chooser = self._usual
        if expected := self._chooser.revised(ledger, call):
            self._chooser = self._make_room(expected)
            return min(self._chooser.levels[ledger.place], self._chooser.level(ledger, call))
        return self._chooser.level(ledger, call)

    def make_way(self, call: Call, level: int) -> Parker | None:
        """Parks earlier calls' activations as far as this one needs that. Gives the parker, if its own may follow."""
        chooser, option, self._is_parking = self._chooser, call.options[level], False
        if not self.parker or not option.curve or compat.in_backward() or _hooks.is_recording():
            return None
        if self.job is None or chooser is None:  # nothing tells what will come, so nothing leaves before it must
            goals = self._excess(option), 0
        elif chooser.overflows:
            goals = chooser.to_park(self.ledger, call, level)
        else:
            return None
        self._is_parking = True
        self.parker.make_way(*goals, self.model.most_parked(self.plan))
        return self.parker

    def after_graph(self, entry: Entry, node: Any) -> None:
        if self.parker and self._is_parking:
            entry.gone = self.parker.gone
            if self.job:  # not in the first step: see _at_backward()
                self.parker.bring_back_at(node)
        self.ledger.add(entry, node, weakref.WeakMethod(self._at_backward))

    def _before_passing(self, peak: int) -> None:
        """Counts a graph that keeps nothing until a later backward."""
        if compat.in_backward():
            if compat.saved_tensor_hooks():  # a checkpoint's second run, which its first has counted
                return
            self._learn(keeps_gradients=True)
        ledger, last = self.ledger, self.ledger.last
        if peak <= last.call.after:
            return
        call = replace(last.call, after=peak)
        # In the first step, the start of backward can catch up.
        if ledger.is_new(ledger.place - 1, call) and (self.job or compat.in_backward() or self._is_time_to_check(peak)):
            calls = [*(entry.call for entry in ledger.waiting[:-1]), call]
            if self._ran_last:
                self._check(calls, is_whole=True)
            self.ledger.remember(calls)
            self._outdate()
            self._fall_back_for(calls)
        last.call = call

    def _begin_forward(self) -> None:
        runtime = self._state.runtime
        buckets = map(runtime.bucket, range(len(self.model.layout.buckets)))
        if runtime.backwards > self._state.backwards_at_step:
            return self._learn(
                accumulates=True, sums_locally=self._state.uses_no_sync and not self.model.config.shards_grads
            )
        if self.job is None and torch.is_autocast_enabled(self._state.device.type):
            self._speed = self._costs.autocast_speed
        if not self._unstepped and self._misses.before_step(self.model, self.plan):
            self._outdate()
        if not self.model.keeps_gradients:
            self._learn(keeps_gradients=any(each.local is not None or each.reduced is not None for each in buckets))

    def _is_time_to_check(self, peak: int) -> bool:
        """Whether the forward's graphs or bytes have grown enough for another check, which goes through them all."""
        place, need = self.ledger.place, self.ledger.held + peak
        last_place, last_need = self._checked
        if (
            place > 1 / _GROWTH
            and last_place <= place < (1 + _GROWTH) * last_place
            and need < (1 + _GROWTH) * last_need
        ):
            return False
        self._checked = place, need
        return True

    def _check(self, calls: Sequence[Call], is_whole: bool) -> None:
        """Refuses calls that can't fit. While the device has room a part may run on, so the error has the whole."""
        usage = self.model.least(calls)
        least = sum(usage.values())
        if least > self.budget and (is_whole or least > allocator.usable(self._state.device)):
            self._misses.was_refused = True
            self.model.require(self.budget, usage, calls, is_whole)

    def _make_room(self, expected: Sequence[Call]) -> LevelChooser:
        self._fall_back_for(expected)
        model, plan = self.model, self.plan
        return LevelChooser(model.calls(expected, plan.hosted), model.room(self.budget, plan), self._speed, plan.parked)

    def _fall_back_for(self, expected: Sequence[Call]) -> None:
        """Goes back to the leanest plan, if recomputing and the planned parking can't make enough room."""
        state, plan = self._state, self.plan
        if plan == self.model.leanest() or _hooks.is_recording():
            return
        if not self._in_own_forward or state.weights.is_inside_gathered():  # the other ranks might never answer
            return
        if sum(self.model.least(expected, plan, plan.parked).values()) > self.budget:
            if (lean := self._leanest_that_fits(expected, plan)) == plan:  # more parking will do
                return
            if not state.config.shards_weights:  # this forward doesn't talk to the other ranks
                lean = replace(lean, local=plan.local)
            elif state.is_split:  # they may be waiting for this one in a collective of the model's
                lean = replace(plan, offloaded=lean.offloaded)
            elif _agreed_part(lean) != _agreed_part(plan):
                state.runtime.ask_for_leaner_plan(lean.prefetch_bytes)
            self._take(lean)
            self._is_outdated = self._has_fallen_back = True

    def _leanest_that_fits(self, calls: Sequence[Call], present: MemoryPlan) -> MemoryPlan:
        """The leanest plan, but with no more on the host than at present, where that is allowed and fits."""
        lean, options = self.model.leanest(), self.model.options
        hosted = replace(lean, hosted=present.hosted) if options.offload_params == "auto" else lean
        both = replace(hosted, offloaded=present.offloaded) if options.offload_optimizer == "auto" else hosted
        return next((each for each in (both, hosted) if _total(self.model.least(calls, each)) <= self.budget), lean)

    def _at_backward(self) -> None:
        entries = self.ledger.waiting
        calls = [entry.call for entry in entries]
        if self.job is None:
            # Nothing comes back before it is needed. So this step peaks where later ones do, and shows what they lack.
            for entry in entries[1:]:  # the first belongs to every later forward too
                entry.gone = entries[-1].gone
        if any(self.ledger.is_new(place, call) for place, call in enumerate(calls)):
            if self._ran_last:
                self._check(calls, is_whole=True)
                self._warn_if_over(entries)
            self.ledger.remember(calls)
            self._outdate()
            self._misses.after_forward(entries)
        self.ledger.latest, self.latest_plan = entries, self.plan
        self._unstepped.append(entries)

    def _warn_if_over(self, entries: Sequence[Entry]) -> None:
        peak = sum(self.ledger.peak_of(entries, self.model, self.plan).values())
        if peak > self.budget and any(entry.level for entry in entries):
            warnings.warn(
                f"This step takes {format_size(peak)}, more than memory_budget: its forward ran more or larger graphs "
                "than its first ones foretold. Later steps make room for that. To avoid it, run such a batch first.",
                stacklevel=1,
            )

    # At a step.

    def wants_meeting(self) -> bool:
        """Learns from the step that is ending, and tells whether the plan is out of date."""
        if _hooks.is_recording():
            return False
        backwards = self._state.runtime.backwards - self._state.backwards_at_step
        if backwards > self._micro_batches or (backwards > 1 and self._state.uses_no_sync > self._no_sync):
            self._micro_batches, self._no_sync = max(backwards, self._micro_batches), self._state.uses_no_sync
            self._outdate()
            self._learn(accumulates=True)
        self._stepped = list(self._unstepped)
        self._unstepped.clear()
        self._learn(unseen=self._misses.after_step(self.model, self.plan, self._stepped))
        return self._is_outdated

    def meet(self) -> None:
        """Agrees on the plan that is best for the fullest of the ranks. Collective."""
        state, ranks, model, calls = self._state, self._state.ranks, self.model, self.ledger.largest
        # The plan allows for the largest call in each place, but only a forward that has run can be refused.
        usage = max(map(model.least, map(self.ledger.calls_of, [[], *self._stepped])), key=_total)
        gathers = [state.runtime.bucket(index).gathers for index in range(len(state.layout.buckets))]
        own = [_total(usage), _total(model.least(calls)), self._has_fallen_back, self._no_sync, self._micro_batches]
        least, most, has_fallen_back, no_sync, micro_batches, *gathers = ranks.maximum([*own, *gathers], _MEETING)
        model.require(self.budget, usage | {"more on another rank": least - _total(usage)}, calls)

        reads = self.job.reads if self.job else [min(-(-count // micro_batches), 2) for count in gathers]
        links, seconds = (self._costs.link, self._costs.far_link), pass_seconds(calls, self._speed)
        self.job = Job(
            model, self._speed, *links, *seconds, reads, micro_batches, bool(no_sync), self._costs.spare_host
        )
        (fullest,) = ranks.maximum([ranks.rank if own[1] == most else -1], _MEETING)
        plan = Search(self.job, calls, self.budget).best() if ranks.rank == fullest else MemoryPlan(in_flight=0)
        plan = MemoryPlan.from_integers(ranks.maximum(plan.as_integers(len(gathers)), _MEETING))
        if has_fallen_back or _agreed_part(plan) != _agreed_part(self.plan):
            state.runtime.set_memory_plan(plan.prefetch_bytes, sorted(plan.resident), sorted(plan.local))
        # Under capture(), weights that a step leaves gathered would lie elsewhere at each call, and prevent replays.
        state.gathers_early = () if _hooks.observer else self.job.gathered_early(plan)
        self._take(plan)
        self._is_outdated = self._has_fallen_back = False

    def _take(self, plan: MemoryPlan) -> None:
        """Does the part of a plan that needs no other rank."""
        moves = (plan.offloaded, plan.hosted) != (self.plan.offloaded, self.plan.hosted)
        self.plan, self._usual = plan, None
        self._state.runtime.set_reductions(plan.in_flight, plan.runs_on)
        if self.parker and (moves or not plan.parked):  # one use of the host's memory may need what another has left
            self.parker.release()
        if moves and isinstance(placement := self._state.weights.placement, Offload):
            placement.move(self._state, plan.offloaded, plan.hosted)
            extras.free_unused_pinned_memory(self._state.device)


def _agreed_part(plan: MemoryPlan) -> tuple[object, ...]:
    """What decides which collectives start, and so must be the same on all ranks."""
    return plan.prefetch_bytes, plan.resident, plan.local


def _total(usage: dict[str, int]) -> int:
    return sum(usage.values())
