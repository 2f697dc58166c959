"""Runs an optimizer's step on small random weights, as one process would and as a rank would, and undoes its effects.

It runs the optimizer itself, on a few of its own parameters, so it sees every setting as the next real step will.
"""

import collections
import contextlib
import copy
import functools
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
from ..._torch import extras
from ..._zero.step.lending import stand_in
from ..._zero.step.optimizers import groups_of, parameters_of, tables_of, unhooked_step
from .anatomy import Holder, as_one_step, group_numbers, holders_of
from .entries import map_tensors, tensors_in
from .lender import Lender

LARGE, SMALL = (136, 160), (8, 12)  # the most rows and columns of a weight; some optimizers single out large matrices
STEPS = 0, 1, 2
_EXACT = 1e-3  # a share of an update
_LEAST_RATE = 0.05  # a warm-up may start at zero
_GENERATORS = torch.Generator, random.Random, numpy.random.Generator, numpy.random.RandomState
_TEE: Any = type(itertools.tee(())[0])
_stance_lock = threading.RLock()  # the compiler has one stance for all threads

Step = Callable[[], object]
Cut = Callable[[Tensor, Tensor], Tensor]  # takes a parameter and a tensor of its trial's shape
Entries = list[dict[Tensor, Any]]  # for each of tables_of(), by parameter


class Outcome(NamedTuple):
    weights: dict[Tensor, Tensor]
    entries: Entries
    numbers: object  # in the groups
    tallies: object  # counts that as_one_step() can't set back


class Communicates(Exception):
    """Stops a step at a collective. Ranks may try different things, or not try at all."""


