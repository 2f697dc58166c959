"""Follows a forward: which graphs await their backward, and how much the next call may keep for its own."""

import itertools
import time
import weakref
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ..._torch import compat
from .calls import PARKING_SHARE, Call, Calls, Speed
from .memory import MemoryModel, MemoryPlan
from .sizes import format_size

_NOTHING = Call()


@dataclass
class Entry:
    call: Call = _NOTHING
    level: int = 0
    recomputed: Mapping[str, int] = field(default_factory=dict)  # as in Footprint
    is_own: bool = False  # its parameters are those of the ledger's model
    gone: int = 0  # bytes that earlier calls had parked when it ran

    @property
    def saved(self) -> int:
        return self.call.options[self.level].saved


class Recomputation(NamedTuple):
    kept: int  # bytes, from forward until backward
    kept_without: int  # the same with no recomputing
    extra_flops: float  # as a share of those of forward and backward
    operators: dict[str, int]  # how often backward repeats each costly kind

    def __str__(self) -> str:
        kept = f"keeps {format_size(self.kept)} of {format_size(self.kept_without)} for backward"
        if self.kept == self.kept_without:
            return f"{kept}, and recomputes nothing more than usual"
        costly = "".join(f", {count} {kind}{'s' * (count > 1)}" for kind, count in self.operators.items())
        return f"{kept}, and recomputes elementwise operators{costly} ({self.extra_flops:.0%} more arithmetic)"


def recomputation(entries: Sequence[Entry]) -> Recomputation:
    """Sums up what one forward keeps, and what its backward repeats."""
    flops = sum(entry.call.options[entry.level].flops for entry in entries)
    fastest = [entry.call.options[-1] for entry in entries]
    return Recomputation(
        sum(entry.saved for entry in entries),
        sum(each.saved for each in fastest),
        flops and round(flops / sum(each.flops for each in fastest) - 1, 4),
        dict(sum((Counter(entry.recomputed) for entry in entries), Counter())),
    )


class Ledger:
    """Lists the calls that await backward, and remembers the largest at each place in a forward.

    Place 0 stands for what runs before the first graph that has a backward.
    """

    def __init__(self) -> None:
        self.largest = [_NOTHING]  # by place, over the forwards that were remembered
        self.latest: list[Entry] = []  # the last forward that came to a backward
        self.history: deque[tuple[float, int]] = deque(maxlen=4096)  # times, each with the bytes held from then on
        self.held = 0  # bytes that the waiting entries have saved
        self.own = 0  # how many of them are the model's own
        self._waiting = {-1: Entry()}
        self._numbers = itertools.count()
        self._is_forward = False

    @property
    def waiting(self) -> list[Entry]:
        return list(self._waiting.values())

    @property
    def place(self) -> int:
        """The next call's place in the forward."""
        return len(self._waiting)

    @property
    def last(self) -> Entry:
        return next(reversed(self._waiting.values()))

    def add(self, entry: Entry, node: Any, at_backward: Callable[[], Callable[[], None] | None]) -> None:
        """Lists a call until backward comes to its autograd node, or that is dropped.

        `at_backward` is a weak reference to what runs before the first entry of a forward leaves.
        """
        number = next(self._numbers)

        def arrive(_: object) -> None:
            self._note()
            try:
                if self._is_forward and (callback := at_backward()):
                    self._is_forward = False
                    callback()
            finally:
                self._remove(number)

        self._waiting[number], self._is_forward = entry, True
        self.held, self.own = self.held + entry.saved, self.own + entry.is_own
        self._note()
        node.register_prehook(compat.never_compiled(arrive))
        weakref.finalize(arrive, self._remove, number)  # only the node holds it

    def _remove(self, number: int) -> None:
        if entry := self._waiting.pop(number, None):
            self.held, self.own = self.held - entry.saved, self.own - entry.is_own

    def _note(self) -> None:
        self.history.append((time.monotonic(), self.held))

    def calls_of(self, entries: Sequence[Entry]) -> list[Call]:
        """The entries' calls, each with the memory that the allocator has shown to follow it."""
        calls = [entry.call for entry in entries]
        for place in range(1, min(len(calls), len(self.largest))):
            calls[place] = replace(calls[place], after=max(calls[place].after, self.largest[place].after))
        return calls

    def peak_of(self, entries: Sequence[Entry], model: MemoryModel, plan: MemoryPlan) -> dict[str, int]:
        """The peak by kind of a step with this forward, at the levels that it took."""
        calls = model.calls(self.calls_of(entries), plan.hosted)
        return model.peak(plan, calls, [entry.level for entry in entries], [entry.gone for entry in entries])

    def is_new(self, place: int, call: Call) -> bool:
        return place >= len(self.largest) or call.outweighs(known := self.largest[place]) or call.after > known.after

    def remember(self, calls: Sequence[Call]) -> None:
        self.largest = [
            replace(call if call.outweighs(known) else known, after=max(known.after, call.after))
            for known, call in itertools.zip_longest(self.largest, calls, fillvalue=_NOTHING)
        ]


