"""A captured function, with the models, optimizers and variables that its calls have been seen to use."""

import contextlib
import gc
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import CellType, FunctionType
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from ... import _hooks
from ..._torch import compat, ops
from ..._zero import registry
from ..._zero.state import ModelState
from . import facts, observed
from .adam import facts_of, fused_adam_of
from .facts import TOO_LARGE, Facts
from .nested import Nested
from .reading import NamesRead, TracedCode, package_of, place_of
from .walk import Walk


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
        for state in self.states:
            state.runtime.sample_waits(False)  # a CUDA graph can hold no timings
            state.gathers_early = ()  # their memory would lie elsewhere at each call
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
            plan = tuple(getattr(feature, "plan", None) for feature in state.features), state.weights.moves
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


class Variables:
    """Watches all that the code can reach. Arguments, variables and modules get a walk each: those change apart."""

    def __init__(self, function: Any) -> None:
        self.reading = NamesRead(function)
        self._roots = [("the function", function), ("the global hooks", compat.global_hook_tables())]
        self._walks: dict[str, Walk] = {}

    def update(self, arguments: list[Any], used: list[Any]) -> None:
        """Repeats each walk that is out of date. `used` are the models and optimizers that the function has used."""
        self._last_update, size = (arguments, used), None
        while size != self.reading.size:  # code that a walk finds may name more of what it has passed
            size = self.reading.size
            found = used + self._walk(
                "arguments", [(f"the {type(each).__name__} argument", each) for each in arguments]
            )
            found += self._walk("variables", self._roots + _by_type(used))
            self._walk("modules", _by_type([each for each in found if issubclass(type(each), nn.Module)]))

    def _walk(self, name: str, roots: list[tuple[str, Any]]) -> list[nn.Module]:
        if not (old := self._walks.get(name)) or not old.is_current(roots):
            self._walks[name] = new = Walk(roots, self.reading, opens_modules=name == "modules")
            if old and old.facts == new.facts:
                new.facts = old.facts  # which compares at once with those of the recordings
        return self._walks[name].unopened_modules

    def add_facts(self, facts: Facts) -> str | None:
        """Adds the facts of all walks. Returns the name of anything that is too large to watch."""
        too_large = None
        for name, walk in self._walks.items():
            tensors, arrays = walk.arrays.facts()
            facts.update({name: walk.facts, f"the tensors in {name}": tensors, f"the arrays in {name}": arrays})
            too_large = next((label for label in arrays if arrays[label] is TOO_LARGE), walk.too_large or too_large)
        return too_large

    def all(self, part: str) -> Iterator[tuple[str, Any]]:
        """The arrays, objects or counters of all walks, each under its name."""
        return (each for walk in self._walks.values() for each in getattr(walk, part).items())

    def learn(self, calls: TracedCode) -> bool:
        """Takes in the code that ran, and tells whether any is new. What no walk leads to becomes a root."""
        reading, size = self.reading, self.reading.size
        reading.inspected |= calls.inspected
        watched = [code for code, globals_ in calls.globals.items() if reading.note_run(code, package_of(globals_))]
        self.update(*self._last_update)
        unreached = [code for code in watched if place_of(code) not in reading.functions]
        # A frame doesn't tell its function, and only that leads to the closure.
        closures = [code for code in unreached if code.co_freevars]
        found = [each for each in (gc.get_referrers(*closures) if closures else ()) if type(each) is FunctionType]
        for code in unreached:
            cells = tuple(CellType() for _ in code.co_freevars)
            found.append(FunctionType(code, calls.globals[code], closure=cells))
        self._roots += _by_type(found + [each for (code, _), each in calls.selves.items() if code in unreached])
        return size != reading.size


def _by_type(values: list[Any]) -> list[tuple[str, Any]]:
    return [(type(each).__name__, each) for each in {id(each): each for each in values}.values()]
