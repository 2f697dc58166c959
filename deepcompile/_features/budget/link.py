"""What a collective costs, and how that is measured."""

import math
import time
import weakref
from typing import Any, NamedTuple

import torch

from ..._zero.ranks.ranks import Ranks

_measured: "weakref.WeakKeyDictionary[Any, Link]" = weakref.WeakKeyDictionary()  # by collectives
_IN_A_ROW = 4


class Link(NamedTuple):
    latency: float  # seconds
    bytes_per_second: float  # NCCL's "bus bandwidth": what each rank sends

    def seconds(self, nbytes: float, ranks: int) -> float:
        """For an all-gather or a reduce-scatter of a bucket of this size. An all-reduce is one of twice the size."""
        return self.latency + nbytes * (ranks - 1) / ranks / self.bytes_per_second if ranks > 1 else 0


def measure(collectives: Any, ranks: Ranks, size: int) -> Link:
    """Times all-gathers in a group of `size` of the ranks, once. All get the slowest group's figures. Collective."""
    if size == 1:
        return Link(0, float("inf"))
    if collectives not in _measured:
        ranks.meet("a timing of the link")
        shards = 16, (2**27 if ranks.device.type == "cuda" else 2**20) // size // 16 * 16 + 32
        times = [min(_time(collectives, ranks.device, shard, size) for _ in range(3)) for shard in shards]
        small, large = (each / 1e9 for each in ranks.maximum(times, "a timing of the link"))
        _measured[collectives] = Link(small, shards[1] * (size - 1) / max(large - small, large / 2))
    return _measured[collectives]


def _time(collectives: Any, device: torch.device, shard_bytes: int, size: int) -> int:
    """Nanoseconds for one all-gather."""
    whole = torch.empty(shard_bytes * size, dtype=torch.uint8, device=device)
    shard, synchronize = whole[:shard_bytes].clone(), torch.get_device_module(device).synchronize
    synchronize(device)
    started = time.perf_counter_ns()
    for _ in range(_IN_A_ROW):
        collectives.all_gather(whole, shard, "a timing")
    synchronize(device)
    return (time.perf_counter_ns() - started) // _IN_A_ROW


def keep_busy(collectives: Any, ranks: Ranks, size: int, seconds: float) -> None:
    """Queues all-gathers that take about so long. Collective."""
    link = measure(collectives, ranks, size)
    whole = torch.empty(size, 2**29 // size // 16 * 16, dtype=torch.uint8, device=ranks.device)
    shard, each = whole[0].clone(), link.seconds(whole.nbytes, size)
    for _ in range(math.ceil(seconds / each) if each else 0):
        collectives.all_gather(whole.view(-1), shard, "a timing")
