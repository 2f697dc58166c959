"""A captured function, with the models and optimizers that its calls have been seen to use."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from ... import _hooks
from ..._torch import ops
from ..._zero import registry
from ..._zero.state import ModelState
from . import facts, observed
from .adam import facts_of, fused_adam_of
from .facts import Facts
from .nested import Nested
from .variables import Variables


@dataclass
class Situation:
    """The arguments and the state with which one call begins."""

    arguments: Nested  # of (args, kwargs)
    snapshots: list[Any]  # by model; see csrc/compile/features/capture.cpp
    facts: Facts
    obstacle: str | None  # one that takes no rehearsal to find; it may hold on this rank alone

    @property
    def is_plain(self) -> bool:
        """Whether no model has work pending that only a plain run would handle."""
        return all(snapshot.is_plain for snapshot in self.snapshots)


class Workload:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.states: list[ModelState] = []  # the one with the most ranks comes first
        self.optimizers: list[Optimizer] = []
        self.variables = Variables(function)
        self.counters: set[str] = set()  # that a rehearsal has changed, and a replay won't
        self._models: list[nn.Module] = []

    @property
    def coordinators(self) -> list[Any]:
        return list(dict.fromkeys(state.ranks.coordinator for state in self.states))

    @contextlib.contextmanager
    def observing(self, call: observed.CallObserver) -> Iterator[None]:
        """Installs the observer, and afterwards adds the models and optimizers that were used inside."""
        before = {state: state.runtime.entries for state in registry.by_runtime.values()}
        _hooks.observer = call
        try:
            yield
        finally:
            _hooks.observer = None
        for state in list(registry.by_runtime.values()):
            if state.runtime.entries != before.get(state) and state not in self.states:
                self.states = sorted([*self.states, state], key=lambda each: -each.ranks.size)
                self._models += registry.models_of(state)
        self.optimizers = list(dict.fromkeys(self.optimizers + call.optimizers))

    def situation(self, arguments: Nested) -> Situation:
        found, snapshots = Facts(), [ops.load().snapshot(state.runtime) for state in self.states]
        found["the shape of an argument"] = *arguments.form, *map(_form_of, arguments.tensors)
        found["the grad, autocast or precision mode"] = facts.of_modes()
        found["an environment variable"] = facts.of_environment()
        classes = [each for each in arguments.form if isinstance(each, type) and each.__module__ != "builtins"]
        self.variables.update(arguments.others + classes, [*self._models, *self.optimizers])
        too_large = self.variables.add_facts(found)
        obstacle = too_large and f"{too_large} is too large to watch. Pass what is needed of it as an argument."
        for number, optimizer in enumerate(self.optimizers):
            groups = tuple(tuple(map(id, group["params"])) for group in optimizer.param_groups)
            found[f"a group of optimizer {number}"] = groups
            if adam := fused_adam_of(optimizer):
                found[f"the state of optimizer {number}"], found[_step_counts_of(number)] = facts_of(adam)
            else:
                found[f"the state of optimizer {number}"] = facts.of_optimizer(optimizer)
            if "param_groups" in self.variables.reading.attributes:  # the function may read or set them itself
                found[f"the settings of optimizer {number}"] = facts.of_settings(optimizer)
        for number, (state, snapshot) in enumerate(zip(self.states, snapshots, strict=True)):
            gradients = snapshot.form, *(None if each is None else each.dtype for each in snapshot.tensors)
            found[_gradients_of(number)] = gradients, tuple(snapshot.addresses)
            masters = tuple(master.data_ptr() for master in state.weights.masters.values())
            plan = tuple(getattr(feature, "plan", None) for feature in state.features)
            found[f"the plan of model {number}"] = plan, masters, frozenset(state.weights.maybe_edited), state.passes
        return Situation(arguments, snapshots, found, obstacle)

    def replayed_facts(self) -> set[str]:
        """Names the facts that the function may change, because a replay changes them in the same way."""
        return {*map(_gradients_of, range(len(self.states))), *map(_step_counts_of, range(len(self.optimizers)))}


def _gradients_of(model: int) -> str:
    return f"which gradients and gathered weights model {model} holds"


def _step_counts_of(optimizer: int) -> str:
    return f"which parameters of optimizer {optimizer} have had equally many steps"


def _form_of(tensor: Tensor) -> tuple[Any, ...]:
    strides = tensor.stride() if facts.is_dense(tensor) else None
    return type(tensor), tensor.shape, strides, tensor.dtype, tensor.device, tensor.requires_grad
