"""What the package keeps for one model."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._base import forks
from .._base.config import Config
from .._comm.ranks import Ranks
from .._graph.passes import Pass
from .._graph.passes.reduced_graph import ReducedGraph
from .._layout.buckets import Layout, Shard
from .agreement import Agreement
from .gradients import Gradients
from .weights import Weights


class ModelState:
    """Lives as long as any module of the model, or its optimizer, and refers to neither."""

    def __init__(
        self, params: Sequence[nn.Parameter], layout: Layout, ranks: Ranks, config: Config, device: torch.device
    ) -> None:
        self.params, self.layout, self.ranks, self.config, self.device = list(params), layout, ranks, config, device
        self.slot_of = {id(param): slot for slot, param in enumerate(params)}
        self.shard = Shard(layout, ranks.rank % layout.shards)
        # Without shards, one all-reduce over all ranks does the averaging.
        self.in_replica, self.across_replicas = ranks.mesh(layout.shards if config.shards_state else ranks.size)
        self.agreement = Agreement(ranks)
        self.weights = Weights(self.params, self.shard, config, device)
        self.gradients = Gradients(self.shard, ranks, config, device)
        self.runtime: Any = None  # in C++; see runtime.py
        self.handles: list[Tensor] = []  # by slot
        self.prepared = False
        self.passes: tuple[Pass, ...] = ()
        self.reduced_graph: ReducedGraph | None = None
        self.steps = 0
        self.calls = Counter[str]()  # of captured functions: "replayed", or why they ran plainly
        forks.keep_in_children(self)

    @property
    def is_mesh(self) -> bool:
        """Whether the state is both sharded and replicated."""
        return self.config.shards_state and self.layout.replicas > 1

    def end_step(self) -> None:
        self.steps += 1
        self.agreement.end_step()

    def gather(self, shard: Tensor, bucket: int, purpose: str) -> Tensor:
        """A whole bucket from every rank's shard of it. Collective."""
        if self.layout.shards == 1:
            return shard
        label = self.layout.buckets[bucket].label
        self.ranks.meet(f"{purpose}, at {label}")
        with torch.inference_mode(False):  # the runtime writes to it outside that mode
            whole = shard.new_empty(shard.numel() * self.layout.shards)
        self.in_replica.all_gather(whole, shard, label)
        return whole
