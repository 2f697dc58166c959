"""How long a step waits for the link, and what would shorten that. Under a budget, a simulation tells by how much."""

from collections.abc import Iterator
from dataclasses import replace

from ...._zero.state import ModelState
from ...budget.planner import Planner, planners
from ...budget.search import Search
from ...budget.simulation import Job
from . import charts

_WORTH_SAYING = 0.05  # of a step


def waits(state: ModelState) -> dict[str, float]:
    """The seconds for which the device stood still in the latest sampled step, by what it waited for."""
    return dict(zip(("all-gathers", "reductions"), state.runtime.waits() or (), strict=False))


def waited(state: ModelState) -> str:
    """Those as text, which is empty if no step has been sampled."""
    parts = ", ".join(f"{1e3 * seconds:,.1f} for {kind}" for kind, seconds in waits(state).items())
    return parts and f"the device waited {1e3 * sum(waits(state).values()):,.1f} ms in a step: {parts}"


def remedies(state: ModelState) -> list[str]:
    found = list(_simulated(planners[state])) if state in planners else ['zero_stage="auto"']
    if any(bucket.trainable and bucket.reduce_dtype.itemsize > 2 for bucket in state.layout.buckets):
        found.append("param_dtype=torch.bfloat16, which halves the bytes")
    if state.layout.shards > 8:
        found.append('shard_size="node", if the links between nodes are the slow ones')
    return [*found, "more tokens in a step, which hide the same traffic"]


def link_advice(state: ModelState) -> Iterator[str]:
    if state not in planners and state.gathers_weights:
        yield (
            'Stage 3 gathers the weights for each forward and each backward. With memory to spare, zero_stage="auto" '
            'or memory_budget="auto" keeps some of them gathered.'
        )
    seconds, events = waits(state), charts.last_step(state)
    # Ranks on CPUs mostly wait for each other's cores, which no setting changes.
    if (
        state.device.type != "cpu"
        and events
        and sum(seconds.values()) > _WORTH_SAYING * (events[-1].seconds - events[0].seconds)
    ):
        most = max(seconds, key=seconds.__getitem__)
        yield f"The device waits mostly for {most}. To shorten that: {'; '.join(remedies(state))}."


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
            yield f"{change}, which saves {share:.0%} of a simulated step"
