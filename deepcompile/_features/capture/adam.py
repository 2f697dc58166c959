"""Records the package's Adam kernel so that each replay takes its rates and step counts from the host."""

import contextlib
import functools
from collections.abc import Hashable, Iterator
from typing import Any

import numpy
from torch import Tensor
from torch.optim import Optimizer

from ..._torch import ops
from ..._zero import kernels
from ..._zero.step.fused_adam import FusedAdam, has_kernel, is_plain_adam
from .observed import CallObserver

ROW_LENGTH = 7  # the numbers that a launch takes from the host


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


@contextlib.contextmanager
def recording(adam: FusedAdam, call: CallObserver) -> Iterator[None]:
    """Records the updates made inside. Step counts that differ are set far apart, so no launch joins them by chance."""
    counts, held = adam.counters.clone(), adam.held
    adam.counters.numpy()[:] = _count_positions(adam) * 1024
    held.adam = _RecordedAdam(adam, call)
    try:
        yield
    finally:
        held.adam = adam
        adam.counters.copy_(counts)


def _count_positions(adam: FusedAdam) -> numpy.ndarray:
    """By slot, the position of its step count among the distinct ones."""
    return numpy.unique(adam.counts).searchsorted(adam.counts)


class _RecordedAdam(FusedAdam):
    """Has each launch read its numbers from the next row of the call's table."""

    def __init__(self, plain: FusedAdam, call: CallObserver) -> None:
        vars(self).update(vars(plain))
        self._plain, self._call = plain, call

    def update_bucket(self, bucket: int, slots: list[tuple[int, int]]) -> None:
        self._launches: list[tuple[int, int]] = []  # each one's group and first slot
        super().update_bucket(bucket, slots)
        updated = numpy.array([slot for slot, _ in slots])
        self._call.steps.append(functools.partial(_replay, self._plain, updated, self._launches))

    def numbers(self, group: int, slot: int) -> Tensor:
        self._launches.append((group, slot))
        return self._call.next_row()


def _replay(adam: FusedAdam, slots: numpy.ndarray, launches: list[tuple[int, int]]) -> list[Any]:
    """Counts a replayed update, and gives its rows."""
    adam.counters.numpy()[slots] += 1
    return [adam.numbers(group, slot) for group, slot in launches]
