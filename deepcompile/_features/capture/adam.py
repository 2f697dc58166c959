"""Records the package's Adam kernel so that each replay takes its rates and step counts from the host."""

import contextlib
from collections.abc import Hashable, Iterator
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.optim import Optimizer

from ..._torch import ops
from ..._zero import kernels
from ..._zero.step.fused_adam import FusedAdam, has_kernel, is_plain_adam

_ROW_LENGTH = 7  # the numbers that a launch takes from the host


def fused_adam_of(optimizer: Optimizer) -> FusedAdam | None:
    """The optimizer's FusedAdam, if its whole step is the kernel."""
    if not (held := getattr(optimizer, "_deepcompile", None)):
        return None
    state = held.state
    has_kernels = all(has_kernel(bucket, state.device) for bucket in state.layout.buckets if bucket.trainable)
    return held.adam if is_plain_adam(optimizer) and kernels.available(state.device) and has_kernels else None


def facts_of(adam: FusedAdam) -> tuple[Hashable, Hashable]:
    """Returns what a recorded update takes for granted: where the state is, and which step counts are equal."""
    return ops.load().describe_tensors(adam.held.optimizer.state), _count_positions(adam).tobytes()


def _count_positions(adam: FusedAdam) -> numpy.ndarray:
    """By slot, the position of its step count among the distinct ones."""
    return numpy.unique(adam.counts).searchsorted(adam.counts)


class RecordedUpdates:
    """The Adam updates of one recorded call. Each launch of the kernel reads its numbers from a row of `table`."""

    def __init__(self, launches: int, device: torch.device) -> None:
        self.table = torch.zeros(launches, _ROW_LENGTH, dtype=torch.float32, device=device)
        self.free_rows = iter(self.table)
        self.updates: list[tuple[FusedAdam, numpy.ndarray, list[tuple[int, int]]]] = []  # with slots and launches

    @contextlib.contextmanager
    def recording(self, adam: FusedAdam) -> Iterator[None]:
        """Records the updates made inside. Unequal step counts are set far apart, so no launch joins them by chance."""
        counts, held = adam.counters.clone(), adam.held
        adam.counters.numpy()[:] = _count_positions(adam) * 1024
        held.adam = _RecordedAdam(adam, self)
        try:
            yield
        finally:
            held.adam = adam
            adam.counters.copy_(counts)

    def advance(self) -> list[Any]:
        """Counts the updates of a replay, and gives the table's rows for it."""
        rows = []
        for adam, slots, launches in self.updates:
            adam.counters.numpy()[slots] += 1
            rows += [adam.numbers(group, slot) for group, slot in launches]
        return rows


class _RecordedAdam(FusedAdam):
    """Has each launch read its numbers from the next row of the call's table."""

    def __init__(self, plain: FusedAdam, call: RecordedUpdates) -> None:
        vars(self).update(vars(plain))
        self._plain, self._call = plain, call

    def update_bucket(self, bucket: int, slots: list[tuple[int, int]]) -> None:
        self._launches: list[tuple[int, int]] = []  # each one's group and first slot
        super().update_bucket(bucket, slots)
        self._call.updates.append((self._plain, numpy.array([slot for slot, _ in slots]), self._launches))

    def numbers(self, group: int, slot: int) -> Tensor:
        self._launches.append((group, slot))
        return next(self._call.free_rows)
