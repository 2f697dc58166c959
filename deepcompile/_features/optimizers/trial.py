"""Runs an optimizer's step on small random weights, as one process would and as a rank would, and undoes its effects.

It runs the optimizer itself, on a few of its own parameters, so it sees every setting as the next real step will.
"""

import collections
import contextlib
import copy
import itertools
import math
import random
import threading
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor
from torch.optim import Optimizer

from ... import _hooks
from ..._zero.step.lending import stand_in
from ..._zero.step.optimizers import parameters_of, tables_of, unhooked_step
from .anatomy import Holder, as_one_step, group_numbers, groups_of, holders_of
from .entries import map_tensors, tensors_in
from .lender import Lender

LARGE, SMALL = (136, 160), (8, 12)  # the most rows and columns of a weight; some optimizers single out large matrices
STEPS = 0, 1, 2
_LEAST_RATE = 0.05  # a warm-up may start at zero
_GENERATORS = torch.Generator, random.Random, numpy.random.Generator, numpy.random.RandomState
_TEE: Any = type(itertools.tee(())[0])
_stance_lock = threading.RLock()  # the compiler has one stance for all threads

Step = Callable[[], object]
Entries = list[dict[Tensor, Any]]  # for each of tables_of(), by parameter


class Outcome(NamedTuple):
    weights: dict[Tensor, Tensor]
    entries: Entries
    numbers: object  # in the groups
    tallies: object  # counts that as_one_step() can't set back


