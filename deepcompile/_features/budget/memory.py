"""What a rank's memory holds. Pure arithmetic on a layout."""

import bisect
import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

from ..._zero.config import Config
from ..._zero.layout import Layout
from ..offload.optimizer_state import STAGED_BUCKETS
from ..optimizers.owners import Owners
from .calls import Call, Calls, Tensors
from .host import Host
from .options import BudgetOptions
from .sizes import format_size

_SAFETY = 1.02  # the allocator rounds, and a plan's peak moves a little from step to step
_ANY_HOST = Host()
_FUSED_LOSS = "a fused loss, which makes no logits (Liger's, TRL's fused head, or torch's linear_cross_entropy)"
_AUTO_AT_STAGE_3 = 'zero_stage=3 with "auto" for recompute and the offloads'
MOST_REPLICATED = 1 / 6  # of the budget, below stage 3: a batch may need the rest, and only stage 3 could give it back


@dataclass(frozen=True)
class MemoryPlan:
    prefetch_bytes: int = 0  # as in csrc/compile/schedule/plan.h
    resident: frozenset[int] = frozenset()  # buckets that stay gathered until the weights change
    offloaded: frozenset[int] = frozenset()  # buckets whose optimizer state lives on the host
    local: frozenset[int] = frozenset()  # buckets whose gradients are summed whole inside no_sync(), and sent once
    in_flight: int = 2  # reductions that backward may be ahead of
    runs_on: bool = False  # they may still be under way in the next forward
    hosted: frozenset[int] = frozenset()  # buckets whose shards of weights and gradients live on the host
    parked: int = 0  # bytes of activations that the largest forward sends there

    def describe(self, buckets: int) -> str:
        sets = {"resident": self.resident, "local": self.local, "offloaded": self.offloaded, "hosted": self.hosted}
        parts = [f"{len(each)} {name}" for name, each in sets.items() if each] or ["none resident"]
        reductions = f"{self.in_flight} reductions in flight" + ", into the next forward" * self.runs_on
        parked = f"; {format_size(self.parked)} of activations parked" if self.parked else ""
        return f"{buckets} bucket{'s' * (buckets > 1)}, {', '.join(parts)}; {reductions}{parked}"

    def as_integers(self, buckets: int) -> list[int]:
        """For an exchange between the hosts."""
        sets = self.resident, self.offloaded, self.local, self.hosted
        return [
            self.prefetch_bytes,
            self.in_flight,
            self.runs_on,
            self.parked,
            *(n in each for each in sets for n in range(buckets)),
        ]

    @classmethod
    def from_integers(cls, integers: Sequence[int]) -> Self:
        prefetch_bytes, in_flight, runs_on, parked, *marks = integers
        count = len(marks) // 4
        *sets, hosted = (frozenset(n for n in range(count) if marks[k * count + n]) for k in range(4))
        return cls(prefetch_bytes, sets[0], sets[1], sets[2], in_flight, bool(runs_on), hosted, parked)


