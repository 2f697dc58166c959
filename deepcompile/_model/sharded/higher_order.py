"""Refuses a stage-3 parameter in a higher-order operator, where torch's own errors name no remedy."""

import functools
from typing import Any, NoReturn

import torch
from torch import Tensor

from ..._base import compat


def refuse_control_flow(operator: Any = None, /, *args: Any, **kwargs: Any) -> NoReturn:
    name = operator.name() if operator else "such as cond, nested_compile_region or a Triton kernel"
    raise RuntimeError(
        f"a higher-order operator ({name}) can't take a stage-3 parameter. "
        "Take a clone() of it before the call, and use that inside."
    )


def refuse_when_dispatched(subclass: type[Tensor]) -> None:
    """Gives each operator a rule for this subclass alone, in place of the error that it has none."""
    for operator in compat.higher_order_operators():
        operator.py_impl(subclass)(functools.partial(refuse_control_flow, operator))


def refuse_when_traced(param: Tensor) -> None:
    """Dynamo fails before any such rule runs, so this looks at what it is tracing."""
    for operator, operands in compat.calls_being_traced():
        if _stays_in_graph(operator) and any(node.meta.get("example_value") is param for node in operands):
            refuse_control_flow(operator)


def _stays_in_graph(operator: Any) -> bool:
    """Checkpointing and autograd.Function are inlined, so they have no rule for fake tensors."""
    has_rule = operator in compat.higher_order_operators() and compat.FakeTensorMode in operator.python_key_table
    inlines_regions = torch.__version__ >= "2.13"
    return has_rule and not (inlines_regions and operator.name() == "invoke_subgraph")
