"""What the package keeps for one model."""

import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import _hooks
from .._torch import forks
from .agreement import Agreement
from .config import Config
from .gradients import Gradients
from .layout import Layout, Shard
from .ranks.ranks import Ranks
from .weights import Weights


class ModelState:
    """One model's layout, ranks, weights and gradients. Its modules and optimizers keep it alive."""

    def __init__(
        self, params: Sequence[nn.Parameter], layout: Layout, ranks: Ranks, config: Config, groups: Any = None
    ) -> None:
        self.params, self.layout, self.ranks, self.config = list(params), layout, ranks, config
        self.device, self.is_split = ranks.device, layout.slots[0].spec.split is not None
        self.job = ranks  # those that hold the whole model between them: more, under tensor parallelism
        self.slot_of = {id(param): slot for slot, param in enumerate(params)}
        self.shard = Shard(layout, ranks.rank % layout.shards)
        # The collectives of the ranks that share one copy of the state (at stage 0, all), and of those that have the
        # same shard of it. By a bucket's spread.
        self.groups = {1: groups or (ranks.collectives, ranks.alone)}
        self.in_replica = self.groups[1][0]
        self.agreement = Agreement(ranks)
        self.weights = Weights(self.params, self.shard, config, self.device)
        self.gradients = Gradients(self.shard, ranks, config, self.device)
        self.runtime: Any = None  # in C++; see runtime.py
        self.handles: list[Tensor] = []  # by slot
        self.prepared = False  # if not, the backend has found the model by itself
        self.uses_no_sync = False
        self.gathers_early: Collection[int] = ()  # resident buckets whose gather starts inside step(); all ranks agree
        self.optimizers: weakref.WeakSet[Any] = weakref.WeakSet()  # a ShardOptimizer for each
        self.features: list[_hooks.Feature] = []  # that have a say before each update
        self.passes: tuple[Callable[..., None], ...] = ()  # the user's
        self.reduced_graph: Any = None  # runs at the end of a backward, if there is math on reduced gradients
        self.steps = self.backwards_at_step = 0  # the latter is runtime.backwards at the end of the last step
        forks.keep_in_children(self)

    @property
    def is_mesh(self) -> bool:
        """Whether the state is both sharded and replicated."""
        return self.config.shards_state and self.layout.replicas > 1

    @property
    def gathers_weights(self) -> bool:
        """Whether a forward needs other ranks."""
        return self.config.shards_weights and self.layout.shards > 1

    def begin_step(self, purpose: str) -> None:
        """Completes the gradients, and lets the features meet if any wants to. Collective."""
        if self.gradients.flush(purpose, any([feature.wants_meeting() for feature in self.features])):
            for feature in self.features:
                feature.meet()

    def end_step(self) -> None:
        self.steps, self.backwards_at_step = self.steps + 1, self.runtime.backwards
        self.gradients.norms.clear()
        self.agreement.end_step()
        self.runtime.sample_waits((self.steps < 5 or self.steps % 32 == 0) and not _hooks.observer)  # for explain()

    def gather(self, shard: Tensor, bucket: int, purpose: str) -> Tensor:
        """A whole bucket from every rank's shard of it. Collective."""
        if (shards := self.layout.shards_of(bucket)) == 1:
            return shard
        label, spread = self.layout.buckets[bucket].label, self.layout.buckets[bucket].spread
        self.ranks.meet(f"{purpose}, at {label}")
        with torch.inference_mode(False):  # the runtime writes to it outside that mode
            whole = shard.new_empty(shard.numel() * shards)
        self.groups[spread][0].all_gather(whole, shard, label)
        return whole

    def broadcast(self, tensor: Tensor, spread: int) -> None:
        """Gives the ranks that hold a weight the values of the first of them. Collective."""
        for group in self.groups[spread] if spread > 1 else [None]:
            self.ranks.broadcast(tensor, group)

    def broadcast_copies(self, slots: Iterable[int]) -> None:
        """Gives rank 0's values to the other data-parallel groups too, where tensor parallelism leaves those whole."""
        for slot in slots if self.job.size > self.ranks.size else ():
            if (split := self.layout.slots[slot].spec.split).largest == split.shape:
                self.job.broadcast(values := self.params[slot].data.to(self.device))
                self.params[slot].data.copy_(values)
