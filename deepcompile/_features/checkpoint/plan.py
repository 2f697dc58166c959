"""Plans a save: the blocks that each tensor is stored as, and the rank that writes each. It needs no process group.

torch's own planner takes in every rank's blocks on rank 0, which is far slower: see benchmarks/save_planning.py.
"""

import collections
import dataclasses
from collections.abc import Iterable, Sequence

import numpy
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import TensorProperties

from .dcp.ranges import FlatRange, Runs, block_places, in_whole, shape_of, whole_runs


@dataclasses.dataclass
class Plan:
    index: dcp.Metadata
    keys: list[list[str]]  # by rank, the keys whose shards it writes


def offer(shards: dict[str, FlatRange]) -> numpy.ndarray:
    """Where this rank's values start and stop in each tensor, by sorted key."""
    ranges = [(shard.start, shard.start + shard.is_saved * len(shard.values)) for _, shard in sorted(shards.items())]
    return numpy.array(ranges, dtype=numpy.int64).reshape(-1, 2)


def local_runs(shards: dict[str, FlatRange]) -> dict[str, Runs]:
    """Where this rank's local tensors lie, if the model has DTensors."""
    return {key: shard.split.runs for key, shard in shards.items() if shard.split}


def plan_save(shards: dict[str, FlatRange], offers: list[numpy.ndarray], runs: Sequence[dict[str, Runs]] = ()) -> Plan:
    """Deals the ranges out to their holders, alike on every rank. `shards` give the shapes; the rest is by rank."""
    plan = Plan(dcp.Metadata({}, planner_data={}), [[] for _ in offers])
    known_chunks: dict[tuple, list[dcp.ChunkStorageMetadata]] = {}  # most layers are cut alike
    ranges, load = dict(zip(sorted(shards), numpy.stack(offers, axis=1), strict=True)), [0] * len(offers)
    for key in sorted(ranges, key=lambda key: -shards[key].shape.numel()):  # the small ones even out the load
        shard, holders = shards[key], _holders(ranges[key], [each[key] for each in runs if shards[key].split])
        cut = shard.shape, tuple(shard.order), *holders
        if cut not in known_chunks:
            places = [place for held in holders for place in _places(shard, *held)]
            if not covers(shard.shape, places):
                raise RuntimeError(
                    f"the ranks that save don't hold each element of {key} in one shard. Prepare the whole model on "
                    "one process group, or save each prepared part by itself."
                )
            known_chunks[cut] = [dcp.ChunkStorageMetadata(torch.Size(at), torch.Size(size)) for at, size in places]
        stored = dcp.TensorStorageMetadata(TensorProperties(shard.values.dtype), shard.shape, known_chunks[cut])
        plan.index.state_dict_metadata[key] = stored
        for (start, stop, _), ranks in holders.items():
            writer = min(ranks, key=load.__getitem__)
            plan.keys[writer].append(key)
            load[writer] += (stop - start) * stored.properties.dtype.itemsize
    return plan


def covers(shape: Sequence[int], blocks: Iterable[tuple[Sequence[int], Sequence[int]]]) -> bool:
    """Whether the blocks, as offsets and sizes, hold each element exactly once. Linear in their number.

    In one dimension, count +1 where a block starts and -1 where it stops short of the end. All that remains of blocks
    with no gap or overlap is the +1 at the origin. In more dimensions, each corner counts the product of those signs.
    """
    counts: dict[tuple[int, ...], int] = collections.defaultdict(int)
    for offsets, sizes in blocks:
        corners: list[tuple[tuple[int, ...], int]] = [((), 1)]
        for start, size, length in zip(offsets, sizes, shape, strict=True):
            if not 0 <= start <= start + size <= length:
                return False
            edges = [(at, sign) for at, sign in ((start, 1), (start + size, -1)) if at < length]
            corners = [((*corner, at), product * sign) for corner, product in corners for at, sign in edges]
        for corner, sign in corners:
            counts[corner] += sign
    return 0 in shape or {corner: count for corner, count in counts.items() if count} == {(0,) * len(shape): 1}


def _places(shard: FlatRange, start: int, stop: int, runs: Runs | None) -> list[tuple[list[int], list[int]]]:
    runs = runs or whole_runs(shard.shape)
    blocks = block_places(shape_of(runs), shard.order, start, stop)
    return [(at, size) for block in blocks for at, size, _ in in_whole(runs, *block)]


def _holders(ranges: numpy.ndarray, runs: list[Runs]) -> dict[tuple[int, int, Runs | None], list[int]]:
    """Each range that isn't empty, with the ranks that hold it."""
    holders: dict[tuple[int, int, Runs | None], list[int]] = {}
    for rank, (start, stop) in enumerate(ranges.tolist()):
        if start < stop:
            holders.setdefault((start, stop, runs[rank] if runs else None), []).append(rank)
    return holders
