"""Runs an optimizer on whole tensors, each on its owner. That is right for any step that treats each on its own.

Weights and masters stay cut into shards, so that nothing but the step knows of owners. Only optimizer.state differs:
it has whole entries for the parameters that this rank owns, and none for the others. The rounds overlap:

    transfers    in 0 | in 1     | out 0, in 2 | out 1    | out 2
    updates           | update 0 | update 1    | update 2 |
"""

import functools
import inspect
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..._zero.state import ModelState
from ..._zero.step.lending import is_lent, stand_in
from ..._zero.step.optimizers import tables_of
from ..._zero.step.state import Work
from ..._zero.weights import with_edits
from ..capture.reading import names_in
from ..offload.optimizer_state import Offload, Parking
from .anatomy import as_one_step, group_numbers
from .custom import CustomOptimizer
from .entries import map_tensors
from .owners import Owners
from .probe import COUPLES, STAGE_0, Needs
from .routes import Arrival, BySlot, Route


class Round(NamedTuple):
    weights: Route
    grads: Route  # those of the same slots that have one


class OwnerOptimizer(CustomOptimizer):
    """Sends each tensor to its owner, steps it there, and sends it back."""

    holds_parts = False

    def __init__(self, optimizer: Optimizer, state: ModelState, needs: Needs, owners: Owners) -> None:
        placement = state.weights.placement
        self.offload = placement if isinstance(placement, Offload) else Offload(state.device)
        self.owners, self._parking = owners, Parking(self.offload)
        self._started: set[int] = set()  # slots that may have state on their owner; the same on all ranks
        self._latest: tuple[object, list[Round]] = None, []
        super().__init__(optimizer, state, needs)

    def more_methods(self) -> dict[str, Callable[..., Any]]:
        members = [] if self.is_known else inspect.getmembers_static(type(self.optimizer), inspect.isfunction)
        own = {name: each for name, each in members if not hasattr(Optimizer, name) and _mentions_state(each)}
        return {name: _refused_on_owners(each, name) for name, each in own.items()} | super().more_methods()

    def owns(self, slot: int) -> bool:
        return self.owners.of[slot] == self.state.shard.index

    def slots_with_state(self) -> set[int]:
        return self._started

    def has_state(self) -> bool:
        return bool(self._started)

    def take_whole_state(self, casts: bool = True) -> None:
        """Keeps the entries that this rank owns. Every rank must have one for the same parameters."""
        params, states = self.state.params, tables_of(self.optimizer)
        self._started = {slot for slot, param in enumerate(params) if any(each.get(param) for each in states)}
        for slot in self._started:
            for entries in states:
                if (entry := entries.pop(params[slot], None)) and self.owns(slot):
                    for key in entry.keys() - {"step"}:
                        entry[key] = map_tensors(functools.partial(self._place, slot, key, casts), entry[key])
                    entries[params[slot]] = entry
            self._relocate_entry(slot)

    def _place(self, slot: int, key: str, casts: bool, value: Tensor) -> Tensor:
        spec, device = self.state.layout.slots[slot].spec, self.state.device
        is_per_weight = type(value) is Tensor and value.shape == spec.size
        dtype = self.dtype_for(slot, key, value) if casts and (is_per_weight or value.itemsize == 2) else value.dtype
        if not is_per_weight:
            return value.to(device, dtype, copy=True)
        return torch.empty_strided(spec.size, spec.stride, dtype=dtype, device=device).copy_(value)

    def relocate(self, bucket: int) -> None:
        if bucket in (masters := self.state.weights.masters):
            masters[bucket] = self.offload.place(masters[bucket], bucket)
        for slot in self.state.layout.buckets[bucket].slots:
            self._relocate_entry(slot)

    def _relocate_entry(self, slot: int) -> None:
        if entries := self._entries_of([slot]):
            self._parking.fetch(entries)()
            self._parking.forget(slot)
            self._park([slot])
            self.offload.finish_step()

    def _entries_of(self, slots: list[int]) -> dict[int, list[dict[str, Any]]]:
        params, states = self.state.params, tables_of(self.optimizer)
        found = {slot: [entry for each in states if (entry := each.get(params[slot]))] for slot in slots}
        return {slot: entries for slot, entries in found.items() if entries}

    def _park(self, slots: list[int]) -> None:
        places = self.state.layout.slots
        self._parking.leave(self._entries_of([slot for slot in slots if places[slot].bucket in self.offload.away]))

    def refuse_use_of_state(self, method: str) -> None:
        """Raises if this rank lacks entries, since nothing could tell whether the method needs them."""
        if self.has_state() and (self.state.layout.shards > 1 or self.offload.away):
            raise RuntimeError(
                f"{type(self.optimizer).__name__}.{method}() uses optimizer.state, but at stages 1 to 3 a rank has "
                "only the entries of the parameters that it updates. If it and step() treat each element on its own, "
                f"and keep no tensor in a list or an object, pass elementwise=True. Otherwise use {STAGE_0}."
            )

    def run_own_code(self, work: Work, method: Callable[[], object], name: str) -> None:
        state, slots = self.state, [slot for slots in work.values() for slot, _ in slots]
        for bucket in work:
            state.weights.ensure_master(bucket)
        self._started.update(slots)
        before, cleared = group_numbers(self.optimizer), set[int]()
        failure = self._run_rounds(self._rounds(slots, name), method, cleared)
        if self.offload.away:
            self.offload.finish_step()
        for bucket in work:
            state.runtime.shard_changed(bucket)
        self.finish(work)
        self._share_outcome(name, failure, group_numbers(self.optimizer) - before, cleared)

    def _rounds(self, slots: list[int], name: str) -> list[Round]:
        state = self.state
        has_grads = state.runtime.has_grads() if name == "step" else [False] * len(state.params)
        if self._latest[0] != (key := (name, slots, has_grads)):
            route = functools.partial(Route, state, self.owners)
            batches = self.owners.rounds(slots) if name == "step" else [slots]  # only step() was tried in rounds
            self._latest = key, [Round(route(each), route([s for s in each if has_grads[s]])) for each in batches]
        return self._latest[1]

    def _run_rounds(self, rounds: list[Round], method: Callable[[], object], cleared: set[int]) -> Exception | None:
        """Updates round by round. A failure is returned after all transfers, or the others would wait for them."""
        failure, leaving = None, None
        arriving = self._fetch(rounds[0])
        with as_one_step(self.optimizer) as rewind:
            for number, current in enumerate(rounds):
                weights, grads = arriving()
                if rounds[number + 1 :]:
                    arriving = self._fetch(rounds[number + 1])
                if (weights or number == 0) and not failure:  # a rank that owns nothing still counts the step
                    rewind()
                    try:
                        cleared |= self.call_in_place(method, self._stand_ins(weights, grads))
                    except Exception as error:
                        failure = error
                if leaving:
                    leaving()
                leaving = self._send_back(current, weights, grads)
                if self.offload.away:
                    self._park(current.weights.owned)
                del weights, grads
        assert leaving
        leaving()
        return failure

    def _fetch(self, current: Round) -> Callable[[], tuple[BySlot, BySlot]]:
        weights = current.weights.to_owners(self._precise_part, "weights to their owners")
        grads = current.grads.to_owners(self.grad_part, "gradients to their owners")
        unpark = self._parking.fetch(self._entries_of(current.weights.owned)) if self.offload.away else None

        def arrive() -> tuple[BySlot, BySlot]:
            if unpark:
                unpark()
            return weights(), grads()

        return arrive

    def _send_back(self, current: Round, weights: BySlot, grads: BySlot) -> Callable[[], None]:
        new_weights = current.weights.from_owners(weights, "weights from their owners")
        # Unknown code may have edited the gradients.
        new_grads: Arrival = dict if self.is_known else current.grads.from_owners(grads, "gradients from their owners")

        def write() -> None:
            for slot, part in new_weights().items():
                self.state.weights.part(slot).copy_(part)
                if (master := self._master_part(slot)) is None:
                    continue
                if master.device == part.device:
                    master.copy_(part)
                else:
                    self.offload.send_back({"": part}, {"": master})
            for slot, part in new_grads().items():
                self.grad_part(slot).copy_(part)

        return write

    def _master_part(self, slot: int) -> Tensor | None:
        master = self.state.weights.masters.get(self.state.layout.slots[slot].bucket)
        return None if master is None else self.piece(slot, master)

    def _precise_part(self, slot: int) -> Tensor:
        """This rank's part of the master, or of the weights if they have none."""
        master, weights = self._master_part(slot), self.state.weights.part(slot)
        return weights if master is None else with_edits(master.to(weights.device, non_blocking=True), weights)

    def _stand_ins(self, weights: BySlot, grads: BySlot) -> BySlot:
        return {slot: stand_in(self.state.params[slot], whole, grads.get(slot)) for slot, whole in weights.items()}

    def _share_outcome(
        self, name: str, failure: Exception | None, changes: set[tuple[int, str, str]], cleared: set[int]
    ) -> None:
        """Tells all ranks what only an owner has seen: a failure, changed group numbers, cleared gradients."""
        state, who = self.state, f"{type(self.optimizer).__name__}.{name}()"
        digest = zlib.crc32(repr(sorted(changes)).encode())
        own = [state.ranks.rank if failure else -1, digest, -digest, bool(cleared)]
        failed, highest, lowest, any_cleared = state.ranks.maximum(own, f"the end of {who}")
        if failure:
            raise failure
        if failed >= 0:
            raise RuntimeError(
                f"{who} raised on rank {failed}, which has the cause. Only some weights were updated, so load a "
                "checkpoint to go on."
            )
        if highest != -lowest:
            raise RuntimeError(COUPLES.format(type(self.optimizer).__name__))
        if any_cleared:
            flags = state.ranks.maximum([slot in cleared for slot in range(len(state.params))], f"the end of {who}")
            for param, is_cleared in zip(state.params, flags, strict=True):
                if is_cleared:
                    param.grad = None


def _mentions_state(method: Callable[..., Any]) -> bool:
    return "state" in names_in(getattr(inspect.unwrap(method), "__code__", method.__code__)).attributes


def _refused_on_owners(method: Callable[..., Any], name: str) -> Callable[..., Any]:
    """Wraps a method so that it raises where it would see all parameters, beside the state of only some."""

    @functools.wraps(method)
    def run(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_lent(optimizer):
            optimizer._deepcompile.refuse_use_of_state(name)
        return method(optimizer, *args, **kwargs)

    return torch.compiler.disable(run)
