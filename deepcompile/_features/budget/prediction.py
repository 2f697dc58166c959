"""From a dry run to one stage's memory and traffic."""

import bisect
from collections import Counter
from dataclasses import replace
from typing import Any

from ..._torch import ops
from ..._zero.layout import Layout
from .calls import Activations, Call, Calls, pass_seconds
from .costs import Costs
from .dry_run import DryRun
from .ledger import Entry, recomputation
from .memory import MemoryModel, MemoryPlan
from .search import Search
from .simulation import Job, simulate

_MOST_SAMPLES = 2**40


def predict(memory: MemoryModel, dry_run: DryRun, costs: Costs, micro_batches: int) -> dict[str, Any]:
    """One stage's memory, traffic and time. All micro-batches but the last are inside no_sync()."""
    layout, config, speed, budget = memory.layout, memory.config, costs.speed, costs.budget
    calls, recomputed = zip(*dry_run.calls(), strict=True)
    plan, levels = memory.leanest(), [0] * len(calls)
    at_least, gathers = memory.least(calls), _gathers(layout, dry_run)
    least = sum(at_least.values())
    reads = [min(gathers[index], 2) for index in range(len(layout.buckets))]
    links, seconds = (costs.link, costs.far_link), pass_seconds(calls, speed)
    job = Job(memory, speed, *links, *seconds, reads, micro_batches, micro_batches > 1, costs.spare_host)
    plan = Search(job, calls, budget).best() if least <= budget else plan
    forward = memory.calls(calls, plan.hosted)
    if least <= budget:
        levels = forward.keep(memory.room(budget, plan), speed, plan.parked)
    gone = forward.gone(levels, plan.parked if least <= budget else memory.most_parked(plan))
    plan = replace(plan, parked=max(gone))
    usage = memory.usage(plan, max(activations for _, activations in forward.moments(levels, gone)))
    entries = [Entry(call, level, each[level]) for call, level, each in zip(calls, levels, recomputed, strict=True)]
    times, (in_replica, between_replicas) = (
        simulate(job, plan, forward.recomputing(levels, speed)),
        _sent(job, plan, gathers),
    )
    return {
        "zero_stage": config.zero_stage,
        "buckets": len(layout.buckets),
        "memory": {kind.replace(" ", "_"): nbytes for kind, nbytes in usage.items()},
        "peak": sum(memory.peak(plan, forward, levels, gone).values()),
        "least_budget": least,
        "sent_per_step": in_replica + between_replicas,
        "sent_between_replicas": between_replicas,
        "recomputation": recomputation(entries)._asdict(),
        "seconds": {"step": times.step, "compute": times.compute, "link": times.link},
        "limit": times.limit,
        "plan": plan.describe(len(layout.buckets)),
        "fits": least <= budget if budget else None,
        "host_memory": sum(memory.on_host(plan).values()),
        "advice": memory.advice(budget, at_least["activations"], calls) if 0 < budget < least else None,
    }


def _sent(job: Job, plan: MemoryPlan, gathers: Counter[int]) -> tuple[int, int]:
    """The bytes that a rank sends in a step: inside its replica, and to others. An all-reduce counts as two passes."""
    layout, config = job.model.layout, job.model.config
    in_replica, between_replicas = sum(each.sent_bytes() for each in job.model.owners), 0
    for index, bucket in enumerate(layout.buckets):
        sent_once = index in plan.local or not config.shards_grads
        passes = bucket.trainable * (1 if sent_once else job.micro_batches)
        gathered_once = index in plan.resident or not config.shards_weights
        passes += bucket.trainable if gathered_once else gathers[index] * job.micro_batches
        shards, replicas = layout.shards_of(index), layout.shards * layout.replicas // max(layout.shards, bucket.spread)
        in_replica += passes * bucket.nbytes * (shards - 1) // shards
        between_replicas += 2 * bucket.trainable * bucket.nbytes // shards * (replicas - 1) // replicas
    return in_replica, between_replicas


def largest_batch(memory: MemoryModel, dry_runs: dict[int, DryRun], budget: int) -> int:
    """The most samples that fit. Between two `dry_runs`, by size, activations follow a line; with one they scale."""
    curves = ((size, _curve(each, memory.most_parked(memory.leanest()))) for size, each in sorted(dry_runs.items()))
    (small, low), (large, high) = [(0, {0: 0}), *curves][-2:]
    ends = [(made, _at(low, made), _at(high, made)) for made in sorted(low.keys() | high.keys())]

    def is_too_large(size: int) -> bool:
        curve = [(made, first + (last - first) * (size - small) // (large - small)) for made, first, last in ends]
        return sum(memory.least([Call([Activations(curve=curve)])]).values()) > budget

    return bisect.bisect_left(range(1, _MOST_SAMPLES), True, key=is_too_large)


def _curve(dry_run: DryRun, most_parked: int) -> dict[int, int]:
    """The least activations, by the gradient elements made so far."""
    calls, curve = [call for call, _ in dry_run.calls()], {0: 0}
    forward, levels = Calls(calls, lambda made: made), [0] * len(calls)
    for made, nbytes in forward.moments(levels, forward.gone(levels, most_parked)):
        curve[made] = max(curve.get(made, 0), nbytes)
    return curve


def _at(curve: dict[int, int], made: int) -> int:
    return curve[made] if made in curve else curve[max(key for key in curve if key < made)]


def _gathers(layout: Layout, dry_run: DryRun) -> Counter[int]:
    """Each bucket's gathers in a micro-batch at stage 3. See csrc/compile/schedule/plan.h."""
    sizes = [bucket.nbytes for bucket in layout.buckets]
    traces = [[2 * layout.slots[slot].bucket for slot in phase] for phase in dry_run.reads]  # needed(bucket)
    forward, backward = (
        [step.bucket for step in ops.load().make_plan(trace, sizes, layout.usual_bucket_bytes)] for trace in traces
    )
    # Backward keeps the bucket that forward ended on, unless its plan opens with a reduction: see begin_backward().
    if backward and forward[-1:] == backward[:1] and dry_run.early_gradients < len(layout.buckets[backward[0]].slots):
        backward = backward[1:]
    return Counter(forward + backward)
