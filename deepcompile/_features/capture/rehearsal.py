"""A plain run that looks for what a replay would skip. It comes first because a recording computes no values."""

import contextlib
import gc
import itertools
import pickle
import random
import sys
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

import numpy
import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ..._torch import compat, extras
from . import facts, observed
from .adam import fused_adam_of
from .cuda import Recorder
from .facts import is_dense, version_of
from .nested import Nested
from .observed import Obstacle
from .reading import TracedCode, place_in
from .workload import Situation, Workload

STEP_OUTSIDE = "Call optimizer.step() after the function, not inside it."


class Rehearsal:
    """Compares the state before a plain run with that after. The run goes in tracing_calls(), and check() follows."""

    def __init__(self, workload: Workload, before: Situation, recorder: Recorder) -> None:
        self._workload, self._before, self._recorder = workload, before, recorder
        self.call = observed.CallObserver(is_rehearsal=True)
        self._settings = list(map(facts.of_settings, workload.optimizers))
        self._arguments = [(each.clone(), version_of(each)) for each in before.arguments.tensors if is_dense(each)]
        self._generators = [each for _, each in workload.variables.all("objects") if _is_host_generator(each)]
        self._random, self._addresses = _random_states(self._generators), recorder.live_addresses()
        self._backwards, self._negotiations = self._count("backwards"), self._count("negotiations")
        self._state_entries = self._count_state_entries()
        self._steps: dict[type, str] = {}  # by the class whose step() was called, where that was
        self.calls, self._counters = TracedCode(), dict(workload.variables.all("counters"))
        self._is_traced = sys.getprofile() is None

    @contextlib.contextmanager
    def tracing_calls(self) -> Iterator[None]:
        """Notes the code that runs inside, and each step(). A scheduler may leave the rate alone for long."""

        def on_event(frame: FrameType, event: str, builtin: Any) -> None:
            if not extras.is_inside_compiler():
                self.calls.note(frame, event, builtin)
            if event == "call" and frame.f_code.co_name in ("step", "_step"):
                owner = frame.f_locals.get("self", frame.f_locals.get("optimizer"))
                self._steps.setdefault(type(owner), place_in(traceback.extract_stack(frame.f_back)))

        if self._is_traced:
            sys.setprofile(compat.never_compiled(on_event))
        try:
            with torch.autograd.set_multithreading_enabled(False):  # a GPU's backward has its own thread otherwise
                yield
        finally:
            if self._is_traced:
                sys.setprofile(None)

    def reason_to_wait(self) -> str | None:
        """Why this run says too little about the next. Unlike an obstacle, that gets no early warning."""
        if not self._is_traced:
            return "a Python profiler is running"
        if self._count_state_entries() > self._state_entries:
            return "the optimizer creates state in it"
        if self._count("negotiations") != self._negotiations:
            return "the ranks negotiate collectives in it. See explain(); a lower zero_stage needs fewer."
        return None

    def check(self, result: Any) -> None:
        """Raises an Obstacle if the run did something that a replay would not."""
        if self._count_state_entries() > self._state_entries:
            return  # a parameter's first update changes facts and keeps tensors, but its later ones don't
        after, results = self._workload.situation(self._before.arguments), Nested(result)
        self._check_tensors(results)
        self._check_optimizers()
        self._check_offloading()
        self._check_changes(after)
        if self.calls.unforeseeable:
            raise Obstacle(f"it calls {self.calls.unforeseeable}. Do that before or after the function.")
        if _random_states(self._generators) != self._random:
            raise Obstacle("it draws random numbers on the host. Draw them on the GPU, or pass them as arguments.")
        expected = itertools.chain(results.tensors, *(snapshot.tensors for snapshot in after.snapshots))
        known = {tensor.untyped_storage().data_ptr() for tensor in expected if tensor is not None}
        known.update(self._addresses, *(snapshot.addresses for snapshot in after.snapshots))
        if self._recorder.live_addresses() - known:
            gc.collect()
        if self._recorder.live_addresses() - known:
            raise Obstacle("it keeps a tensor that it made. Return that, or copy_() it into one that exists already.")

    def _count(self, name: str) -> int:
        return sum(getattr(state.runtime, name) for state in self._workload.states)

    def _count_state_entries(self) -> int:
        return sum(len(entry) for optimizer in self._workload.optimizers for entry in optimizer.state.values())

    def _check_tensors(self, results: Nested) -> None:
        arguments, device = self._before.arguments.tensors, self._recorder.device
        for kind, tensors in (("an argument", arguments), ("a result", results.tensors)):
            if odd := [tensor for tensor in tensors if tensor.device != device or not is_dense(tensor)]:
                raise Obstacle(
                    f"{kind} is a {type(odd[0]).__name__} on {odd[0].device}. Pass and return only dense tensors "
                    f"on {device}."
                )
        if any(tensor.requires_grad for tensor in arguments):
            raise Obstacle("an argument requires grad. detach() it, or compute it inside the function.")
        replaced = set(map(id, Nested(self._before.arguments.value).tensors)) - set(map(id, arguments))
        if replaced or any(
            version_of(new) == version and not torch.allclose(new, old, rtol=0, atol=0, equal_nan=True)
            for new, (old, version) in zip(arguments, self._arguments, strict=True)
        ):
            raise Obstacle("it replaces a tensor in an argument, or edits its .data. Edit the tensor in place.")
        if self._count("backwards") == self._backwards and any(tensor.requires_grad for tensor in results.tensors):
            raise Obstacle("its result awaits a backward. Call backward() inside the function.")

    def _check_optimizers(self) -> None:
        for kind, place in self._steps.items():
            if issubclass(kind, LRScheduler) or "scheduler" in f"{kind.__module__}.{kind.__name__}".lower():
                raise Obstacle(f"it steps a scheduler, at {place}. Step that after the function.")
        for optimizer, settings in zip(self._workload.optimizers, self._settings, strict=False):
            held = getattr(optimizer, "_deepcompile", None)
            if changed := next(settings.differences(facts.of_settings(optimizer)), None):
                raise Obstacle(
                    f"it changes {changed}. Change that between calls. If the optimizer does: {STEP_OUTSIDE}"
                )
            if held and held.placement.away:
                raise Obstacle(f"{self._step_of(optimizer)} has offloaded state, and waits for it. {STEP_OUTSIDE}")
            refuses = any(group.get("capturable") is False for group in optimizer.param_groups)
            if refuses and not fused_adam_of(optimizer):
                raise Obstacle(f"{self._step_of(optimizer)} isn't capturable. Pass capturable=True, or: {STEP_OUTSIDE}")

    def _check_offloading(self) -> None:
        for state in self._workload.states:
            parkers = filter(None, (getattr(feature, "parker", None) for feature in state.features))
            if getattr(state.weights.placement, "hosted", ()) or any(parker.chunks for parker in parkers):
                raise Obstacle(
                    "it has weights or activations on the host. Set offload_params and offload_activations to False."
                )

    def _step_of(self, optimizer: Optimizer) -> str:
        return f"{type(optimizer).__name__}.step(), at {self._steps.get(type(optimizer), 'an unknown line')},"

    def _check_changes(self, after: Situation) -> None:
        workload, before = self._workload, self._before
        if iterators := [name for name, each in workload.variables.all("objects") if issubclass(type(each), Iterator)]:
            raise Obstacle(f"it reads the iterator {iterators[0]}. Pass what that yields as an argument.")
        counters = workload.variables.all("counters")
        workload.counters.update(name for name, value in counters if value != self._counters.get(name, value))
        newly_found = after.facts.keys() ^ before.facts.keys()
        for name in before.facts.differences(after.facts):
            if name in newly_found or name in workload.replayed_facts():
                continue
            if name.startswith("the optimizer's"):
                step = self._step_of(workload.optimizers[-1])
                raise Obstacle(f"{step} isn't capturable: it keeps {name} on the host, or replaces it. {STEP_OUTSIDE}")
            raise Obstacle(f"it changes {name}. Do that between calls, or keep it local to the function.")


def _is_host_generator(value: Any) -> bool:
    is_torchs = isinstance(value, torch.Generator) and value.device.type == "cpu"
    return is_torchs or isinstance(value, random.Random | numpy.random.Generator | numpy.random.RandomState)


def _random_states(generators: list[Any]) -> list[object]:
    """The states of the host's default generators and of these, to compare."""

    def state_of(generator: Any) -> object:
        if isinstance(generator, torch.Generator):
            return generator.get_state().numpy().tobytes()
        return object() if isinstance(generator, random.SystemRandom) else pickle.dumps(generator)

    return list(map(state_of, [torch.default_generator, random.getstate(), numpy.random.get_state(), *generators]))