class Trial:
    """Its parameters are the first and last of each kind, dealt to two `sides`: a rank has one, and lacks the other."""

    def __init__(
        self, optimizer: Optimizer, lender: Lender, limits: Sequence[int], reuses_state: bool, widens: bool
    ) -> None:
        """With `reuses_state`, what the optimizer already has in its parameters' shapes is used, in small.

        With `widens`, a single weight becomes several, so that its state can be told from counters.
        """
        self._optimizer, self.lender, self._limits, self._widens = weakref.ref(optimizer), lender, limits, widens
        self.sides: tuple[list[Tensor], list[Tensor]] = [], []
        for number, members in enumerate(_kinds_of(optimizer)):
            for place, param in enumerate(dict.fromkeys([members[0], members[-1]])):
                self.sides[(number + place) % 2].append(param)
        self.params = [*self.sides[0], *self.sides[1]]
        generator = torch.Generator().manual_seed(0)
        self.weights = {param: self._draw(param, generator)[0] / 10 for param in self.params}
        self._grads = {param: self._draw(param, generator) for param in self.params}
        self._shapes = {param.shape for param in parameters_of(optimizer) if reuses_state and param.dim()}
        self._entries: Entries = [
            {p: self._copy(state[p]) for p in self.params if p in state and self._can_reuse(state[p])}
            for state in tables_of(optimizer)
        ]
        self._is_warm = False

    @property
    def optimizer(self) -> Optimizer:
        optimizer = self._optimizer()
        assert optimizer is not None
        return optimizer

    def _shape_for(self, shape: Sequence[int]) -> list[int]:
        if self._widens and math.prod(shape) == 1:
            return [4] * max(len(shape), 1)
        return list(map(min, shape, itertools.chain(self._limits, itertools.repeat(3))))

    def _can_reuse(self, entry: Any) -> bool:
        return all(self._shapes and (each.shape in self._shapes or not each.dim()) for each in tensors_in(entry))

    def _draw(self, param: Tensor, generator: torch.Generator) -> Tensor:
        shape, dtype = self._shape_for(param.shape), torch.promote_types(param.dtype, torch.float32)
        return torch.randn(len(STEPS), *shape, generator=generator, dtype=dtype, device="cpu").to(self.lender.device)

    def warm_up(self, step: Step | None) -> None:
        """Later runs start from the state that one step leaves, with the real entries' counts and flags."""
        if not self._is_warm:
            self._entries, self._is_warm = self.run(step, STEPS[:1]).entries, True

    def run(
        self,
        step: Step | None,
        steps: Sequence[int] = STEPS,
        calls: Sequence[Sequence[Tensor]] | None = None,
        loud: Collection[Tensor] = (),
        loudness: float = 1.0,
        cut: Callable[[Tensor, Tensor], Tensor] = lambda param, whole: whole,
    ) -> Outcome:
        """Each of the `steps` makes these `calls`, or one on all parameters. They get a `cut` of each tensor.

        The `loud` ones have larger weights, and from step 1 on their gradients are multiplied by `loudness`.
        """
        optimizer, is_loud = self.optimizer, set(loud).__contains__
        weights = {p: cut(p, whole * (30 if is_loud(p) else 1)) for p, whole in self.weights.items()}
        states = tables_of(optimizer)
        entries = [
            {p: self._start_entry(p, entry, state.get(p, {}), cut) for p, entry in own.items()}
            for state, own in zip(states, self._entries, strict=True)
        ]
        with self._undone(entries) as holders:
            _seed(self.lender.device, int(calls is not None))  # a rank draws other numbers than one process
            if callable(train := getattr(type(optimizer), "train", None)):  # or a schedule-free one would not step
                with self.lender.lending(optimizer, {}):
                    train(optimizer)
            for number in steps:
                with as_one_step(optimizer) as rewind:
                    for params in calls or [self.params]:
                        grads = (self._grads[p][number] * (loudness if number and is_loud(p) else 1) for p in params)
                        # An owner gets the weights in new memory each time.
                        lent = {
                            p: stand_in(p, weights[p].clone() if calls else weights[p], cut(p, grad))
                            for p, grad in zip(params, grads, strict=True)
                        }
                        rewind()
                        with self.lender.lending(optimizer, lent):
                            step() if step else unhooked_step(optimizer)(optimizer)
                        weights |= {p: tensor.detach() for p, tensor in lent.items()}
            entries = [{p: state[p] for p in self.params if p in state} for state in states]
            numbers = group_numbers(optimizer), _scalars(groups_of(optimizer))
            return Outcome(weights, entries, numbers, None if self._is_warm else _tallies(holders))

    def _start_entry(self, param: Tensor, entry: Any, real: Any, cut: Callable[[Tensor, Tensor], Tensor]) -> Any:
        def start(tensor: Tensor) -> Tensor:
            if isinstance(tensor, torch.nn.Parameter):
                return tensor
            return cut(param, tensor.clone()) if tensor.numel() == self.weights[param].numel() else tensor.clone()

        entry = map_tensors(start, entry)
        for key, value in real.items() if self._is_warm and isinstance(real, dict) else ():
            if key == "step" and isinstance(value, Tensor) and isinstance(entry.get(key), Tensor):
                entry[key].copy_(value)
            elif isinstance(value, bool | str) or (isinstance(value, int | float) and entry.get(key, 1) in (0, 1)):
                entry[key] = value
        return entry

    @contextlib.contextmanager
    def _undone(self, entries: Entries) -> Iterator[list[Holder]]:
        """Inside, the optimizer has these entries, no hooks, and copies of whatever else its step might change."""
        optimizer, device = self.optimizer, self.lender.device
        holders, params, states = holders_of(optimizer), parameters_of(optimizer), tables_of(optimizer)
        _make_iterators_copyable(holders)
        saved, kept = list(map(dict, holders)), set(map(id, [*holders, *params]))
        python_state, numpy_state, call = random.getstate(), numpy.random.get_state(), _hooks.observer
        try:
            _hooks.observer = None
            for holder in holders:
                is_state = any(holder is state for state in states)
                for key, value in list(holder.items()):
                    if isinstance(key, Tensor) and (is_state or not self._can_reuse(value)):
                        del holder[key]
                        continue
                    is_hooks = isinstance(key, str) and key.startswith("_optimizer_step_") and key.endswith("_hooks")
                    if (copied := {} if is_hooks else self._copy(value, kept)) is not value:
                        holder[key] = copied
            for state, own in zip(states, entries, strict=True):
                state.update(own)
            for group in groups_of(optimizer):
                if isinstance(rate := group.get("lr"), Tensor | int | float):
                    group["lr"] = rate.clamp(min=_LEAST_RATE) if isinstance(rate, Tensor) else max(rate, _LEAST_RATE)
            with (
                torch.random.fork_rng([device] if device.type == "cuda" else []),
                _stance_lock,
                torch.compiler.set_stance("force_eager"),  # the step may compile its own code, for each shape
                torch.no_grad(),
            ):
                yield holders
        finally:
            for holder, old in zip(holders, saved, strict=True):
                for key in holder.keys() - old.keys():
                    del holder[key]
                for key, value in old.items():
                    if holder.get(key, old) is not value:
                        holder[key] = value
            random.setstate(python_state)
            numpy.random.set_state(numpy_state)
            _hooks.observer = call

    def _copy(self, value: Any, kept: Collection[int] = ()) -> Any:
        if id(value) in kept or isinstance(value, torch.nn.Parameter):
            return value
        if isinstance(value, Tensor):
            if value.shape not in self._shapes:
                return map_tensors(lambda each: each.detach().clone(), value)
            dtype = torch.promote_types(value.dtype, torch.float32) if value.is_floating_point() else value.dtype
            return torch.ones(self._shape_for(value.shape), dtype=dtype, device=self.lender.device)
        if type(value) in (list, tuple):
            return type(value)(self._copy(each, kept) for each in value)
        if type(value) in (dict, collections.defaultdict, collections.OrderedDict):
            value = copy.copy(value)
            value.update({key: self._copy(each, kept) for key, each in value.items()})
        elif isinstance(value, set | collections.deque | _TEE):
            return copy.copy(value)
        return copy.deepcopy(value) if isinstance(value, _GENERATORS) else value

    def differ(self, first: Outcome, second: Outcome, params: Sequence[Tensor], cut: Any, tolerance: float) -> bool:
        """Whether `second` is not the `cut` of `first`, to within a share of the update."""
        for param in params:
            expected = first.weights[param]
            margin = tolerance * float((expected - self.weights[param]).abs().nan_to_num(0, 0, 0).max())
            if not second.weights[param].allclose(cut(param, expected), 1e-6, margin, equal_nan=True):
                return True
        return first.numbers != second.numbers


