"""Shows unknown code some of an optimizer's parameters, and hides the rest as well as can be."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..._zero.step.lending import lending, showing_only, stand_in
from ..._zero.step.optimizers import parameters_of, tables_of


class Lender:
    """Lends parameters stand-ins. One that gets none is empty meanwhile, and has no state and no gradient.

    With `keeps_places` it stays in its group, for code that pairs the parameters with a list of its own.
    """

    def __init__(self, device: torch.device, keeps_places: bool) -> None:
        self.device, self.keeps_places = device, keeps_places
        self._blanks: dict[int, Tensor] = {}

    @contextlib.contextmanager
    def lending(self, optimizer: Optimizer, stand_ins: dict[Tensor, Tensor], blanks: bool = True) -> Iterator[None]:
        """Lends the stand-ins. Without `blanks` the others only leave their groups, which does for known code."""
        shown = set(map(id, stand_ins))
        others = [param for param in parameters_of(optimizer) if id(param) not in shown] if blanks else []
        absent = set(map(id, others))

        def take_entries(state: dict[Any, Any]) -> dict[Any, Any]:
            return {key: state.pop(key) for key in list(state) if id(key) in absent}

        states = [(state, take_entries(state)) for state in (tables_of(optimizer) if others else ())]
        try:
            with (
                contextlib.nullcontext() if self.keeps_places else showing_only(optimizer, stand_ins),
                lending(stand_ins | {param: self._blank(param) for param in others}),
            ):
                yield
        finally:
            for state, hidden in states:
                take_entries(state)
                state.update(hidden)

    def _blank(self, param: Tensor) -> Tensor:
        blank = self._blanks.get(id(param))
        if blank is None or blank.requires_grad != param.requires_grad or blank.grad is not None:
            empty = torch.empty(0, dtype=torch.promote_types(param.dtype, torch.float32), device=self.device)
            blank = self._blanks[id(param)] = stand_in(param, empty)
        return blank
