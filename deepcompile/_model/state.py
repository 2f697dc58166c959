"""What the package keeps for one model: its layout, its weights and its C++ runtime."""

import warnings
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from .._base import ops
from .._base.config import Config
from .._comm.ranks import Ranks
from .._graph.passes import Pass, reduced_graph
from .._layout.buckets import Layout
from . import registry

if TYPE_CHECKING:
    from .._budget.planner import Planner
    from .._optim.step import ShardOptimizer


class ModelState:
    """Lives as long as any module of the model, or its optimizer, and refers to neither."""

    def __init__(
        self, params: Sequence[nn.Parameter], layout: Layout, ranks: Ranks, config: Config, device: torch.device
    ) -> None:
        self.params, self.layout, self.ranks, self.config, self.device = list(params), layout, ranks, config, device
        self.shard = ranks.rank if config.zero_stage else 0
        self.slot_of = {id(param): slot for slot, param in enumerate(params)}
        self.parts = [layout.part(slot, self.shard)[0] for slot in range(len(params))]
        # By bucket. Both stay empty without prepare(), which leaves the weights where they are.
        self.weights: list[Tensor] = []  # the shard at stage 3, otherwise the whole
        self.masters: dict[int, Tensor] = {}  # the shard in fp32, where `weights` is narrower; maybe on the host
        # Buckets whose `weights` may no longer be the rounding of their masters. An edit of a plain tensor goes unseen.
        self.maybe_edited = set(range(len(layout.buckets))) if config.zero_stage < 3 else set()
        self.optimizers: weakref.WeakSet[ShardOptimizer] = weakref.WeakSet()
        self.planner: Planner | None = None
        self.passes: tuple[Pass, ...] = ()
        self.reduced_graph: reduced_graph.ReducedGraph | None = None
        self.steps = 0
        self.assignments = [0] * len(params)  # to each stage-3 parameter's .data
        self.scales_loss = False  # fp16 is in use, so an overflow is routine
        self.lazy_grads: dict[int, object] = {}  # by slot, a token for the ShardedGrad that is current
        self.unused_grads: set[int] = set()
        self.grad_norms: dict[tuple[int, float], Tensor] = {}  # cleared whenever gradients change

    @property
    def prepared(self) -> bool:
        return self.planner is not None

    def start_runtime(self) -> None:
        extension, config = ops.load(), self.config
        slots = [extension.Slot(s.name, s.bucket, s.offset, s.spec.size, s.spec.stride) for s in self.layout.slots]
        buckets = [
            extension.Bucket(
                bucket.label,
                bucket.numel,
                bucket.dtype,
                bucket.reduce_dtype,
                bucket.master_dtype if self.weights else bucket.dtype,
                self.weights[index] if self.weights else None,
            )
            for index, bucket in enumerate(self.layout.buckets)
        ]
        callbacks = extension.Callbacks(
            _callback(self._new_lazy_grads),
            _callback(self._refuse_capture) if self.device.type == "cuda" else None,
            _callback(self._after_backward),
            _callback(self._check_finite),
        )
        self.runtime = extension.Runtime(
            self.ranks.channel, config.zero_stage, config.debug, self.device, slots, buckets, callbacks
        )
        self.handles: list[Tensor] = self.runtime.handles
        self.slot_of_handle = {handle.data_ptr(): slot for slot, handle in enumerate(self.handles)}
        registry.register_handles(self)

    def attach(self, modules: Iterable[nn.Module]) -> None:
        """From here on, the parameters' gradients go to the runtime."""
        self.runtime.attach(self.params)
        self.scales_loss = any(param.dtype == torch.float16 for param in self.params)
        registry.register(self, modules)

    def own_shard(self, whole: Tensor) -> Tensor:
        """This rank's elements of a whole bucket."""
        length = whole.numel() // self.layout.shards
        return whole.narrow(0, self.shard * length, length)

    def weight_shard(self, bucket: int) -> Tensor:
        return self.weights[bucket] if self.config.zero_stage == 3 else self.own_shard(self.weights[bucket])

    def weight_part(self, slot: int) -> Tensor:
        return self.weight_shard(self.layout.slots[slot].bucket)[self.parts[slot]]

    def precise_shard(self, bucket: int) -> Tensor:
        """This rank's shard at master precision. A weight that was edited since the last step wins."""
        weights = self.weight_shard(bucket)
        if moved := [slot for slot in self.layout.buckets[bucket].slots if self._has_moved(slot)]:
            weights = weights.clone()
            for slot in moved:
                weights[self.parts[slot]] = self.own_part(slot, self.params[slot].detach())
        master = self.masters.get(bucket, weights).to(self.device)
        if self.config.zero_stage == 3 and (held := self.runtime.bucket(bucket)).holds:  # edits go there for now
            weights = self.own_shard(held.whole)
        return adopt_edits(master, weights)

    def _has_moved(self, slot: int) -> bool:
        """Whether the user has assigned to the parameter's .data, which takes it out of its bucket."""
        if self.config.zero_stage == 3:
            return False
        param, place = self.params[slot], self.layout.slots[slot]
        flat, spec = self.weights[place.bucket], place.spec
        if param.data_ptr() == flat.data_ptr() + place.offset * flat.itemsize and param.stride() == spec.stride:
            return False
        if (param.shape, param.dtype, param.device) != (spec.size, flat.dtype, flat.device):
            raise RuntimeError(
                f"{spec.name} changed its shape, dtype or device after prepare(). Make that change before it, "
                "or through its param_dtype= and device=."
            )
        return True

    def reclaim_weights(self) -> None:
        """Call before writing to the buckets' weights."""
        for slot in filter(self._has_moved, range(len(self.params))):
            param, place = self.params[slot], self.layout.slots[slot]
            param.data = place.view(self.weights[place.bucket]).copy_(param.detach().clone())

    def own_part(self, slot: int, whole: Tensor) -> Tensor:
        """This rank's elements of a tensor of the parameter's shape."""
        spec = self.layout.slots[slot].spec
        if whole.stride() != spec.stride:
            whole = whole.new_empty_strided(spec.size, spec.stride).copy_(whole)
        return whole.as_strided((spec.numel,), (1,))[self.layout.part(slot, self.shard)[1]]

    def ensure_master(self, bucket: int) -> None:
        """A bucket that was frozen at prepare() has none until it is trained."""
        dtype = self.layout.buckets[bucket].master_dtype
        if bucket not in self.masters and dtype != self.weights[bucket].dtype:
            assert self.planner
            self.masters[bucket] = self.planner.offload.place(self.weight_shard(bucket).to(dtype), bucket)

    def write_part(self, slot: int, part: Tensor) -> None:
        self.write_master(slot, part)
        if not self.layout.buckets[self.layout.slots[slot].bucket].master_only:
            self.weight_part(slot).copy_(part)

    def write_master(self, slot: int, part: Tensor) -> None:
        bucket = self.layout.slots[slot].bucket
        if bucket in self.masters or self.layout.buckets[bucket].master_only:
            self.masters.get(bucket, self.weights[bucket])[self.parts[slot]].copy_(part)

    def gather(self, shard: Tensor, bucket: int, purpose: str) -> Tensor:
        """A whole bucket from every rank's shard of it. Collective."""
        if self.layout.shards == 1:
            return shard
        label = self.layout.buckets[bucket].label
        self.ranks.meet(f"{purpose}, at {label}")
        whole = shard.new_empty(shard.numel() * self.layout.shards)
        self.ranks.channel.all_gather(whole, shard, label)
        return whole

    def settle(self, purpose: str, flag: bool = False) -> bool:
        """Reduces the gradients that are still local. Collective; tells whether any rank raised `flag`."""
        self.grad_norms.clear()
        return self.runtime.settle(purpose, flag)

    def refuse_inside_gathered(self, call: str) -> None:
        if any(self.runtime.bucket(index).holds for index in range(len(self.weights))):
            raise RuntimeError(f"{call} can't run inside gathered() at stage 3. Leave the context first.")

    def replica_difference(self) -> str | None:
        """Collective, and waits for the device."""
        purpose = "a comparison of the ranks' weights"
        self.ranks.meet(purpose)
        lines = [
            f"{slot.name} with checksum {checksum(param):x}"
            for slot, param in zip(self.layout.slots, self.params, strict=True)
        ]
        return self.ranks.first_difference(lines, purpose)

    def check_replicas(self) -> None:
        if self.config.zero_stage < 3 and (difference := self.replica_difference()):
            raise RuntimeError(
                f"the ranks' weights differ after step {self.steps}: {difference}. Look for an edit of it, or of "
                "its gradient or learning rate, that differs by rank."
            )

    def _new_lazy_grads(self, slots: list[int]) -> list[Tensor]:
        from .sharded.grad import ShardedGrad  # it imports this module

        self.unused_grads.clear()
        return [ShardedGrad.for_slot(self, slot) for slot in slots]

    def _refuse_capture(self) -> None:
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError("a CUDA graph can't replay this model's backward. Run it outside torch.cuda.graph().")

    def _after_backward(self) -> None:
        if self.reduced_graph:
            self.reduced_graph.run(self.runtime, self.handles)

    def _check_finite(self, slot: int) -> None:
        names = self.ranks.collect(
            self.layout.slots[slot].name if slot >= 0 else "", "the check for non-finite gradients"
        )
        found = [
            f"rank {rank}: the first non-finite gradient is that of {name}." for rank, name in enumerate(names) if name
        ]
        if found and self.scales_loss:
            warnings.warn(" ".join(found), stacklevel=1)
        elif found:
            raise RuntimeError("\n".join([*found, "Check that rank's batch, and the layers after that parameter."]))


