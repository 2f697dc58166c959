"""Lends an optimizer's parameters other values: this rank's part of each, as a rule.

The Python objects stay the same, so whatever a step looks up by a parameter or its id, wherever that is kept, it finds.
"""

import contextlib
import itertools
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..._torch import ops
from .optimizers import groups_of, parameters_of

_lent: set[int] = set()  # the ids of parameters that have other values now


def is_lent(optimizer: Optimizer) -> bool:
    """Whether its code runs on lent values just now."""
    return bool(_lent) and _lent.issuperset(map(id, parameters_of(optimizer)))


def stand_in(param: Tensor, values: Tensor, grad: Tensor | None = None) -> Tensor:
    """What is lent to a parameter. Afterwards it has whatever was assigned to that one's .data and .grad."""
    tensor = nn.Parameter(values, param.requires_grad)
    tensor.grad = grad
    return tensor


@contextlib.contextmanager
def showing_only(optimizer: Optimizer, params: Iterable[Tensor]) -> Iterator[None]:
    """Inside, the optimizer's groups hold only these parameters."""
    shown, groups = set(map(id, params)), groups_of(optimizer)
    lists = [{key: group[key] for key in group.keys() & {"params", "param_names"}} for group in groups]
    for group, original in zip(groups, lists, strict=True):
        kept = [id(param) in shown for param in group["params"]]
        group.update({key: list(itertools.compress(each, kept)) for key, each in original.items()})
    try:
        yield
    finally:
        for group, original in zip(groups, lists, strict=True):
            group.update(original)


@contextlib.contextmanager
def lending(stand_ins: dict[Tensor, Tensor]) -> Iterator[None]:
    """Inside, each parameter has the values and the gradient of its stand-in."""
    params = list(stand_ins)

    def exchange() -> None:
        with torch.inference_mode(False):  # or a sharded parameter would intercept the operator
            ops.dc.exchange_objects(params, list(stand_ins.values()))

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
