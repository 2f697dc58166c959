"""Where each parameter lives: slots, buckets and shards. Pure arithmetic, the same on every rank.

A bucket is one flat range of elements, cut into equal shards. A slot is a parameter's place in it, in the
parameter's own memory order. A rank's *part* of a slot is what falls into its shard, and may be empty.
Neighbouring ranks own one shard each, and together are a *replica*: rank r owns shard r % shards.
"""

import math
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from .config import Config

ALIGNMENT = 16  # elements; matmuls and Inductor's kernels want aligned pointers


@dataclass(frozen=True)
class Spec:
    """What the layout needs to know of a parameter."""

    name: str
    size: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    trainable: bool = True
    optimizer: int = -1
    param_group: int = -1
    block: str = ""  # at stage 3, parameters of different blocks don't share a bucket
    split: Any = None  # in a model that is split between ranks, what part of the true tensor this is
    spread: int = 1  # so many neighbouring ranks hold different parts, as of experts, and so fewer share this one

    @property
    def numel(self) -> int:
        return math.prod(self.size)


@dataclass(frozen=True)
class Slot:
    spec: Spec
    bucket: int
    offset: int

    @property
    def name(self) -> str:
        return self.spec.name

    def view(self, flat: torch.Tensor) -> torch.Tensor:
        """The parameter's place in a whole bucket."""
        return with_own_storage(flat.as_strided(self.spec.size, self.spec.stride, flat.storage_offset() + self.offset))


@dataclass(frozen=True)
class Bucket:
    label: str
    slots: tuple[int, ...]  # by offset
    numel: int
    dtype: torch.dtype
    reduce_dtype: torch.dtype
    trainable: bool  # when the layout was made
    master_only: bool  # no 16-bit shard is kept: each gather casts the master afresh
    spread: int = 1  # as in Spec

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    @property
    def master_dtype(self) -> torch.dtype:
        return torch.float32 if self.dtype in (torch.float16, torch.bfloat16) else self.dtype

    def stored_dtype(self, master_is_away: bool) -> torch.dtype:
        """The dtype of the weights that a rank keeps. A gather can't cast a master that lives elsewhere."""
        return self.master_dtype if self.master_only and not master_is_away else self.dtype


