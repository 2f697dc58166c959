"""Keeps one model within its memory budget.

1. Before each graph, a rank refuses a forward that can't fit, and has a LevelChooser choose the call's level.
   If even the leanest levels don't fit, it sheds: all ranks go back to the leanest plan.
2. When backward starts, the Ledger remembers the forward, if that was larger than any before.
3. At the step, the ranks agree on a new plan if any of them has learnt something.

The first step runs the leanest plan and levels. Graphs don't know the plan, so a new one needs no recompile.
"""

import warnings
import weakref
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ... import _hooks
from ..._torch import compat
from ..._zero.state import ModelState
from . import allocator
from .calls import Call, Speed
from .gather_cost import measure_gathers
from .ledger import Entry, Ledger
from .levels import LevelChooser
from .memory import MemoryModel, MemoryPlan
from .sizes import format_size, parse_size
from .spending import GatherCost, Purchases

planners: "weakref.WeakKeyDictionary[ModelState, Planner]" = weakref.WeakKeyDictionary()  # of models with a budget

_AUTO_SHARE = 0.9  # of a device's memory; the rest is for fragmentation
_GROWTH = 1 / 16  # between the checks of a new forward; less than that rest, so that a refusal comes in time


class Planner(_hooks.Feature):
    def __init__(self, state: ModelState, model: MemoryModel) -> None:
        self._state, device = weakref.proxy(state), state.device
        self.model, self.plan = model, model.leanest()
        self.ledger = Ledger()
        self._misses = allocator.Misses(self._state, self.ledger)
        self.cost: GatherCost | None = None  # known from the end of the first step
        self._unstepped: deque[list[Entry]] = deque(maxlen=64)  # forwards since the last step
        self._stepped: list[list[Entry]] = []  # those of that step
        self._speed = Speed.of(device.type)
        self._gathers: dict[int, int] = {}  # by bucket, in the first step
        self._usual: LevelChooser | None = None  # for the largest forward so far
        self._chooser: LevelChooser | None = None  # for the one that is running
        self._is_outdated, self._in_own_forward, self._has_shed = True, False, False
        self._checked = 0, 0  # the place and the bytes of activations at the latest check of a forward
        self._backwards_a_step = 0
        self._ran_last = True  # a discarded model may long await the garbage collector, and must refuse nothing
        budget = model.options.memory_budget or "auto"
        own = int(_AUTO_SHARE * allocator.capacity(device)) if budget == "auto" else parse_size(budget)
        self.budget = -state.ranks.maximum([-own], "the memory budget")[0]
        model.require(self.budget, model.least(()), is_whole=False)

    def count_optimizers(self, model: MemoryModel) -> None:
        """Takes on a model with optimizers that came after prepare(), unless the budget can't hold their state."""
        model = replace(
            self.model, state_sizes=model.state_sizes, one_pass_step=model.one_pass_step, owners=model.owners
        )
        model.require(self.budget, model.least(self.ledger.largest), is_whole=bool(self.ledger.latest))
        self.model = model
        self._outdate()

    def _outdate(self) -> None:
        """The next forward shares out its room anew, and the next step agrees on another plan."""
        self._is_outdated, self._usual = True, None

    def _learn(self, **facts: Any) -> None:
        if any(getattr(self.model, name) != value for name, value in facts.items()):
            self.model = replace(self.model, **facts)
            self._outdate()

    # During a forward, on this rank alone.

    def before_graph(self, call: Call, params: int, is_own: bool) -> int:
        """Gives the call's level, or refuses it. Graphs of other models only count towards the next plan."""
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
            self._check([*(entry.call for entry in ledger.waiting), call], is_whole=not is_a_part)
        if self.cost is None:
            return 0
        if self._usual is None:
            self._chooser = self._usual = self._make_room(self.ledger.largest)
        if self._chooser is None or ledger.place == 1:  # a new forward
            self._chooser = self._usual
        if expected := self._chooser.revised(ledger, call):
            self._chooser = self._make_room(expected)
            return self._chooser.levels[ledger.place]
        return self._chooser.level(ledger, call)

    def after_graph(self, entry: Entry, node: Any) -> None:
        self.ledger.add(entry, node, weakref.WeakMethod(self._at_backward))

    def _before_passing(self, peak: int) -> None:
        """For a graph that keeps nothing until a later backward."""
        if compat.in_backward():
            if compat.saved_tensor_hooks():  # a checkpoint's second run, which its first has counted
                return
            self._learn(keeps_gradients=True)
        ledger, last = self.ledger, self.ledger.last
        if peak <= last.call.after:
            return
        call = replace(last.call, after=peak)
        # In the first step there is nothing to shed, so the start of backward can catch up.
        if ledger.is_new(ledger.place - 1, call) and (
            self.cost or compat.in_backward() or self._is_time_to_check(peak)
        ):
            calls = [*(entry.call for entry in ledger.waiting[:-1]), call]
            if self._ran_last:
                self._check(calls, is_whole=True)
            self.ledger.remember(calls)
            self._outdate()
            self._shed_for(calls)
        last.call = call

    def _begin_forward(self) -> None:
        runtime = self._state.runtime
        buckets = map(runtime.bucket, range(len(self.model.layout.buckets)))
        if runtime.backwards > self._state.backwards_at_step:
            sums_locally = self.model.sums_locally or any(each.local is not None for each in buckets)
            return self._learn(accumulates=True, sums_locally=sums_locally)
        if not self._unstepped and self._misses.before_step(self.model, self.plan):
            self._outdate()
        if not self.model.keeps_gradients:
            self._learn(keeps_gradients=any(each.local is not None or each.reduced is not None for each in buckets))

    def _is_time_to_check(self, peak: int) -> bool:
        """A check goes through the whole forward, so a long one gets another when its graphs or bytes have grown."""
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
        """While the device has room, a part of a forward may run on, so that the error can give the whole figure."""
        usage = self.model.least(calls)
        least = sum(usage.values())
        if least > self.budget and (is_whole or least > _AUTO_SHARE * allocator.capacity(self._state.device)):
            self._misses.was_refused = True
            self.model.require(self.budget, usage, is_whole)

    def _make_room(self, expected: Sequence[Call]) -> LevelChooser:
        self._shed_for(expected)
        return LevelChooser(self.model, expected, self.model.room(self.budget, self.plan), self._speed)

    def _shed_for(self, expected: Sequence[Call]) -> None:
        """Goes back to the leanest plan, if recomputing can't make enough room."""
        lean = self.model.leanest()
        if self.plan == lean or _hooks.is_recording():
            return
        if not self._in_own_forward or self._state.weights.is_inside_gathered():  # the other ranks might never answer
            return
        if sum(self.model.least(expected, self.plan).values()) > self.budget:
            if (lean.prefetch_bytes, lean.resident) != (self.plan.prefetch_bytes, self.plan.resident):
                self._state.runtime.ask_for_leaner_plan(lean.prefetch_bytes)
            self._move_state(lean)
            self._is_outdated = self._has_shed = True

    def _at_backward(self) -> None:
        entries = self.ledger.waiting
        calls = [entry.call for entry in entries]
        if any(self.ledger.is_new(place, call) for place, call in enumerate(calls)):
            if self._ran_last:
                self._check(calls, is_whole=True)
                self._warn_if_over(entries)
            self.ledger.remember(calls)
            self._outdate()
            self._misses.after_forward(entries)
        self.ledger.latest = entries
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
        self._backwards_a_step = max(backwards, 1)
        if backwards > 1:
            self._learn(accumulates=True)
        self._stepped = list(self._unstepped)
        self._unstepped.clear()
        self._learn(unseen=self._misses.after_step(self.model, self.plan, self._stepped))
        return self._is_outdated

    def meet(self) -> None:
        """Agrees on the plan that the fullest of the ranks can afford. Collective."""
        state, model = self._state, self.model
        if self.cost is None:
            self.cost = measure_gathers(state) if state.config.shards_weights else GatherCost()
            counts = [state.runtime.bucket(index).gathers for index in range(len(state.layout.buckets))]
            self._gathers = dict(enumerate(state.ranks.maximum(counts, "a memory plan")))
        # The plan allows for the largest call in each place, but only a forward that has run can be refused.
        forwards = map(self.ledger.calls_of, [[], *self._stepped])
        usage = max(map(model.least, forwards), key=lambda each: sum(each.values()))
        purchases = Purchases(model, self._gathers, self.cost)
        count = purchases.affordable(self.budget, model.calls(self.ledger.largest), self._speed, self._backwards_a_step)
        least, fewest, has_shed = state.ranks.maximum([sum(usage.values()), -count, self._has_shed], "a memory plan")
        model.require(self.budget, usage | {"more on another rank": least - sum(usage.values())})
        plan = purchases.plan(-fewest)
        if has_shed or (plan.prefetch_bytes, plan.resident) != (self.plan.prefetch_bytes, self.plan.resident):
            state.runtime.set_memory_plan(plan.prefetch_bytes, sorted(plan.resident))
        self._move_state(plan)
        self._is_outdated = self._has_shed = False

    def _move_state(self, plan: MemoryPlan) -> None:
        leaving, arriving = plan.offloaded - self.plan.offloaded, self.plan.offloaded - plan.offloaded
        self.plan, self._state.weights.placement.away, self._usual = plan, set(plan.offloaded), None
        for bucket in [*leaving, *arriving]:
            for optimizer in self._state.optimizers:
                optimizer.relocate(bucket)