def step_purpose(optimizer: torch.optim.Optimizer) -> str:
    """Ranks meet for it, and so notice a scheduler that follows each one's own loss."""
    rates: list[Any] = [group.get("lr") for group in optimizer.param_groups]
    on_host = sorted({float(rate) for rate in rates if isinstance(rate, int | float) or getattr(rate, "is_cpu", False)})
    return f"optimizer.step() at lr {', '.join(f'{rate:.6g}' for rate in on_host)}" if on_host else "optimizer.step()"


def adopt_edits(master: Tensor, weights: Tensor) -> Tensor:
    """The master, but for elements whose weight is no longer its rounding."""
    if weights.dtype == master.dtype:
        return weights
    return torch.where(master.to(weights.dtype) == weights, master, weights)


def checksum(tensor: Tensor) -> int:
    words = tensor.detach().contiguous().view(-1).view(torch.uint8 if tensor.itemsize == 1 else torch.int16)
    # Two strides make the sum depend on the order.
    return sum(int(words[::stride].sum()) << shift for stride, shift in ((1, 0), (3, 20))) % 2**64


def _callback(method: Callable[..., Any]) -> Callable[..., Any]:
    """Weak, because the garbage collector can't see a cycle that runs through C++."""
    reference = weakref.WeakMethod(method)

    def call(*args: Any) -> Any:
        if (bound := reference()) is None:
            raise RuntimeError("a model was deleted during its backward. Keep it until backward() returns.")
        return bound(*args)

    return torch.compiler.disable(call)
