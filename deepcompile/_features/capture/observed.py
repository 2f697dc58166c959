"""What the core tells capture() of a call of its function, what stands in a replay's way, and how calls went."""

import weakref
from collections import Counter
from dataclasses import dataclass, field

from torch.optim import Optimizer

from ..._zero.state import ModelState

_outcomes: weakref.WeakKeyDictionary[ModelState, Counter[str]] = weakref.WeakKeyDictionary()


@dataclass
class CallObserver:
    """Serves as _hooks.observer during one call of the function, and notes its optimizer steps."""

    is_rehearsal: bool = False
    is_recording: bool = False
    optimizers: list[Optimizer] = field(default_factory=list)  # one entry for each step

    def note_step(self, optimizer: Optimizer) -> None:
        self.optimizers.append(optimizer)


class Obstacle(Exception):
    """Keeps a call from being replayed. Its text completes "The function runs plainly, because", with a remedy."""


def outcomes_of(state: ModelState) -> Counter[str]:
    """Counts the captured calls that used the model: "replayed", or why they ran plainly."""
    return _outcomes.setdefault(state, Counter())
