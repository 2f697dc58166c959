"""Lends an optimizer's parameters other values: a part, a whole master, or a trial's.

The Python objects stay the same, so whatever a step looks up by a parameter or its id, wherever that is kept, it finds.
"""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .._base import ops
from .anatomy import groups_of, states_of

_lent: set[int] = set()  # the ids of parameters that have other values now


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return list({id(param): param for group in optimizer.param_groups for param in group["params"]}.values())


def is_lent(optimizer: Optimizer) -> bool:
    """Whether its code runs inside a step, a trial or a load of this package's."""
    return bool(_lent) and _lent.issuperset(map(id, parameters_of(optimizer)))


def stand_in(param: Tensor, values: Tensor, grad: Tensor | None = None) -> Tensor:
    """What is lent to a parameter. Afterwards it has whatever was assigned to that one's .data and .grad."""
    tensor = nn.Parameter(values, param.requires_grad)
    tensor.grad = grad
    return tensor


class Lender:
    """A parameter that gets no stand-in is empty meanwhile, and has no state and no gradient.

    With `keeps_places` it stays in its group, for code that pairs the parameters with a list of its own.
    """

    def __init__(self, device: torch.device, keeps_places: bool) -> None:
        self.device, self.keeps_places = device, keeps_places
        self._blanks: dict[int, Tensor] = {}

    @contextlib.contextmanager
    def lending(self, optimizer: Optimizer, stand_ins: dict[Tensor, Tensor], blanks: bool = True) -> Iterator[None]:
        """Without `blanks`, the others only leave their groups, which is enough for code that is known."""
        shown = set(map(id, stand_ins))
        others = [param for param in parameters_of(optimizer) if id(param) not in shown] if blanks else []
        groups = [] if self.keeps_places else groups_of(optimizer)
        lists = [{key: group[key] for key in group.keys() & {"params", "param_names"}} for group in groups]
        for group, original in zip(groups, lists, strict=True):
            kept = [id(param) in shown for param in group["params"]]
            group.update({key: list(itertools.compress(each, kept)) for key, each in original.items()})
        absent = set(map(id, others))

        def take_entries(state: dict[Any, Any]) -> dict[Any, Any]:
            return {key: state.pop(key) for key in list(state) if id(key) in absent}

        states = [(state, take_entries(state)) for state in (states_of(optimizer) if others else ())]
        try:
            with _exchanged([*stand_ins, *others], [*stand_ins.values(), *map(self._blank, others)]):
                yield
        finally:
            for group, original in zip(groups, lists, strict=True):
                group.update(original)
            for state, hidden in states:
                take_entries(state)
                state.update(hidden)

    def _blank(self, param: Tensor) -> Tensor:
        blank = self._blanks.get(id(param))
        if blank is None or blank.requires_grad != param.requires_grad or blank.grad is not None:
            empty = torch.empty(0, dtype=torch.promote_types(param.dtype, torch.float32), device=self.device)
            blank = self._blanks[id(param)] = stand_in(param, empty)
        return blank


@contextlib.contextmanager
def _exchanged(params: Sequence[Tensor], stand_ins: Sequence[Tensor]) -> Iterator[None]:
    def exchange() -> None:
        with torch.inference_mode(False):  # or a sharded parameter would intercept the operator
            ops.dc.exchange_objects(params, stand_ins)

    if not params:
        yield
        return
    ops.load()
    wrappers = [(p, type(p)) for p in params if type(p).__torch_dispatch__ is not Tensor.__torch_dispatch__]
    exchange()
    try:
        _lent.update(map(id, params))
        for param, _ in wrappers:
            param.__class__ = nn.Parameter
        yield
    finally:
        exchange()
        for param, cls in wrappers:
            param.__class__ = cls
        _lent.difference_update(map(id, params))
