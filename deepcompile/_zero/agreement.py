"""Counts a model's steps and what agreement costs in them, and warns once of a job that keeps leaving its plan."""

import warnings
from collections import deque
from typing import Any, NamedTuple

from .ranks.ranks import Ranks

_WINDOW, _TOO_MANY = 8, 6  # steps


class ExchangeCounts(NamedTuple):
    """How often the hosts have talked. Exchanges count those of every model on the same ranks."""

    waited: int = 0  # exchanges between the hosts that this rank waited for
    announced: int = 0  # those that it only started
    negotiations: int = 0
    plan_misses: int = 0  # the negotiations that a plan should have spared


class Agreement:
    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self.runtime: Any = None
        self.last_step = self._at_step = ExchangeCounts()
        self._backwards = 0
        self._left_plan: deque[bool] = deque(maxlen=_WINDOW)
        self._warns = ranks.size > 1 and ranks.rank == 0

    def so_far(self) -> ExchangeCounts:
        channel = self._ranks.coordinator.channel
        return ExchangeCounts(channel.waits, channel.posts, self.runtime.negotiations, self.runtime.plan_misses)

    def end_step(self) -> None:
        if self._backwards == self.runtime.backwards:  # another optimizer has ended this step
            return
        self._backwards, before, self._at_step = self.runtime.backwards, self._at_step, self.so_far()
        self.last_step = ExchangeCounts(*(now - then for now, then in zip(self._at_step, before, strict=True)))
        self._left_plan.append(self.last_step.plan_misses > 0)
        if self._warns and sum(self._left_plan) >= _TOO_MANY:
            self._warns = False
            warnings.warn(
                f"{sum(self._left_plan)} of the last {len(self._left_plan)} steps left the agreed plan of collectives, "
                f"most recently because {self.runtime.latest_miss}. The results are right, but the ranks negotiate "
                "instead of overlapping. For speed, let all ranks use the same parameters in the same order each "
                "step; at stage 3, a lower stage or a memory_budget that keeps weights gathered also helps.",
                stacklevel=1,
            )
