"""What the core tells capture() of a call of its function, and how a model's calls went."""

import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ..._zero.state import ModelState

_outcomes: weakref.WeakKeyDictionary[ModelState, Counter[str]] = weakref.WeakKeyDictionary()


@dataclass
class CallObserver:
    """Serves as _hooks.observer during one call of the function, and notes its optimizer steps."""

    is_rehearsal: bool = False
    optimizers: list[Optimizer] = field(default_factory=list)  # one entry for each step

    # Only while the call is recorded, and so runs no kernel:
    table: Tensor | None = None  # each launch of Adam's kernel reads its numbers from a row
    rows_taken: int = 0
    steps: list[Callable[[], list[Any]]] = field(default_factory=list)  # each counts a replayed update, and gives rows

    @property
    def is_recording(self) -> bool:
        return self.table is not None

    def note_step(self, optimizer: Optimizer) -> None:
        self.optimizers.append(optimizer)

    def next_row(self) -> Tensor:
        assert self.table is not None
        self.rows_taken += 1
        return self.table[self.rows_taken - 1]


def outcomes_of(state: ModelState) -> Counter[str]:
    """Counts the captured calls that used the model: "replayed", or why they ran plainly."""
    return _outcomes.setdefault(state, Counter())