@dataclass(frozen=True)
class MemoryModel:
    layout: Layout
    config: Config
    options: BudgetOptions
    state_sizes: Mapping[int, int]  # by bucket, the state tensors for each weight; owners count theirs
    one_pass_step: bool  # a fused kernel does the update, with no temporaries
    accumulates: bool = False  # several backwards a step
    sums_locally: bool = False  # whole gradients wait in fp32 for later backwards, as under no_sync at stage 1
    owners: Sequence[Owners] = ()  # of the optimizers that need whole tensors; the busiest rank counts
    keeps_gradients: bool = False  # a forward has begun before the last step's were freed
    pools_buckets: bool = False  # freed buckets stay with the runtime, as on a CPU
    unseen: int = 0  # bytes that the allocator holds besides: those of eager code and other models
    host: Host = _ANY_HOST

    def offloaded_bytes(self, index: int) -> int:
        """What offloading a bucket moves to the host."""
        return self.state_bytes(index, is_offloaded=True)

    def state_bytes(self, index: int, is_offloaded: bool = False) -> int:
        """Master weights and optimizer state of one bucket."""
        bucket = self.layout.buckets[index]
        tensors = self.state_sizes.get(index, 0) + (bucket.master_dtype != bucket.stored_dtype(is_offloaded))
        return bucket.trainable * tensors * bucket.master_dtype.itemsize * self.layout.shard_numel(index)

    def leanest(self) -> MemoryPlan:
        """One gather ahead, nothing resident, and as much offloaded as the options and the host allow."""
        return self._leanest

    @functools.cached_property
    def _leanest(self) -> MemoryPlan:
        def fill(mode: object, order: list[int], plan_with: Callable[[frozenset[int]], MemoryPlan]) -> MemoryPlan:
            def overflows(last: int) -> bool:
                return sum(self.on_host(plan_with(frozenset(order[: last + 1]))).values()) > self.host.budget

            most = bisect.bisect_left(range(len(order)), True, key=overflows) if mode == "auto" else len(order)
            return plan_with(frozenset(order[:most] if mode else ()))

        options, buckets = self.options, list(range(len(self.layout.buckets)))
        forced = MemoryPlan(
            self.layout.usual_bucket_bytes, hosted=frozenset(buckets * (options.offload_params is True))
        )
        by_state = sorted(buckets, key=self.offloaded_bytes)
        plan = fill(options.offload_optimizer, by_state, lambda chosen: replace(forced, offloaded=chosen))
        return fill(options.offload_params, self.hosting_order(), lambda chosen: replace(plan, hosted=chosen))

    def hosting_order(self) -> list[int]:
        """Frozen buckets go to the host first, since they have no gradients to send there."""
        return sorted(range(len(self.layout.buckets)), key=lambda index: self.layout.buckets[index].trainable)

    def most_parked(self, plan: MemoryPlan) -> int:
        """The bytes that the host has left for activations."""
        if not self.options.offload_activations:
            return 0
        return max(self.host.budget - sum(self.on_host(plan).values()) + plan.parked, 0)

    def on_host(self, plan: MemoryPlan) -> dict[str, int]:
        """The bytes of host memory by kind."""
        state = sum(each.state_bytes() - each.state_bytes(plan.offloaded) for each in self.owners)
        for index in plan.offloaded:
            flat = self.layout.shard_numel(index) * self.layout.buckets[index].master_dtype.itemsize
            state += self.offloaded_bytes(index) // flat * self.host.block(flat)
        shards = 0
        for index in plan.hosted:
            bucket, numel = self.layout.buckets[index], self.layout.shard_numel(index)
            shards += self.host.block(numel * bucket.stored_dtype(index in plan.offloaded).itemsize)
            shards += self.host.block(numel * bucket.master_dtype.itemsize) * bucket.trainable
        return {
            "optimizer state": state,
            "weights and gradients": shards,
            "activations": plan.parked,
            "fp32 values of frozen weights": self.host.frozen_masters,
        }

    def usage(self, plan: MemoryPlan, activations: int = 0) -> dict[str, int]:
        """The most bytes that each kind holds in a step. They don't all peak together."""
        layout, config, shards = self.layout, self.config, self.layout.shards
        everything = range(len(layout.buckets))
        trainable = [bucket for bucket in layout.buckets if bucket.trainable]
        local = [bucket.numel * bucket.reduce_dtype.itemsize for bucket in trainable]
        own = [(each, layout.shard_numel(index)) for index, each in enumerate(layout.buckets) if each.trainable]
        widened = sum(numel * bucket.master_dtype.itemsize for bucket, numel in own)
        reduced = sum(numel * bucket.reduce_dtype.itemsize for bucket, numel in own)
        grads = reduced if config.shards_grads else sum(local)
        if self.accumulates or any(bucket.dtype.itemsize == 2 and self.config.reduce_dtype for bucket in trainable):
            grads = widened + (0 if config.shards_grads else grads)
        if self.sums_locally:
            grads = max(grads, sum(bucket.numel * bucket.master_dtype.itemsize for bucket in trainable))
        # Two buckets on the wire, and the one being filled.
        in_flight = sum(sorted(local)[-3:]) if (config.shards_grads and shards > 1) or self.accumulates else 0
        if config.shards_state and layout.replicas > 1 and self.accumulates:  # shards on their way between replicas
            in_flight += reduced
        if hosted := sum(layout.shard_numel(index) for index in plan.hosted if layout.buckets[index].trainable):
            grads -= grads * hosted // sum(numel for _, numel in own)
            in_flight = max(in_flight, sum(sorted(local)[-3:])) + self._on_way_home(plan)
        gathered = 0
        if config.shards_weights:
            # A lone shard on the device is the whole.
            sent = {n: layout.buckets[n].nbytes for n in everything if layout.shards_of(n) > 1 or n in plan.hosted}
            transient = [nbytes for index, nbytes in sent.items() if index not in plan.resident]
            in_use = max(map(sum, itertools.pairwise([0, *transient])), default=0)  # neighbours are used in turn
            gathered = min(sum(transient), in_use + plan.prefetch_bytes)
            gathered += sum(sent.get(index, 0) for index in plan.resident)
        resident_state = sum(self.state_bytes(index) for index in everything if index not in plan.offloaded)
        resident_state += sum(each.state_bytes(plan.offloaded) for each in self.owners)
        staging = STAGED_BUCKETS * max(map(self.offloaded_bytes, plan.offloaded), default=0)
        stepped = [
            layout.shard_numel(index)
            for index in everything
            if layout.buckets[index].trainable and index not in plan.offloaded
        ]
        staged = max(map(layout.shard_numel, plan.offloaded), default=0)
        temporaries = 0 if self.one_pass_step else 8 * max(sum(stepped), staged)  # fp32 gradients, and one intermediate
        workspace = max(staging + temporaries, self.owners_workspace(plan))
        weights = sum(
            (layout.shard_numel(index) if config.shards_weights else each.numel)
            * each.stored_dtype(index in plan.offloaded).itemsize
            for index, each in enumerate(layout.buckets)
            if index not in plan.hosted
        )
        return {
            "weights": weights,
            "gradients": grads,
            "optimizer state": resident_state,
            "gathered weights": gathered,
            "buckets in flight": in_flight,
            "deferred gradients": self.deferred(plan),
            "activations": activations,
            "optimizer workspace": max(0, workspace - activations - in_flight),
        }

    def replicated(self, shards_state: bool) -> int:
        """The bytes that each rank holds below stage 3: whole weights and fp32 sums, and at stage 0 Adam's state."""
        trained = sum(bucket.numel for bucket in self.layout.buckets if bucket.trainable)
        return sum(bucket.nbytes for bucket in self.layout.buckets) + trained * (4 if shards_state else 16)

    def deferred(self, plan: MemoryPlan) -> int:
        """The bytes of whole gradients that the plan keeps beyond the usual ones."""
        buckets = self.layout.buckets
        sent = sorted((each.numel * each.reduce_dtype.itemsize for each in buckets if each.trainable), reverse=True)
        local = sum(buckets[index].numel * max(buckets[index].reduce_dtype.itemsize, 4) for index in plan.local)
        local -= sum(4 * self.layout.shard_numel(index) for index in plan.local)  # no shard is summed beside them
        if plan.runs_on:
            return local + sum(sent[: plan.in_flight]) + self._on_way_home(plan)
        return local + sum(sent[3 : plan.in_flight + 1])

    def _on_way_home(self, plan: MemoryPlan) -> int:
        """The bytes of a hosted bucket's new sum of gradients, and of the earlier one that is added to it."""
        shards = (self.layout.shard_numel(index) for index in plan.hosted if self.layout.buckets[index].trainable)
        return (8 if self.accumulates else 4) * max(shards, default=0)

    def owners_workspace(self, plan: MemoryPlan) -> int:
        return max((each.workspace_bytes(plan.offloaded) for each in self.owners), default=0)

    def fixed(self, plan: MemoryPlan) -> int:
        """What is there throughout a step."""
        usage = self.usage(plan)
        return usage["weights"] + usage["optimizer state"] + usage["gathered weights"] + usage["deferred gradients"]

    def calls(self, calls: Sequence[Call], hosted: frozenset[int] = frozenset()) -> Calls:
        """The calls, beside this model's gradients, which pile up while backward frees the activations."""
        usage = self.usage(MemoryPlan(hosted=hosted))
        trainable = [bucket for bucket in self.layout.buckets if bucket.trainable]
        elements = sum(bucket.numel for bucket in trainable) or 1
        whole = sum(bucket.numel * bucket.reduce_dtype.itemsize for bucket in trainable)
        begun = max((bucket.numel for bucket in trainable if len(bucket.slots) > 1), default=0)  # it takes all at once

        def gradient_bytes(made: int) -> int:
            share = 1 if self.pools_buckets else min((made + begun) / elements, 1) if made else 0
            piled = usage["gradients"] * (1 if self.accumulates or self.keeps_gradients else share)
            return int(piled + min(share * whole, usage["buckets in flight"]))

        return Calls(calls, gradient_bytes)

    def peak(self, plan: MemoryPlan, calls: Calls, levels: Sequence[int], gone: Sequence[int] = ()) -> dict[str, int]:
        """Bytes by kind, at the moment when their sum is greatest."""
        usage = self.usage(plan)  # from the end of backward on
        gradients, activations = max(calls.moments(levels, gone), key=sum, default=(0, 0))
        if gradients + activations > sum(usage.values()) - self.fixed(plan):
            usage |= {"gradients": gradients, "activations": activations}
            usage |= {"buckets in flight": 0, "optimizer workspace": 0}
        usage["activations"] += self.unseen
        return usage

    def least(self, calls: Sequence[Call], plan: MemoryPlan | None = None, parked: int | None = None) -> dict[str, int]:
        """The peak with all recomputed and parked that can be, by default under the leanest plan."""
        plan, levels = plan or self.leanest(), [0] * len(calls)
        forward, most = self.calls(calls, plan.hosted), self.most_parked(plan) if parked is None else parked
        return self.peak(plan, forward, levels, forward.gone(levels, most) if most else ())

    def accumulating(self) -> "MemoryModel":
        """The same model, in a step of several micro-batches under no_sync()."""
        return replace(self, accumulates=True, sums_locally=not self.config.shards_grads)

    def room(self, budget: int, plan: MemoryPlan) -> int:
        """The bytes that the plan leaves for activations and gradients."""
        return int(budget / _SAFETY) - self.fixed(plan) - self.unseen

    def require_host(self) -> None:
        """Refuses options that put more on the host than it can hold."""
        usage = self.on_host(self.leanest())
        if (least := sum(usage.values())) > self.host.budget:
            remedies = {
                'offload_optimizer="auto"': usage["optimizer state"],
                'offload_params="auto"': usage["weights and gradients"],
                "frozen weights that are built in param_dtype": self.host.frozen_masters,
                "more nodes or a higher limit": True,
            }
            raise BudgetError(
                f"a rank may take {format_size(self.host.budget)} of host memory, nine tenths of its share of the "
                f"node's or the container's, but needs {format_size(least, math.ceil)}: {_parts(usage)}. "
                f"Use {' or '.join(remedy for remedy, helps in remedies.items() if helps)}."
            )

    def require(self, budget: int, usage: Mapping[str, int], calls: Sequence[Call], is_whole: bool = True) -> None:
        """Refuses a budget below this peak of these calls. Unless it `is_whole`, more activations may come."""
        if (least := sum(usage.values())) > budget:
            unknown, most = "", least
            if not is_whole:
                unknown = f" {'More activations' if usage['activations'] else 'Activations'} come on top."
            elif not self.accumulates:  # a step's first forward can't tell whether more will follow
                most = max(least, sum(self.accumulating().least(calls).values()))
                unknown = f" With micro-batches, it is {most} bytes." if most > least else ""
            raise BudgetError(
                f"memory_budget is {format_size(budget)}, but the least that can work is "
                f"{format_size(least, math.ceil)} ({least} bytes): {_parts(usage)}.{unknown}{self._lower_stage(most)} "
                f"{self.advice(budget, usage['activations'], calls)}"
            )

    def _lower_stage(self, least: int) -> str:
        """Says what to allow, if a budget of `least` would let zero_stage="auto" take a stage that needs more."""
        may_drop = self.options.keeps_local and self.config.shards_weights
        if not may_drop or self.replicated(shards_state=True) > MOST_REPLICATED * least:
            return ""
        enough = min(least + self.replicated(shards_state=False), math.ceil(least / (1 - MOST_REPLICATED)))
        return f' With so much, "auto" may take a lower stage: allow {enough} bytes.'

    def advice(self, budget: int, activations: int, calls: Sequence[Call]) -> str:
        """Names the largest tensors at the least peak, and what would make the job fit."""
        lean = self.leanest()
        largest = self.calls(calls, lean.hosted).largest_tensors(self.most_parked(lean)) if calls else []
        named = f"The largest activations at the peak are {'; '.join(map(str, largest))}. " if largest else ""
        remedies = [*[_FUSED_LOSS] * any(map(self._are_logits, largest)), *self._remedies(budget, activations, calls)]
        return f"{named}Raise the budget, or use {' or '.join(remedies)}."

    def _are_logits(self, tensors: Tensors) -> bool:
        """Whether they are as wide as the tallest matrix is tall, and no matrix takes so many inputs."""
        rows, columns = ({slot.spec.size[n] for slot in self.layout.slots if len(slot.spec.size) == 2} for n in (0, 1))
        return len(tensors.shape) > 1 and tensors.shape[-1] == max(rows, default=0) > max(columns, default=0)

    def _remedies(self, budget: int, activations: int, calls: Sequence[Call]) -> list[str]:
        config, may_widen = self.config, self.config.shards_state and self.layout.replicas > 1
        options, lean = self.options, self.leanest()
        with_more_host = replace(self, host=_ANY_HOST)
        host_is_full = sum(with_more_host.least(calls).values()) < sum(self.least(calls, lean).values())
        for_activations = {
            "a smaller batch or shorter sequences": True,
            'recompute="auto"': not options.recompute,
            'offload_activations="auto"': not options.offload_activations and len(calls) > 3,
        }
        for_the_rest = {
            _AUTO_AT_STAGE_3 if options.keeps_local else "a higher zero_stage": not config.shards_weights,
            "offload_optimizer": config.shards_state and not self.options.offload_optimizer,
            "offload_params": config.shards_weights and not options.offload_params,
            "a lower bucket_mb": config.shards_grads,
            "a larger shard_size" if may_widen else "more ranks": config.shards_state,
        }
        remedies = (for_activations if activations else {}) | (for_the_rest if activations < budget else {})
        remedies[f"more host memory (a rank's {format_size(self.host.budget)} are full)"] = host_is_full
        return [remedy for remedy, helps in remedies.items() if helps]


def _parts(usage: Mapping[str, int]) -> str:
    return ", ".join(f"{kind} {format_size(size)}" for kind, size in usage.items() if size)


class BudgetError(RuntimeError, ValueError):
    """A wrong option when prepare() finds it, and a run-time error when a step does."""