class _NoCollectives(extras.TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in op.namespace:
            raise Communicates(op.overloadpacket.__name__.strip("_"))
        return op(*args, **(kwargs or {}))


def _uncut(param: Tensor, whole: Tensor) -> Tensor:
    return whole


class Trial:
    """Steps the first and last parameter of each kind. They are dealt to two `sides`, of which a rank has one.

    With `reuses_state`, what the optimizer already has in its parameters' shapes is used, in small.
    With `widens`, a single weight becomes several, so that its state can be told from counters.
    """

    def __init__(
        self, optimizer: Optimizer, lender: Lender, limits: Sequence[int], reuses_state: bool, widens: bool
    ) -> None:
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
        self.failure: Exception | None = None  # of the last run that failed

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

    @functools.cached_property
    def outcome(self) -> Outcome | None:
        """The result of one process on quiet gradients."""
        return self.run()

    def warm_up(self, step: Step | None = None) -> bool:
        """Makes later runs start from the state that one step leaves, with the real entries' counts and flags."""
        if not self._is_warm and (first := self.run(step, STEPS[:1])):
            self._entries, self._is_warm = first.entries, True
        return self._is_warm

    def rank_matches(
        self,
        wholes: list[Outcome],
        side: int,
        parts: bool,
        rounds: bool,
        step: Step | None = None,
        steps: Sequence[int] = STEPS,
        tolerance: float = _EXACT,
    ) -> bool:
        """Whether a rank that has one side, or flat `parts` of it, gets these outcomes of one process.

        With `rounds`, it first calls step() on the other side.
        """
        own, others = self.sides[side], self.sides[1 - side]

        def cut(param: Tensor, whole: Tensor) -> Tensor:
            margin = whole.numel() // 4
            return whole.flatten()[margin : whole.numel() - margin if param in set(own) else margin] if parts else whole

        rank = self.run(step, steps, [others, own] if rounds else [others + own if parts else own], cut=cut)
        once = self.run(step, steps, cut=cut) if rounds else rank
        if not (rank and once) or rank.tallies != once.tallies:
            return False
        return not any(self.differ(whole, rank, own, tolerance, cut) for whole in wholes)

    def differ(
        self, first: Outcome, second: Outcome, params: Sequence[Tensor], tolerance: float = _EXACT, cut: Cut = _uncut
    ) -> bool:
        """Whether `second` is not the `cut` of `first`, to within a share of the update."""
        for param in params:
            expected, actual = cut(param, first.weights[param]), second.weights[param]
            margin = tolerance * float((first.weights[param] - self.weights[param]).abs().nan_to_num(0, 0, 0).max())
            if not actual.allclose(expected, 1e-6, margin, equal_nan=True):
                return True
        return first.numbers != second.numbers

    def run(
        self,
        step: Step | None = None,
        steps: Sequence[int] = STEPS,
        calls: Sequence[Sequence[Tensor]] | None = None,
        loud: tuple[int, float] | None = None,
        cut: Cut = _uncut,
    ) -> Outcome | None:
        """Takes the `steps`, each as these `calls` or as one on all parameters. Returns None if that fails.

        `loud` is a side, whose weights are larger, and a factor for its gradients from step 1 on.
        """
        optimizer, states = self.optimizer, tables_of(self.optimizer)
        factors = dict.fromkeys(self.sides[loud[0]], loud[1]) if loud else {}
        weights = {p: cut(p, whole * (30 if p in factors else 1)) for p, whole in self.weights.items()}

        def call(params: Sequence[Tensor], number: int) -> None:
            grads = {p: cut(p, self._grads[p][number] * (factors.get(p, 1) if number else 1)) for p in params}
            # An owner gets the weights in new memory each time.
            lent = {p: stand_in(p, weights[p].clone() if calls else weights[p], grads[p]) for p in params}
            with self.lender.lending(optimizer, lent):
                step() if step else unhooked_step(optimizer)(optimizer)
            weights.update({p: tensor.detach() for p, tensor in lent.items()})

        try:
            entries = [
                {p: self._start_entry(p, entry, state.get(p, {}), cut) for p, entry in own.items()}
                for state, own in zip(states, self._entries, strict=True)
            ]
            with self._undone(entries) as holders, contextlib.nullcontext() if step else _NoCollectives():
                _seed(self.lender.device, int(calls is not None))  # a rank draws other numbers than one process
                if callable(train := getattr(type(optimizer), "train", None)):  # or a schedule-free one would not step
                    with self.lender.lending(optimizer, {}):
                        train(optimizer)
                for number in steps:
                    with as_one_step(optimizer) as rewind:
                        for params in calls or [self.params]:
                            rewind()
                            call(params, number)
                entries = [{p: state[p] for p in self.params if p in state} for state in states]
                numbers = group_numbers(optimizer), _scalars(groups_of(optimizer))
                return Outcome(weights, entries, numbers, None if self._is_warm else _tallies(holders))
        except Exception as error:
            self.failure = error.with_traceback(None)
            return None

    def _start_entry(self, param: Tensor, entry: Any, real: Any, cut: Cut) -> Any:
        """A copy of the trial's entry for a run to start from. Once warm, it has the `real` counts and flags."""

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
        """Gives the optimizer these entries, no hooks, and copies of all else that it may change, until leaving."""
        optimizer, device = self.optimizer, self.lender.device
        holders, params, states = holders_of(optimizer), parameters_of(optimizer), tables_of(optimizer)
        _make_iterators_copyable(holders)
        saved, kept = list(map(dict, holders)), set(map(id, [*holders, *params]))
        python_state, numpy_state, observer = random.getstate(), numpy.random.get_state(), _hooks.observer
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
            _hooks.observer = observer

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


def trials(
    optimizer: Optimizer, device: torch.device, sizes: Sequence[Any], keeps_places: bool, widens: bool = False
) -> Iterator[Trial]:
    """Yields each way to set a trial up, the cheapest first: one on the CPU makes no GPU wait."""
    devices = dict.fromkeys([torch.device("cpu"), device])
    for place, limits, reuses_state in itertools.product(devices, sizes, (False, True)):
        yield Trial(optimizer, Lender(place, keeps_places), limits, reuses_state, widens)


def first_to_run(
    optimizer: Optimizer, device: torch.device, size: Sequence[int], keeps_places: bool, widens: bool = False
) -> Trial:
    """The cheapest trial whose step runs or communicates, or else the last."""
    for trial in trials(optimizer, device, [size], keeps_places, widens):
        if trial.outcome or isinstance(trial.failure, Communicates):
            break
    return trial


def grouped(optimizer: Optimizer) -> list[list[Tensor]]:
    """The parameters by group. Groups of a single one count as one group while their settings are equal."""
    found: dict[object, list[Tensor]] = {}
    for number, group in enumerate(optimizer.param_groups):
        settings = (item for item in group.items() if item[0] not in ("params", "param_names"))
        text = repr([(key, v if isinstance(v, int | float | str | tuple) else id(v)) for key, v in settings])
        found.setdefault(text if len(group["params"]) == 1 else number, []).extend(group["params"])
    return list(found.values())


def _kinds_of(optimizer: Optimizer) -> list[list[Tensor]]:
    """The trained parameters by group, dimensions and flags such as use_muon, any of which may choose the update."""
    kinds: dict[object, list[Tensor]] = {}
    for number, params in enumerate(grouped(optimizer)):
        usable = [p for p in params if p.numel() and (p.is_floating_point() or p.is_complex())]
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
