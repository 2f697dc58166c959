"""How a budget is spent: on whatever saves the most time for a byte. Pure arithmetic."""

import bisect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from .calls import Calls, Speed
from .memory import MemoryModel, MemoryPlan

_DEEPER_PREFETCHES = 2
_LEAST_EXPOSED = 0.1  # of a gather's time: even a hidden one takes bandwidth from the kernels beside it


@dataclass(frozen=True)
class GatherCost:
    seconds: float = 30e-6
    seconds_per_byte: float = 1 / 50e9


class Purchases:
    """What all ranks must buy alike, in one order: prefetch, then optimizer state on the device, then resident weights.

    `gathers` counts each bucket's gathers in a step.
    """

    def __init__(self, model: MemoryModel, gathers: Mapping[int, int], cost: GatherCost) -> None:
        self._model, self._lean, buckets = model, model.leanest(), model.layout.buckets
        gathered = buckets if model.config.shards_weights else []
        self._prefetches = _DEEPER_PREFETCHES if gathered else 0
        self._prefetch_step = max(bucket.nbytes for bucket in buckets)
        # Large buckets first, which also shrinks the staging buffers.
        movable = self._lean.offloaded if model.options.offload_optimizer == "auto" else ()
        self._states = sorted(movable, key=model.state_bytes, reverse=True)
        seconds = [cost.seconds + bucket.nbytes * cost.seconds_per_byte for bucket in gathered]
        self._gather_seconds = sum(gathers.get(index, 0) * each for index, each in enumerate(seconds))
        self._savings = [
            max(gathers.get(index, 0) - bucket.trainable, 0) * seconds[index] / bucket.nbytes
            for index, bucket in enumerate(gathered)
        ]
        self._residents = sorted(range(len(gathered)), key=self._savings.__getitem__, reverse=True)

    def plan(self, count: int) -> MemoryPlan:
        """With the first `count` of them."""
        states = max(count - self._prefetches, 0)
        return MemoryPlan(
            self._lean.prefetch_bytes + min(count, self._prefetches) * self._prefetch_step,
            frozenset(self._residents[: max(states - len(self._states), 0)]),
            self._lean.offloaded - frozenset(self._states[:states]),
        )

    def affordable(self, budget: int, calls: Calls, speed: Speed, backwards: int = 1) -> int:
        """How many fit beside the activations that save more time. A step runs `calls` for each of its `backwards`."""
        model, savings = self._model, self._savings_in_order(calls, speed, backwards)

        def is_too_many(count: int) -> bool:
            levels = calls.keep(model.room(budget, self._lean), speed, savings[count - 1] / backwards)
            plan = self.plan(count)
            moving = sum(model.peak(plan, calls, levels).values()) - model.fixed(plan) - model.unseen
            return moving > model.room(budget, plan)

        return bisect.bisect_left(range(1, len(savings) + 1), True, key=is_too_many)

    def _savings_in_order(self, calls: Calls, speed: Speed, backwards: int) -> list[float]:
        """Seconds a step for each byte. A poor purchase that leads to better ones counts as their average."""
        compute_seconds = backwards * sum(call.options[-1].flops for call in calls.calls) / speed.flops
        exposed = max(1 - compute_seconds / (self._gather_seconds or 1), _LEAST_EXPOSED)
        buckets = self._model.layout.buckets
        residents = [(exposed * self._savings[index], buckets[index].nbytes) for index in self._residents]
        states = [(1 / speed.host_bytes, self._model.state_bytes(index) or 1) for index in self._states]
        prefetches = [(_average(residents), self._prefetch_step) for _ in range(self._prefetches)]
        groups: list[tuple[float, int, int]] = []  # neighbours, as their saving, their bytes and their number
        for saving, nbytes in [*prefetches, *states, *residents]:
            count = 1
            while groups and groups[-1][0] < saving:
                earlier, more, others = groups.pop()
                saving, nbytes, count = _average([(saving, nbytes), (earlier, more)]), nbytes + more, count + others
            groups.append((saving, nbytes, count))
        return [saving for saving, _, count in groups for _ in range(count)]


def _average(savings: Sequence[tuple[float, int]]) -> float:
    """Each comes with its bytes."""
    return sum(saving * nbytes for saving, nbytes in savings) / sum(nbytes for _, nbytes in savings)