class LevelChooser:
    """Shares out `room` among the calls that a forward is expected to make. Each rank does so for itself."""

    def __init__(self, calls: Calls, room: int, speed: Speed, parked: int = 0) -> None:
        self.calls, self._room, self._parked = calls, room, parked
        self.levels = calls.keep(room, speed, parked)
        self._needs = calls.needs_from(self.levels)
        self._most = calls.needs_from([len(call.options) - 1 for call in calls.calls])[0]
        self._done = list(itertools.accumulate(call.options[-1].forward_flops + 1 for call in calls.calls))
        self.overflows = self._needs[0] > room

    def level(self, ledger: Ledger, call: Call) -> int:
        """Chooses the fastest level that leaves the later calls their share. So a shorter batch recomputes less."""
        place, parked = ledger.place, self._parked * self._scale(ledger.place, call) if self.overflows else 0
        call, left = replace(call, after=self.calls.calls[place].after), self._room + parked - ledger.held
        for level in range(len(call.options) - 1, 0, -1):
            saved, need = call.options[level].saved, self.calls.need(place, call, level)
            fits_by_itself = need + min(2 * saved, ledger.held) <= self._room
            if saved + self._needs[place + 1] <= left and need <= left and fits_by_itself:
                return level
        return 0

    def to_park(self, ledger: Ledger, call: Call, level: int) -> tuple[int, int]:
        """The bytes that must be on the host before the call runs, and those that should be when it ends."""
        place, scale = ledger.place, self._scale(ledger.place, call)
        over = ledger.held - self._room
        at_once = over + self.calls.need(place, replace(call, after=self.calls.calls[place].after), level)
        in_the_end = over + call.options[level].saved + scale * self._needs[place + 1]
        planned = min(scale * self._parked, scale * self._most - self._room)
        return at_once, int(max(in_the_end, planned) * min(self._done[place] / self._done[-1] / PARKING_SHARE, 1))

    def _scale(self, place: int, call: Call) -> float:
        """How much of the expected batch this one is. A shorter one leaves less time for copies."""
        return min(call.growth(self.calls.calls[place]), 1)

    def revised(self, ledger: Ledger, call: Call) -> list[Call] | None:
        """What to expect of this forward, if the call is more than was expected: the rest will grow as it has."""
        expected, place = self.calls.calls, ledger.place
        if place < len(expected) and not call.outweighs(expected[place]):
            return None
        past = [replace(entry.call, options=[entry.call.options[entry.level]]) for entry in ledger.waiting]
        if not (ahead := expected[place:]):  # nothing tells how many more will come
            return [*past, replace(call, options=call.options[:1])]
        grown = [each * call.growth(ahead[0]) for each in ahead]
        return [*past, replace(call, after=grown[0].after), *grown[1:]]
