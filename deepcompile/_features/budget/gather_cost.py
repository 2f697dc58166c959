"""Times the all-gathers that resident weights would spare."""

import time

import torch

from ..._zero.state import ModelState
from .spending import GatherCost


def measure_gathers(state: ModelState) -> GatherCost:
    """Collective."""
    nanoseconds = []
    buckets = sorted(state.layout.buckets, key=lambda bucket: bucket.nbytes)
    sizes = buckets[0].nbytes, buckets[-1].nbytes
    synchronize = torch.get_device_module(state.device).synchronize
    for size in (sizes[0], *sizes):  # the first run takes up the ranks' skew
        whole = torch.empty(size, dtype=torch.uint8, device=state.device)
        shard = whole[: size // state.layout.shards].clone()
        synchronize(state.device)
        started = time.perf_counter_ns()
        state.in_replica.all_gather(whole, shard, "a timing")
        synchronize(state.device)
        nanoseconds.append(time.perf_counter_ns() - started)
    _, small, large = state.ranks.maximum(nanoseconds, "the cost of a gather")
    per_byte = max(large - small, 1) / max(sizes[1] - sizes[0], 1)
    return GatherCost(max(small - per_byte * sizes[0], 0) / 1e9, per_byte / 1e9)
