"""What would shorten a step's waits for the link. Under a budget, the planner's simulation tells by how much."""

from collections.abc import Iterator
from dataclasses import replace

from ...._zero.state import ModelState
from ...budget.planner import Planner, planners
from ...budget.search import Search
from ...budget.simulation import Job
from . import facts

_WORTH_SAYING = 0.03  # of a step
_LEAST_WAIT = 1e-3  # seconds


def link_advice(state: ModelState) -> Iterator[str]:
    waits = facts.waits(state)
    if state not in planners and state.gathers_weights:
        yield (
            'Stage 3 gathers the weights for each forward and each backward. With memory to spare, zero_stage="auto" '
            'or memory_budget="auto" keeps some of them gathered.'
        )
    if not state.prepared or sum(waits.values()) < _LEAST_WAIT:
        return
    remedies = list(_simulated(planners[state])) if state in planners else ['zero_stage="auto"']
    if any(bucket.trainable and bucket.reduce_dtype.itemsize > 2 for bucket in state.layout.buckets):
        remedies.append("param_dtype=torch.bfloat16, which halves the bytes")
    if state.layout.shards > 8:
        remedies.append('shard_size="node", if the links between nodes are the slow ones')
    remedies.append("more tokens in a step, which hide the same traffic")
    yield f"The device waits mostly for {max(waits, key=waits.__getitem__)}. To shorten that: {'; '.join(remedies)}."


def _simulated(planner: Planner) -> Iterator[str]:
    if not (job := planner.job):
        return

    def seconds(changed: Job, budget: int = planner.budget) -> float:
        return Search(changed, planner.ledger.largest, budget).seconds_of_best()

    faster = replace(job, link=job.link._replace(bytes_per_second=2 * job.link.bytes_per_second))
    changes = {"twice the memory budget": seconds(job, 2 * planner.budget), "a link twice as fast": seconds(faster)}
    if job.micro_batches > 1 and not job.no_sync:
        changes["no_sync() around all micro-batches but the last"] = seconds(replace(job, no_sync=True))
    now = seconds(job)
    for change in sorted(changes, key=changes.__getitem__):
        if (share := 1 - changes[change] / now) > _WORTH_SAYING:
            yield f"{change}, for about {share:.0%} of the step"
