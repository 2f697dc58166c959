"""What a device's allocator knows and shapes don't tell: the memory of eager code and of other models."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from ..._zero.state import ModelState
from ..._zero.step.optimizers import tables_of
from ..optimizers.entries import tensors_in
from . import host
from .calls import Call
from .ledger import Entry, Ledger
from .memory import MemoryModel, MemoryPlan


def usable(device: torch.device) -> int:
    """The budget "auto": what this rank could have, less a tenth for fragmentation."""
    if device.type != "cuda":
        return int(0.9 * host.share())
    free, total = torch.cuda.mem_get_info(device)
    allowed = total * torch.cuda.get_per_process_memory_fraction(device)
    return int(0.9 * min(free + torch.cuda.memory_reserved(device), allowed))


def reset_peak(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)


class Reading(NamedTuple):
    current: int = 0  # bytes of tensors
    peak: int = 0
    failures: int = 0  # times that memory ran out


def read(device: torch.device) -> Reading:
    """The allocator's counts. A CPU keeps none, and gives zeros."""
    if device.type != "cuda":
        return Reading()
    counts = torch.cuda.memory_stats_as_nested_dict(device)
    tensors = counts["allocated_bytes"]["all"]
    return Reading(tensors["current"], tensors["peak"], counts["num_ooms"])


class Misses:
    """Compares each new peak of the allocator with the memory model's, and books the excess where it arose.

    Before a step's first forward and at a forward's end, it goes to the ledger. Anywhere else it is `unseen`.
    """

    def __init__(self, state: ModelState, ledger: Ledger) -> None:
        self._state, self._ledger = state, ledger
        self._last = read(state.device)._replace(peak=0)
        self._ends: list[tuple[Sequence[Entry], int]] = []  # this step's new forwards, each with the peak so far
        self.was_refused = False
        self.at_start = 0  # bytes beside the model's when its first forward began: the batch, for one

    def _new_peak(self) -> Reading | None:
        """Reads the allocator, if it has a new peak. The peak of a batch that was given up is forgotten."""
        now, last = read(self._state.device), self._last
        if self.was_refused or now.failures > last.failures:
            reset_peak(self._state.device)
            self._last, self._ends, self.was_refused = now._replace(peak=0), [], False
            return None
        return now if now.peak > last.peak else None

    def before_step(self, model: MemoryModel, plan: MemoryPlan) -> bool:
        """Books what ran since the last step, such as an evaluation. Tells whether that needed more than was known."""
        if self._state.steps == 0:
            self.at_start = read(self._state.device).current - self._at_rest(model, plan)
            return False
        if not (now := self._new_peak()):
            return False
        self._last, usage = now, model.usage(plan)
        if now.peak <= sum(usage.values()) + model.unseen:  # the update's own
            return False
        known = self._at_rest(model, plan) + model.unseen + _kept_gradients(model, plan)
        self._ledger.remember([Call(after=now.peak - known)])
        return True

    def _at_rest(self, model: MemoryModel, plan: MemoryPlan) -> int:
        """The bytes of weights and optimizer state that exist now, between steps."""
        usage, buckets = model.usage(plan), map(self._state.runtime.bucket, range(len(model.layout.buckets)))
        gathered = min(sum(each.whole.nbytes for each in buckets if each.whole is not None), usage["gathered weights"])
        return usage["weights"] + gathered + usage["optimizer state"] - self._state_to_come(model, plan)

    def after_forward(self, entries: Sequence[Entry]) -> None:
        if now := self._new_peak():
            self._ends.append((entries, now.peak))

    def after_step(self, model: MemoryModel, plan: MemoryPlan, forwards: Sequence[Sequence[Entry]]) -> int:
        """Books a step's excess to its forwards, and returns the rest as the model's new `unseen`."""
        now, ends, self._ends = self._new_peak(), self._ends, []
        if not now:
            return model.unseen
        self._last, usage, to_come = now, model.usage(plan), self._state_to_come(model, plan)
        standing = now.current + to_come - sum(usage.values()) + usage["optimizer workspace"]
        model = replace(model, unseen=max(model.unseen, standing))
        for entries, peak in ends:
            known = model.fixed(plan) + model.unseen + sum(entry.saved for entry in entries) - entries[-1].gone
            known += _kept_gradients(model, plan)
            self._ledger.remember([*[Call()] * (len(entries) - 1), Call(after=max(peak + to_come - known, 0))])
        predicted = max(sum(self._ledger.peak_of(entries, model, plan).values()) for entries in [[], *forwards])
        return model.unseen + max(now.peak + to_come - predicted, 0)

    def _state_to_come(self, model: MemoryModel, plan: MemoryPlan) -> int:
        """The bytes of state that an optimizer has yet to make, in its first update. A resumed one has made it."""
        if (state := self._state).steps:
            return 0
        tables = [table for each in state.optimizers for table in tables_of(each.optimizer)]
        made = tensors_in([*state.weights.masters.values(), *(list(table.values()) for table in tables)])
        on_device = sum(each.nbytes for each in made if each.device == state.device)
        return max(model.usage(plan)["optimizer state"] - on_device, 0)


def _kept_gradients(model: MemoryModel, plan: MemoryPlan) -> int:
    """The bytes of gradients that the memory model counts during a forward."""
    return model.usage(plan)["gradients"] if model.accumulates or model.keeps_gradients else 0
