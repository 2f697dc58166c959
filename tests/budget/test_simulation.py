"""The simulation of a step, and the choices that are made by it. No process group and no device."""

import itertools
from dataclasses import replace

import pytest
import torch

from deepcompile._features.budget import simulation, stages
from deepcompile._features.budget.calls import Activations, Call
from deepcompile._features.budget.costs import Costs
from deepcompile._features.budget.link import Link
from deepcompile._features.budget.memory import MemoryModel
from deepcompile._features.budget.options import BudgetOptions
from deepcompile._features.budget.search import Choice, Search
from deepcompile._features.budget.simulation import Job, simulate
from deepcompile._features.budget.speed import Speed
from deepcompile._zero.config import Config
from deepcompile._zero.layout import Spec, make_layout

GIB, BLOCKS, RANKS = 2**30, 16, 8
IDEAL = Speed(memory_bytes=1e30, drag=0, handover=0)  # only arithmetic and bytes on the link take time


def specs(side=8192, trainable=True, matrices=4):
    names = itertools.product(range(BLOCKS), range(matrices))
    return [Spec(f"{n}.{k}", (side, side), (side, 1), torch.bfloat16, trainable, block=str(n)) for n, k in names]


def layout_of(specs, config, ranks=RANKS):
    shards = ranks if config.shards_state else 1
    return make_layout(specs, config, "cuda", shards, ranks // shards)


def job(a_pass, stage=3, micro_batches=1, speed=IDEAL, offload=False):
    """Forward takes a second and backward two. The link takes `a_pass` seconds for the model's 8 GiB."""
    config = Config(stage, bucket_mb=512)
    sizes, options = (
        dict.fromkeys(range(BLOCKS), 2),
        BudgetOptions(offload_optimizer=offload, recompute="auto", keeps_local=True),
    )
    model = MemoryModel(layout_of(specs(), config), config, options, sizes, True, accumulates=micro_batches > 1)
    link = Link(0, 7 * GIB / a_pass)
    return Job(model, speed, link, link, 1, 2, [2] * BLOCKS, micro_batches, no_sync=micro_batches > 1)


def plan(job, **changes):
    return replace(job.model.leanest(), **changes)


def calls(keeps=GIB):
    """Each block can spare all but a tenth of what it keeps, for a second forward."""
    flops = 3 * IDEAL.flops / BLOCKS
    lean = Activations(keeps // 10, keeps, [(2**28, keeps)], flops * 4 / 3)
    return [Call([lean, Activations(keeps, keeps, [(2**28, keeps)], flops)])] * BLOCKS


EVERY = frozenset(range(BLOCKS))


def test_a_fast_link_shows_only_at_the_ends_of_forward_and_backward():
    times = simulate(fast := job(0.16), plan(fast))
    assert times.step == pytest.approx(3 + 3 * 0.01)
    assert (times.link, times.compute, times.limit) == (pytest.approx(0.48), pytest.approx(3), "compute")


def test_a_slow_link_is_never_idle_for_more_than_a_block():
    times = simulate(slow := job(10), plan(slow))
    assert times.link == pytest.approx(30) and times.step <= 30 + 3 / BLOCKS + 1e-9
    assert times.limit == "all-gathers"


@pytest.mark.parametrize(
    ("stage", "changes", "passes"),
    [(0, {}, 2), (1, {}, 2), (2, {}, 5), (2, {"local": EVERY}, 2), (3, {}, 12), (3, {"resident": EVERY}, 5)],
)
def test_the_passes_of_the_model_over_the_link(stage, changes, passes):
    accumulating = job(1, stage, micro_batches=4)
    assert simulate(accumulating, plan(accumulating, **changes)).link == pytest.approx(passes)


def test_reductions_that_run_on_hide_behind_the_next_forward():
    accumulating = job(2.8, micro_batches=4)
    waiting, running_on = (
        simulate(accumulating, plan(accumulating, resident=EVERY, **changes))
        for changes in ({}, {"in_flight": 8, "runs_on": True})
    )
    assert waiting.for_reductions > 4 * 0.8 and running_on.for_reductions < 1.1


def test_many_micro_batches_are_extrapolated_exactly(monkeypatch):
    many = job(2, micro_batches=9)
    quick = simulate(many, chosen := plan(many, resident=frozenset(range(5)), local=frozenset(range(3, 9))))
    monkeypatch.setattr(simulation, "_MOST_SIMULATED", 9)
    assert quick == pytest.approx(simulate(many, chosen))


@pytest.mark.parametrize("a_pass", [0.2, 2, 8])
def test_the_search_fits_and_is_as_good_as_trying_a_grid(a_pass):
    slow, times = job(a_pass, micro_batches=3, speed=Speed()), []
    for budget in (16 * GIB, 24 * GIB, 32 * GIB, 64 * GIB):
        search = Search(slow, calls(), budget)
        assert sum(slow.model.least(calls(), search.best()).values()) <= budget
        grid = itertools.product(range(0, 17, 4), (0, 1, 5), range(0, 17, 4), (0, 1))
        assert search.seconds_of_best() <= 1.02 * min(search._seconds(Choice(*each)) for each in grid)
        times.append(search.seconds_of_best())
    assert times == sorted(times, reverse=True) and times[-1] < times[0]


def test_memory_goes_to_weights_on_a_slow_link_and_to_activations_on_a_fast_one():
    on_slow, on_fast = (Search(job(a_pass), calls(), 22 * GIB).best() for a_pass in (8, 0.1))
    assert len(on_slow.resident) == BLOCKS and not on_fast.resident


def test_gradients_stay_local_only_inside_no_sync_and_under_auto():
    slow = job(8, micro_batches=4)
    assert len(Search(slow, calls(), 64 * GIB).best().local) == 11  # the other five hide behind 3 seconds of compute
    assert not Search(replace(slow, no_sync=False), calls(), 64 * GIB).best().local
    at_a_given_stage = replace(slow.model, options=BudgetOptions())
    assert not Search(replace(slow, model=at_a_given_stage), calls(), 64 * GIB).best().local


def test_reductions_in_flight_do_not_shut_out_local_gradients():
    slow, config = job(80, stage=2, micro_batches=16), Config(2, bucket_mb=8192)
    slow = replace(slow, model=replace(slow.model, layout=layout_of(specs(), config), config=config), reads=[2])
    times = simulate(slow, Search(slow, calls(), 200 * GIB).best())
    assert times.link == pytest.approx(2 * 80) and times.step >= times.link


def test_state_is_offloaded_only_where_it_must_be_or_pays():
    fast = job(0.1, speed=Speed(), offload="auto")
    least = sum(fast.model.least(small := calls(2**20)).values())
    assert 0 < len(Search(fast, small, least + 2 * GIB).best().offloaded) < BLOCKS
    assert not Search(fast, calls(), 40 * GIB).best().offloaded
    long = replace(fast, micro_batches=8)  # where offloading spares much recomputing
    plans = [Search(replace(long, spare_host=spare), calls(), 24 * GIB).best() for spare in (0, GIB, 64 * GIB)]
    none, little, plenty = (sum(map(fast.model.offloaded_bytes, plan.offloaded)) for plan in plans)
    assert none == 0 and little <= GIB < plenty


def test_activations_are_parked_where_they_must_be_or_the_hosts_link_hides_them():
    base, blocks = job(0.1, speed=Speed()), [replace(call, may_park=True) for call in calls()]
    model = replace(base.model, options=replace(base.model.options, offload_activations="auto"))

    def parked(budget, host_bytes=25e9, spare_host=64 * GIB, blocks=blocks):
        speed = Speed(host_bytes=host_bytes)
        return Search(replace(base, model=model, speed=speed, spare_host=spare_host), blocks, budget).best().parked

    assert parked(64 * GIB) == 0
    assert parked(16 * GIB, host_bytes=1e8) == 0 < parked(16 * GIB, spare_host=4 * GIB) <= 4 * GIB < parked(16 * GIB)
    assert parked(16 * GIB, blocks=blocks + [Call(may_park=True)] * 2000) == 0  # the host's work on each graph
    too_small = sum(base.model.least(blocks).values()) - GIB // 2
    assert GIB // 2 <= parked(too_small, host_bytes=1e8, spare_host=0) < GIB


def chosen(specs, budget, gb_per_s=100):
    link = Link(20e-6, gb_per_s * 1e9)
    config = stages.choose(Config(3), [0, 2, 3], lambda each: layout_of(specs, each), Costs(budget, link, link), "cuda")
    return config.zero_stage, max(bucket.nbytes for bucket in layout_of(specs, config).buckets)


def test_the_stage_and_the_buckets():
    adapters = specs(1024, trainable=False, matrices=7) + specs(64, matrices=14)
    assert chosen(adapters, 70 * GIB)[0] < 3  # little travels, and stage 3 would cost host time
    assert chosen(adapters, GIB // 2)[0] == 3
    (stage, roomy), (_, tight) = (chosen(specs(matrices=8), budget * GIB) for budget in (70, 8))
    assert stage == 3 and tight < roomy and 6 * tight <= 8 * GIB / 5


def test_a_large_embedding_on_a_small_card_leaves_matrices_together():
    embedding = Spec("embedding", (2**17, 4096), (4096, 1), torch.bfloat16)
    model, costs = [embedding, *specs(2048, matrices=16)], Costs(5 * GIB)
    config = stages.choose(Config(3), [3], lambda each: layout_of(model, each), costs, "cuda")
    assert len(layout_of(model, config).buckets) <= 1 + 2 * BLOCKS


def test_sums_of_hosted_gradients_hide_behind_backward_until_the_hosts_link_is_full():
    def waits(host_bytes):
        base = job(0.01, micro_batches=4, speed=IDEAL._replace(host_bytes=host_bytes))
        return simulate(base, plan(base, hosted=EVERY)).for_host

    read_by_update, summed = 2 * 2 * GIB, (1 + 3 * 2) * 2 * GIB  # the fp32 shards have 2 GiB
    assert read_by_update / 25e9 < waits(25e9) < 1.1 * read_by_update / 25e9
    assert waits(1e8) > 0.8 * (read_by_update + summed) / 1e8
