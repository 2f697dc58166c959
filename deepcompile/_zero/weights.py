"""This rank's weights and their masters, and the edits that users make to them."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from .._hooks import Placement
from .config import Config
from .homes import Homes
from .kernels import checksum
from .layout import Shard


class Weights:
    """This rank's buckets of weights, and their masters. Empty without prepare(), which leaves parameters alone."""

    def __init__(self, params: list[nn.Parameter], shard: Shard, config: Config, device: torch.device) -> None:
        self._params, self._shard, self._layout = params, shard, shard.layout
        self._sharded, self._device = config.shards_weights, device
        self.runtime: Any = None
        self.flats: list[Tensor] = []  # by bucket: the shard at stage 3, otherwise the whole
        self.masters: dict[int, Tensor] = {}  # by bucket: the shard in fp32, where the flat is narrower
        self.frozen_masters: dict[int, Tensor] = {}  # the same, on the host, until the bucket is first trained
        self.placement, self.moves = Placement(device), 0  # the latter counts the flats that it has replaced
        # Buckets that may no longer be the rounding of their masters. An edit of a plain tensor goes unseen.
        self.maybe_edited = set() if self._sharded else set(range(len(shard.layout.buckets)))
        self.homes = Homes([] if self._sharded else params, self._layout, self.flats)
        self.base: dict[int, int] = {}  # by slot: the checksum of this rank's part of a frozen weight, as it came
        self.assignments = [0] * len(params)  # to each stage-3 parameter's .data

    def shard(self, bucket: int) -> Tensor:
        return self.flats[bucket] if self._sharded else self._shard.of_bucket(bucket, self.flats[bucket])

    def part(self, slot: int) -> Tensor:
        return self.shard(self._layout.slots[slot].bucket)[self._shard.parts[slot]]

    def master(self, bucket: int) -> Tensor:
        """The most precise copy of this rank's shard, on whichever device. It lacks edits since the last step."""
        return self.masters.get(bucket, self.frozen_masters.get(bucket, self.shard(bucket)))

    def has_master(self, bucket: int) -> bool:
        """Whether its parameters are only the rounding of more precise values."""
        return self.master(bucket).dtype != self._layout.buckets[bucket].dtype

    def precise_shard(self, bucket: int) -> Tensor:
        """This rank's shard at master precision. A weight that was edited since the last step wins."""
        weights = self.shard(bucket)
        slots = () if self._sharded else self._layout.buckets[bucket].slots
        if away := [slot for slot in slots if not self.homes.is_home(slot)]:
            weights = weights.clone()
            for slot in away:
                weights[self._shard.parts[slot]] = self._shard.of_param(slot, self._params[slot].detach())
        if (status := self.runtime.bucket(bucket)).holds:  # inside gathered(), edits go to the whole
            weights = self._shard.of_bucket(bucket, status.whole)
        return with_edits(self.master(bucket).to(self._device), weights)

    def reclaim(self) -> None:
        """Makes the buckets hold the parameters' values. Call it before writing to them."""
        self.homes.copy_in()

    def checksums(self, slots: Collection[int]) -> dict[int, int]:
        """By slot, the checksums of this rank's parts at master precision."""
        found: dict[int, int] = {}
        for index, bucket in enumerate(self._layout.buckets):
            if wanted := [slot for slot in bucket.slots if slot in slots]:
                shard = self.precise_shard(index)
                found |= {slot: checksum(shard[self._shard.parts[slot]]) for slot in wanted}
        return found

    def note_base(self) -> None:
        """Notes the frozen weights as they are now, so that it can later be told which of them have changed."""
        self.base = self.checksums({slot for slot, param in enumerate(self._params) if not param.requires_grad})

    def is_inside_gathered(self) -> bool:
        return self._sharded and any(self.runtime.bucket(index).holds for index in range(len(self.flats)))

    def refuse_inside_gathered(self, call: str) -> None:
        if self.is_inside_gathered():
            raise RuntimeError(f"{call} can't run inside gathered() at stage 3. Leave the context first.")

    def ensure_master(self, bucket: int) -> None:
        """Puts the bucket's master where the update needs it. A bucket that was frozen has none there yet."""
        dtype = self._layout.buckets[bucket].master_dtype
        if bucket not in self.masters and dtype != self.flats[bucket].dtype:
            self.masters[bucket] = self.placement.place(self.master(bucket).to(dtype), bucket)
            self.frozen_masters.pop(bucket, None)

    def write_part(self, slot: int, part: Tensor) -> None:
        self.write_master(slot, part)
        self.part(slot).copy_(part)

    def write_master(self, slot: int, part: Tensor) -> None:
        """Sets this rank's part of a slot's master, if it has one apart from its weight."""
        bucket = self._layout.slots[slot].bucket
        if self.has_master(bucket):
            self.master(bucket)[self._shard.parts[slot]].copy_(part)


def with_edits(master: Tensor, weights: Tensor) -> Tensor:
    """The master with the user's edits: an element whose weight is no longer its rounding takes that weight."""
    if weights.dtype == master.dtype:
        return weights
    return torch.where(master.to(weights.dtype) == weights, master, weights)