def trials(
    optimizer: Optimizer, device: torch.device, sizes: Sequence[Any], keeps_places: bool, widens: bool = False
) -> Iterator[Trial]:
    """Ways to set one up, the cheapest first. On the CPU it makes no GPU wait."""
    devices = dict.fromkeys([torch.device("cpu"), device])
    for place, limits, reuses_state in itertools.product(devices, sizes, (False, True)):
        yield Trial(optimizer, Lender(place, keeps_places), limits, reuses_state, widens)


def _kinds_of(optimizer: Optimizer) -> list[list[Tensor]]:
    """The trained parameters by group, dimensions and flags such as use_muon, any of which may choose the update."""
    kinds: dict[object, list[Tensor]] = {}
    for number, group in enumerate(optimizer.param_groups):
        usable = [p for p in group["params"] if p.numel() and (p.is_floating_point() or p.is_complex())]
        for param in [param for param in usable if param.requires_grad] or usable:
            entry = optimizer.state.get(param)
            notes = [*vars(param).items(), *(entry.items() if isinstance(entry, dict) else ())]
            flags = frozenset((key, value) for key, value in notes if isinstance(value, bool))
            kinds.setdefault((number, param.dim(), flags), []).append(param)
    return list(kinds.values())


def _seed(device: torch.device, seed: int) -> None:
    random.seed(seed)
    numpy.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.manual_seed(seed)


def _make_iterators_copyable(holders: Sequence[Holder]) -> None:
    """Puts a tee in the place of a generator or an itertools.count. What a copy draws from it, it then yields again."""
    tees: dict[Any, Any] = {}
    for holder in holders:
        for key, value in list(holder.items()):
            if type(value).__module__ in ("builtins", "itertools") and isinstance(value, Iterator):
                holder[key] = value if isinstance(value, _TEE) else tees.setdefault(value, itertools.tee(value, 1)[0])


def _scalars(holders: Sequence[Holder]) -> list[str]:
    tensors = [value for holder in holders for value in holder.values() if type(value) is Tensor]
    return [repr(tensor.item()) for tensor in tensors if tensor.numel() == 1]


def _tallies(holders: Sequence[Holder]) -> list[object]:
    lists = [value for holder in holders for value in holder.values() if isinstance(value, list | collections.deque)]
    counts = [(len(value), [each for each in value if type(each) is int]) for value in lists]
    iterators = [value for holder in holders for value in holder.values() if isinstance(value, _TEE)]  # never equal
    return [counts, iterators, _scalars(holders)]
