"""Python's side of the reduced gradients: flushing, norms and clipping."""

from typing import Any

import torch
from torch import Tensor

from . import kernels
from .config import Config
from .layout import Shard
from .ranks.ranks import Ranks


class Gradients:
    highest_order = 1e308  # that norm() takes

    def __init__(self, shard: Shard, ranks: Ranks, config: Config, device: torch.device) -> None:
        self._layout, self._ranks, self._device = shard.layout, ranks, device
        self._are_plain = not config.shards_state  # so nothing of ours stands between the user and param.grad
        self.runtime: Any = None
        self.scales_loss = False  # fp16 is in use, so an overflow is routine
        self.tokens: dict[int, object] = {}  # by slot; names the ShardedGrad that is current
        self.unused: set[int] = set()  # slots whose ShardedGrad turned out to have no gradient behind it
        self.norms: dict[tuple[int, float], Tensor] = {}  # cleared whenever gradients change

    def flush(self, purpose: str, flag: bool = False) -> bool:
        """Reduces the gradients that are still local. Collective; tells whether any rank raised `flag`."""
        self.norms.clear()
        return self.runtime.flush(purpose, flag)

    def norm(self, slot: int, order: float) -> Tensor:
        """The norm of one whole gradient, after a flush. One collective finds it for all slots."""
        if self._are_plain:  # their edits would not clear the cache
            return kernels.norms([self.runtime.wait_grad(slot)], order)[0]
        key = self.runtime.backwards, order
        if key not in self.norms:
            self._ranks.meet(f"the norm of {self._layout.slots[slot].name}.grad")
            parts = [self._own_share(self.runtime.wait_grad(index)) for index in range(len(self._layout.slots))]
            self.norms = {key: self._total(kernels.norms(parts, order).double() ** order) ** (1 / order)}
        return self.norms[key][slot].clone()

    def clip(self, max_norm: float) -> Tensor:
        """Scales all gradients to at most this 2-norm, after a flush, and returns the norm that they had."""
        self.runtime.apply_scale()
        reduced = (self.runtime.bucket(index).reduced for index in range(len(self._layout.buckets)))
        shards = [shard for shard in reduced if shard is not None]
        norm = self._total(kernels.sum_of_squares(self._counted(shards), self._device)).sqrt()
        # A NaN factor would spoil the padding too, which zero_grad(set_to_none=False) does not clear.
        factor = (max_norm / (norm + 1e-6)).clamp(max=1.0).nan_to_num(1.0)
        if self._are_plain and kernels.can_clip(shards, self._device):
            kernels.scale(shards, factor)
        else:
            self.runtime.scale = factor  # the update applies it, unless a gradient is read first
        if self._are_plain:
            self.runtime.apply_scale()
        return norm

    def _counted(self, shards: list[Tensor]) -> list[Tensor]:
        return list(map(self._own_share, shards))

    def _own_share(self, flat: Tensor) -> Tensor:
        """The elements of a shard that this rank counts, since its replicas hold the same ones."""
        replicas = self._layout.replicas
        return flat if replicas == 1 else Shard.cut(flat, replicas, self._ranks.rank // self._layout.shards)

    def _total(self, sums: Tensor) -> Tensor:
        self._ranks.collectives.sum(sums, "the gradients' norms")
        return sums
