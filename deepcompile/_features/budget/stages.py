"""Chooses what can't change after prepare(): the stage and the size of the buckets. It is pure.

No batch has been seen by then, so it simulates a typical one.
"""

from collections.abc import Callable, Collection
from dataclasses import replace

from ..._zero.config import MIB, Config
from ..._zero.layout import Layout
from .costs import Costs
from .memory import MOST_REPLICATED, MemoryModel, MemoryPlan
from .options import BudgetOptions
from .simulation import Job, simulate

_TOKENS = 4096  # of a typical micro-batch
_HOST_SECONDS = 25e-6  # that stage 3 adds to a step for each parameter, where the host can't run ahead
_BUCKET_SECONDS = 50e-6  # of the host, for each bucket
_MOST_TRANSIENT = 1 / 5  # of the budget, for buckets that are gathered or in flight
_SLACK = 1 / 10  # of the budget; they may always take this much more than the smallest buckets would
_LEAST_BUCKET = 4 * MIB


def choose(
    config: Config, stages: Collection[int], layout_of: Callable[[Config], Layout], costs: Costs, device_type: str
) -> Config:
    """The config with the best of these stages and, unless it has one, the best bucket size."""
    models: list[MemoryModel] = []
    for stage in stages:
        staged = replace(config, zero_stage=stage)
        usual = staged.bucket_bytes(device_type, sum(bucket.nbytes for bucket in layout_of(staged).buckets))
        sizes = [] if config.bucket_mb else [usual >> halvings for halvings in range(1, 7)]
        configs = [staged, *(replace(staged, bucket_mb=size / MIB) for size in sizes if size >= _LEAST_BUCKET)]
        tried = [MemoryModel(layout_of(each), each, BudgetOptions(), {}, one_pass_step=True) for each in configs]
        if stage == max(stages) or tried[0].replicated(staged.shards_state) <= MOST_REPLICATED * costs.budget:
            most = max(_MOST_TRANSIENT * costs.budget, min(map(_transient, tried)) + _SLACK * costs.budget)
            models += [model for model in tried if _transient(model) <= most]
    return min(models, key=lambda model: _seconds(model, costs)).config


def _transient(model: MemoryModel) -> int:
    usage = model.usage(model.leanest())
    return usage["gathered weights"] + usage["buckets in flight"]


def _seconds(model: MemoryModel, costs: Costs) -> float:
    """Of a typical step, with the weights resident if they would fit."""
    layout, sharded = model.layout, model.config.shards_weights
    forward = 2 * _TOKENS * sum(bucket.numel for bucket in layout.buckets) / costs.speed.flops
    job = Job(model, costs.speed, costs.link, costs.far_link, forward, 2 * forward, [2] * len(layout.buckets))
    fits = sum(bucket.nbytes for bucket in layout.buckets) <= costs.budget / 3
    plan = MemoryPlan(layout.usual_bucket_bytes, frozenset(job.order if fits else ()))
    return (
        simulate(job, plan).step + sharded * _HOST_SECONDS * len(layout.slots) + _BUCKET_SECONDS * len(layout.buckets)
    )
