"""Finds the plan whose simulated step is shortest, among those that fit a budget. It is pure."""

import bisect
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy

from .calls import PARKING_SHARE, Call, Calls
from .memory import MemoryPlan
from .simulation import Job, simulate

_GOLDEN = (math.sqrt(5) - 1) / 2  # the first n multiples of it lie evenly between 0 and 1, for any n
_ROOMS = 8  # for which levels are really chosen; the time for others is interpolated
_MOST_ROUNDS = 3
_PARKING_STEPS = 16
_WORTH_IT = 1.001  # a plan that takes more memory must be this much faster
_PINNING = 1.01  # and one that parks activations counts as this much slower
_PARKING_SECONDS = 1e-3  # that the host spends on each graph's saved tensors; with many small graphs it is the limit


class Choice(NamedTuple):
    """A plan, as how many buckets get each treatment."""

    resident: int = 0
    in_flight: int = 0  # reductions beyond the usual two; above zero they also run on into the next forward
    local: int = 0
    prefetched: int = 0  # beyond the usual one
    offloaded: int = 0
    parked: int = 0  # in steps, up to what the host's link could hide; a plan parks more if it must


class Search:
    """Improves one count at a time, until none gains. What a plan leaves of the budget goes to activations."""

    def __init__(self, job: Job, calls: Sequence[Call], budget: int) -> None:
        self._job, self._model, self._budget = job, job.model, budget
        layout, config, options, lean = job.model.layout, job.model.config, job.model.options, job.model.leanest()
        spread = {index: (place * _GOLDEN) % 1 for place, index in enumerate(job.order)}  # so the link is used evenly
        trainable = [index for index in job.order if layout.buckets[index].trainable]

        def spared(index: int) -> int:
            return job.reads[index] * job.micro_batches - layout.buckets[index].trainable

        gathered = [index for index in job.order if config.shards_weights and job.reads[index]]
        self._residents = sorted(gathered, key=lambda index: (-spared(index), spread[index]))
        sends_shards = config.shards_grads and layout.shards > 1
        self._locals = (
            sorted(trainable, key=spread.__getitem__) if job.no_sync and sends_shards and options.keeps_local else []
        )
        self._movable = sorted(lean.offloaded, key=self._model.offloaded_bytes)  # small ones need small staging buffers
        self._fixed_offload = options.offload_optimizer != "auto"
        in_flight = len(trainable) * sends_shards
        may_hide = min(PARKING_SHARE * job.forward * job.speed.host_bytes, job.spare_host)
        self._parking_step = int(may_hide / _PARKING_STEPS) if options.offload_activations else 0
        counts = len(self._residents), in_flight, len(self._locals), 2 * config.shards_weights, len(self._movable)
        self._most = Choice(*counts, parked=_PARKING_STEPS if self._parking_step else 0)
        self._hosted = self._least_hosting(calls)
        self._calls: Calls = job.model.calls(calls, self._hosted)
        self._least_room = self._calls.needs_from([0] * len(calls))[0]
        self._least_room_parking = functools.cache(self._room_beside)
        self._parking_seconds = _PARKING_SECONDS * job.micro_batches * sum(call.may_park for call in calls)
        self._host_limit = math.inf
        self._seconds = functools.cache(self._simulate)

    def plan(self, choice: Choice) -> MemoryPlan:
        plan = MemoryPlan(
            prefetch_bytes=self._model.layout.usual_bucket_bytes * (1 + choice.prefetched),
            resident=frozenset(self._residents[: choice.resident]),
            offloaded=frozenset(self._movable[: choice.offloaded]),
            local=frozenset(self._locals[: choice.local]),
            in_flight=2 + max(choice.in_flight - 1, 0),
            runs_on=choice.in_flight > 0 and self._job.micro_batches > 1,
            hosted=self._hosted,
        )
        if not (most := self._model.most_parked(plan)):
            return plan
        lacking = self._least_room - self._model.room(self._budget, plan)
        return replace(plan, parked=min(max(choice.parked * self._parking_step, lacking), most))

    def best(self) -> MemoryPlan:
        return self.plan(self._best)

    def seconds_of_best(self) -> float:
        return self._seconds(self._best)

    @functools.cached_property
    def _best(self) -> Choice:
        choice = self._least_offloading()
        self._host_limit = max(self._job.spare_host, sum(self._model.on_host(self.plan(choice)).values()))
        on_host = list(itertools.accumulate(map(self._model.offloaded_bytes, self._movable)))
        self._most = self._most._replace(offloaded=max(choice.offloaded, bisect.bisect(on_host, self._job.spare_host)))
        axes = [name for name in Choice._fields if name != "offloaded" or not self._fixed_offload]
        # Local gradients and reductions in flight take the same memory, so the first may shut the other out.
        orders = [axes, sorted(axes, key="in_flight".__eq__)] if self._locals else [axes]
        choice = min((self._descend(choice, order) for order in orders), key=self._seconds)
        # Real ranks jitter, which a second bucket ahead absorbs. So that is taken wherever it is free.
        deeper = choice._replace(prefetched=min(max(choice.prefetched, 1), self._most.prefetched))
        return deeper if self._seconds(deeper) <= self._seconds(choice) < math.inf else choice

    def _descend(self, choice: Choice, axes: list[str]) -> Choice:
        for _ in range(_MOST_ROUNDS):
            before = choice
            for axis in axes:
                choice = self._best_along(axis, choice)
            if choice == before:
                break
        return choice

    def _least_hosting(self, calls: Sequence[Call]) -> frozenset[int]:
        """The fewest buckets on the host with which the job fits. Theirs is the slowest way to make room."""
        model, lean = self._model, self._model.leanest()
        if model.options.offload_params != "auto":
            return lean.hosted
        order = [index for index in model.hosting_order() if index in lean.hosted]

        def fits(count: int) -> bool:
            plan = replace(lean, hosted=frozenset(order[:count]))
            need = sum(model.least(calls, plan).values()) - model.fixed(plan) - model.unseen
            return need <= model.room(self._budget, plan)

        return frozenset(() if fits(0) else order[: 1 + bisect.bisect(range(1, len(order)), False, key=fits)])

    def _room_beside(self, most_parked: int) -> int:
        """The least room for activations and gradients, if the host takes so much."""
        levels = [0] * len(self._calls.calls)
        return max(map(sum, self._calls.moments(levels, self._calls.gone(levels, most_parked))), default=0)

    def _least_offloading(self) -> Choice:
        def fits(count: int) -> bool:
            return self._seconds(Choice(offloaded=count)) < math.inf

        most = self._most.offloaded
        if not self._fixed_offload and fits(0):
            return Choice()
        return Choice(
            offloaded=most if self._fixed_offload else min(1 + bisect.bisect(range(1, most), False, key=fits), most)
        )

    def _best_along(self, axis: str, choice: Choice) -> Choice:
        """Tries evenly spaced counts, and then ever closer ones around the best."""
        most, stride = getattr(self._most, axis), max(getattr(self._most, axis) // 8, 1)
        seconds: Callable[[int], float] = lambda count: self._seconds(choice._replace(**{axis: count}))  # noqa: E731
        best = min([*range(0, most, stride), most, getattr(choice, axis)], key=lambda count: (seconds(count), count))
        while stride > 1:
            stride = (stride + 1) // 2
            best = min(max(best - stride, 0), best, min(best + stride, most), key=seconds)
        is_worth_it = (
            axis == "resident" or best < getattr(choice, axis) or seconds(best) * _WORTH_IT < self._seconds(choice)
        )
        return choice._replace(**{axis: best}) if is_worth_it and seconds(best) < math.inf else choice

    def _simulate(self, choice: Choice) -> float:
        """The step's seconds, or infinity if the plan doesn't fit."""
        plan = self.plan(choice)
        room = self._model.room(self._budget, plan)
        at_update = sum(self._model.usage(plan).values()) - self._model.fixed(plan)
        # Nothing could ask the other ranks to send local buckets early, unless a forward talks to them.
        too_local = not self._model.config.shards_weights and self._model.deferred(plan) > self._budget / 10
        least_room = self._least_room_parking(plan.parked) if room < self._least_room else self._least_room
        too_parked = plan.parked and sum(self._model.on_host(plan).values()) > self._host_limit
        if room < max(least_room, at_update) or too_local or too_parked:
            return math.inf
        seconds = simulate(self._job, plan, float(numpy.interp(room + plan.parked, *self._recomputing))).step
        return round(seconds * _PINNING + self._parking_seconds if plan.parked else seconds, 9)

    @functools.cached_property
    def _recomputing(self) -> tuple[list[int], list[float]]:
        """Rooms for activations, and the seconds that a backward spends on recomputing with each."""
        fastest = [len(call.options) - 1 for call in self._calls.calls]
        most = self._model.room(self._budget, replace(self._model.leanest(), hosted=self._hosted))
        most = min(self._calls.needs_from(fastest)[0], most + _PARKING_STEPS * self._parking_step)
        rooms = numpy.linspace(self._least_room, max(most, self._least_room), _ROOMS if any(fastest) else 1)
        speed = self._job.speed
        return list(rooms), [self._calls.recomputing(self._calls.keep(math.ceil(room), speed), speed) for room in rooms]
