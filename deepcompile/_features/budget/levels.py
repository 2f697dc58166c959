"""Chooses how much each call of a graph keeps for backward. Each rank does so for itself."""

from collections.abc import Sequence
from dataclasses import replace

from .calls import Call, Speed
from .ledger import Ledger
from .memory import MemoryModel


class LevelChooser:
    """Shares out `room` among the calls that a forward is expected to make."""

    def __init__(self, model: MemoryModel, expected: Sequence[Call], room: int, speed: Speed) -> None:
        self.calls, self._room = model.calls(expected), room
        self.levels = self.calls.keep(room, speed)
        self._needs = self.calls.needs_from(self.levels)

    def level(self, ledger: Ledger, call: Call) -> int:
        """The fastest that leaves the later calls their share. So a shorter batch recomputes less."""
        place, left = ledger.place, self._room - ledger.held
        call = replace(call, after=self.calls.calls[place].after)
        for level in range(len(call.options) - 1, 0, -1):
            leaves_enough = call.options[level].saved + self._needs[place + 1] <= left
            if leaves_enough and self.calls.need(place, call, level) <= left:
                return level
        return 0

    def revised(self, ledger: Ledger, call: Call) -> list[Call] | None:
        """What to expect of this forward, if the call is more than was expected: the rest will grow as it has."""
        expected, place = self.calls.calls, ledger.place
        if place < len(expected) and not call.outweighs(expected[place]):
            return None
        past = [Call([entry.call.options[entry.level]], entry.call.after) for entry in ledger.waiting]
        if not (ahead := expected[place:]):  # nothing tells how many more will come
            return [*past, Call(call.options[:1])]
        grown = [each * call.growth(ahead[0]) for each in ahead]
        return [*past, replace(call, after=grown[0].after), *grown[1:]]