@dataclass(frozen=True)
class Layout:
    slots: tuple[Slot, ...]  # in the order of the specs
    buckets: tuple[Bucket, ...]  # last parameters first, as backward tends to reach them
    shards: int
    replicas: int

    @property
    def usual_bucket_bytes(self) -> int:
        return statistics.median_high(bucket.nbytes for bucket in self.buckets)

    def shards_of(self, bucket: int) -> int:
        return max(self.shards // self.buckets[bucket].spread, 1)

    def shard_numel(self, bucket: int) -> int:
        return self.buckets[bucket].numel // self.shards_of(bucket)

    def part(self, slot: int, shard: int) -> tuple[slice, slice]:
        """Where a shard's part of a slot lies: as a range of the shard, and of the flattened parameter."""
        place = self.slots[slot]
        length, numel = self.shard_numel(place.bucket), place.spec.numel
        begin = place.offset - shard // place.spec.spread * length
        in_shard = slice(min(max(begin, 0), length), min(max(begin + numel, 0), length))
        return in_shard, slice(min(max(-begin, 0), numel), min(max(length - begin, 0), numel))


class Shard:
    """What one rank owns of each bucket and slot. All cuts into shards are made here."""

    def __init__(self, layout: Layout, index: int) -> None:
        self.layout, self.index = layout, index
        ranges = [layout.part(slot, index) for slot in range(len(layout.slots))]
        self.parts, self.in_params = [part for part, _ in ranges], [in_param for _, in_param in ranges]

    @staticmethod
    def cut(flat: torch.Tensor, count: int, index: int) -> torch.Tensor:
        """One of `count` aligned pieces. They are equal if the length allows it, as a bucket's does."""
        length = round_up(flat.numel(), ALIGNMENT * count) // count
        return flat[index * length : (index + 1) * length]

    def of_bucket(self, bucket: int, whole: torch.Tensor) -> torch.Tensor:
        return self.cut(whole, self.layout.shards_of(bucket), self.index // self.layout.buckets[bucket].spread)

    def of_param(self, slot: int, whole: torch.Tensor) -> torch.Tensor:
        """The part of a tensor of the parameter's shape."""
        spec = self.layout.slots[slot].spec
        if own_part := getattr(whole, "own_part", None):  # it holds no more than that
            return own_part(self.in_params[slot], spec.stride)
        if whole.stride() != spec.stride:
            whole = whole.new_empty_strided(spec.size, spec.stride).copy_(whole)
        return whole.as_strided((spec.numel,), (1,))[self.in_params[slot]]


def make_layout(specs: Sequence[Spec], config: Config, device_type: str, shards: int, replicas: int = 1) -> Layout:
    """Deals the parameters out to buckets, and gives each its slot."""
    alike = [replace(spec, size=spec.split.largest) if spec.split else spec for spec in specs]  # on all ranks
    bucket_bytes = config.bucket_bytes(device_type, sum(spec.numel * spec.dtype.itemsize for spec in alike))
    members = _fill_buckets(alike if config.shards_weights else [replace(s, block="") for s in alike], bucket_bytes)
    slots: dict[int, Slot] = {}
    buckets = []
    for number, indices in enumerate(members):
        indices.sort(key=lambda index: specs[index].param_group)  # so that one kernel updates a whole group
        offset = 0
        for index in indices:
            slots[index] = Slot(specs[index], number, offset)
            offset += round_up(specs[index].numel, ALIGNMENT)
        names = [specs[index].name for index in indices]
        shown = names if len(names) <= 4 else [*names[:2], f"{len(names) - 3} more", names[-1]]
        first = specs[indices[0]]
        numel = round_up(max(offset, 1), ALIGNMENT * shards)
        label = f"bucket {number} ({', '.join(shown)})"
        dtype, trainable, spread = first.dtype, first.trainable, first.spread
        master_only = config.shards_weights and trainable and shards > spread  # with one shard a gather is free
        reduce_dtype = (dtype.is_floating_point and config.reduce_dtype) or dtype
        buckets.append(Bucket(label, tuple(indices), numel, dtype, reduce_dtype, trainable, master_only, spread))
    return Layout(tuple(slots[index] for index in range(len(specs))), tuple(buckets), shards, replicas)


def _fill_buckets(specs: Sequence[Spec], bucket_bytes: int) -> list[list[int]]:
    """Each bucket's specs, in the order of backward. A block's small part, such as adapters, joins its like."""
    kinds = [(spec.dtype, spec.trainable, spec.optimizer, spec.spread) for spec in specs]
    sizes = [spec.numel * spec.dtype.itemsize for spec in specs]
    of_block, of_part = Counter[str](), Counter[object]()
    for spec, kind, nbytes in zip(specs, kinds, sizes, strict=True):
        of_block[spec.block] += nbytes
        of_part[spec.block, kind] += nbytes
    members: list[list[int]] = []
    filling: dict[object, tuple[list[int], int]] = {}
    for index, spec in reversed(list(enumerate(specs))):
        is_small = spec.block and 16 * of_part[spec.block, kinds[index]] <= of_block[spec.block]
        key = kinds[index], None if is_small else spec.block
        current, filled = filling.get(key, ([], 0))
        most = min(bucket_bytes, of_block[spec.block] // 4) if is_small else bucket_bytes
        if not current or filled + sizes[index] > most:
            current, filled = [], 0
            members.append(current)
        current.append(index)
        filling[key] = current, filled + sizes[index]
    return members


def with_own_storage(dense: torch.Tensor) -> torch.Tensor:
    """The same memory under a storage object that spans nothing else. Savers write whole storages, and tie by them."""
    start = dense.storage_offset() * dense.itemsize
    storage = dense.untyped_storage()[start : start + dense.nbytes]
    return dense.new_empty(0).set_(storage, 0, dense.shape, dense.stride())


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
