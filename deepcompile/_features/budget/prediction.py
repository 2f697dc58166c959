"""From a dry run to one stage's memory and traffic."""

import bisect
from collections import Counter
from typing import Any

from ..._torch import ops
from ..._zero.layout import Layout
from .calls import Activations, Call, Calls, Speed
from .dry_run import DryRun
from .ledger import Entry, recomputation
from .memory import MemoryModel, MemoryPlan
from .spending import GatherCost, Purchases

_MOST_SAMPLES = 2**40


def predict(memory: MemoryModel, dry_run: DryRun, budget: int | None, is_mesh: bool) -> dict[str, Any]:
    layout, config, speed = memory.layout, memory.config, Speed.of("cuda")
    calls, recomputed = zip(*dry_run.calls(), strict=True)
    plan, levels, forward = memory.leanest(), [0] * len(calls), memory.calls(calls)
    least = sum(memory.least(calls).values())
    if budget and least <= budget:
        purchases = Purchases(memory, _gathers(layout, plan, dry_run), GatherCost())
        plan = purchases.plan(purchases.affordable(budget, forward, speed))
        levels = forward.keep(memory.room(budget, plan), speed)
    usage = memory.usage(plan, max(activations for _, activations in forward.moments(levels)))
    entries = [Entry(call, level, each[level]) for call, level, each in zip(calls, levels, recomputed, strict=True)]

    # An all-reduce sends as much as a reduce-scatter and an all-gather do.
    whole = sum(bucket.nbytes for bucket in layout.buckets if bucket.trainable)
    gathers = _gathers(layout, plan, dry_run).items()
    gathered = sum(layout.buckets[index].nbytes * count for index, count in gathers) if config.shards_weights else whole
    in_replica = (whole + gathered) * (layout.shards - 1) // layout.shards
    in_replica += sum(each.sent_bytes() for each in memory.owners)
    between_replicas = 2 * whole // layout.shards * (layout.replicas - 1) // layout.replicas
    return {
        "zero_stage": config.zero_stage,
        "buckets": len(layout.buckets),
        "memory": {kind.replace(" ", "_"): nbytes for kind, nbytes in usage.items()},
        "peak": sum(memory.peak(plan, forward, levels).values()),
        "least_budget": least,
        "sent_per_step": in_replica + between_replicas,
        **({"sent_between_replicas": between_replicas} if is_mesh else {}),
        **({"recomputation": recomputation(entries)._asdict()} if memory.options.recompute else {}),
        "fits": budget and least <= budget,
    }


def largest_batch(memory: MemoryModel, dry_runs: dict[int, DryRun], budget: int) -> int:
    """`dry_runs` are by batch size. Between two, each moment's activations follow a line; with one, they scale."""
    (small, low), (large, high) = [(0, {0: 0}), *((size, _curve(each)) for size, each in sorted(dry_runs.items()))][-2:]
    ends = [(made, _at(low, made), _at(high, made)) for made in sorted(low.keys() | high.keys())]

    def is_too_large(size: int) -> bool:
        curve = [(made, first + (last - first) * (size - small) // (large - small)) for made, first, last in ends]
        return sum(memory.least([Call([Activations(curve=curve)])]).values()) > budget

    return bisect.bisect_left(range(1, _MOST_SAMPLES), True, key=is_too_large)


def _curve(dry_run: DryRun) -> dict[int, int]:
    """The least activations, by the gradient elements made so far."""
    calls, curve = [call for call, _ in dry_run.calls()], {0: 0}
    for made, nbytes in Calls(calls, lambda made: made).moments([0] * len(calls)):
        curve[made] = max(curve.get(made, 0), nbytes)
    return curve


def _at(curve: dict[int, int], made: int) -> int:
    return curve[made] if made in curve else curve[max(key for key in curve if key < made)]


def _gathers(layout: Layout, plan: MemoryPlan, dry_run: DryRun) -> Counter[int]:
    """By bucket, in one step at stage 3. See csrc/compile/schedule/plan.h."""
    sizes = [bucket.nbytes for bucket in layout.buckets]
    traces = [[2 * layout.slots[slot].bucket for slot in phase] for phase in dry_run.reads]  # needed(bucket)
    forward, backward = (
        [step.bucket for step in ops.load().make_plan(trace, sizes, plan.prefetch_bytes)] for trace in traces
    )
    # Backward keeps the bucket that forward ended on, unless its plan opens with a reduction: see begin_backward().
    if backward and forward[-1:] == backward[:1] and dry_run.early_gradients < len(layout.buckets[backward[0]].slots):
        backward = backward[1:]
    counts = Counter(forward + backward)
    for index in plan.resident & counts.keys():
        counts[index] = int(layout.buckets[index].trainable)
    return counts
