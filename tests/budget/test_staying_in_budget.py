"""The measured peak stays under the budget, also when batches grow."""

import functools
import gc
import re

import pytest
import torch
import torch.distributed as dist
from budgets import Block, Tower, budget_for, by_blocks, choice_of, drawn_ahead, measuring, planner_of, with_inductor
from support import check, device, on_ranks, start, train
from support.models import randn
from torch._dynamo.utils import counters

import deepcompile


def adamw(model):
    return torch.optim.AdamW(model.parameters(), 0.01, eps=0.01)


def steps(run, numbers):
    for step in numbers:
        run.loss(step).backward()
        run.optimizer.step()
        run.optimizer.zero_grad()


@on_ranks()
def test_longer_batches_stay_under_the_budget_with_few_compiles():
    lengths = [8192, 8192, 9000, 20000, 8192, 12000, 26000, 10000, 26000]
    scale = 128 if device().type == "cuda" else 1  # cuBLAS and the tuning of kernels take over 100 MiB there
    model = functools.partial(Tower, Block, 8, rows=lambda step, rank: scale * lengths[step] - rank)
    budget = budget_for(0.02, 3, model, with_inductor, step=6, compiler=None) + torch.cuda.memory_allocated()
    model = drawn_ahead(model, len(lengths))
    counters.clear()
    with measuring() as peak:
        run = with_inductor(start(3, model, compiler=None, recompute="auto", memory_budget=budget))
        kept = []
        for step in range(len(lengths)):
            steps(run, [step])
            kept.append(choice_of(run).kept / choice_of(run).kept_without)
    assert 0.85 * budget < peak[0] <= budget, (peak, budget)
    assert kept[0] < 0.2 and kept[1] > kept[5] > kept[3] >= kept[6] and kept[4] >= kept[5], kept
    assert kept[3] > kept[6] or device().type == "cuda", kept  # there both lengths take the same levels
    # A static graph and a dynamic one. On a CPU a third comes, since Inductor guards whether a tile has 4,096 rows.
    graphs = 2 if device().type == "cuda" else 3
    assert counters["aot_autograd"]["total"] <= graphs * len(planner_of(run).ledger.latest[-1].call.options)


def figure_in(error):
    return int(re.search(r"least that can work .* \((\d+) bytes\): weights .*activations", str(error))[1])


@pytest.mark.parametrize("stage", [1, 3])
@on_ranks(cpu=True)
def test_the_least_budget_comes_in_one_error_and_is_near_the_peak(stage):
    model = functools.partial(Tower, Block, 16, 32, rows=lambda step, rank: 8192)
    with pytest.raises(RuntimeError) as refusal:
        steps(with_inductor(start(stage, model, adamw, None, recompute="auto", memory_budget="4MiB")), [0])
    least = figure_in(refusal.value)
    assert "on top" not in str(refusal.value)
    del refusal
    gc.collect()
    with measuring() as peak:
        steps(with_inductor(start(stage, model, adamw, None, recompute="auto", memory_budget=least)), range(3))
    assert peak[0] == pytest.approx(least, rel=0.08)


@on_ranks(cpu=True)
def test_auto_names_a_budget_that_also_holds_the_lower_stage_it_brings():
    model = functools.partial(Tower, Block, 4, 32, rows=lambda step, rank: 8192)
    with pytest.raises(RuntimeError, match="may take a lower stage") as refusal:
        steps(by_blocks(start("auto", model, adamw, None, memory_budget="1MiB")), [0])
    enough = int(re.search(r"allow (\d+) bytes", str(refusal.value))[1])
    del refusal
    gc.collect()
    steps(run := by_blocks(start("auto", model, adamw, None, memory_budget=enough)), range(2))
    assert planner_of(run).model.config.zero_stage < 3


@on_ranks(cpu=True)
def test_a_refusal_in_the_first_forward_names_a_budget_that_holds_micro_batches():
    def accumulate(budget):
        model = functools.partial(Tower, Block, 4, 32, rows=lambda step, rank: 8192)
        run = by_blocks(start(1, model, adamw, None, memory_budget=budget))
        for step in range(2):
            with deepcompile.no_sync(run.model):
                run.loss(step).backward()
            steps(run, [step])

    with pytest.raises(RuntimeError) as refusal:
        accumulate("1MiB")
    alone, enough = figure_in(refusal.value), int(re.search(r"micro-batches, it is (\d+)", str(refusal.value))[1])
    del refusal
    gc.collect()
    accumulate(enough)
    with pytest.raises(RuntimeError, match="least that can work"):
        accumulate(alone)


@on_ranks(cpu=True)
def test_a_refused_batch_costs_nothing():
    model = functools.partial(Tower, rows=lambda step, rank: 8192 if step == 9 else 256)

    def loop(run):
        train(by_blocks(run), 2)
        if not run.is_oracle:
            with pytest.raises(RuntimeError, match="least that can work"):
                run.loss(9).backward()
            run.optimizer.zero_grad()
        train(run, 2)

    check(3, loop, model, compiler=None, recompute="auto", memory_budget="1MiB")


@pytest.mark.parametrize("long_ranks", [(1,), (0, 1, 2)])
@on_ranks(world=3, cpu=True)
def test_a_long_batch_frees_resident_weights_and_state_before_it_runs(long_ranks):
    model = functools.partial(
        Tower, Block, 12, 64, rows=lambda step, rank: 2048 if step == 3 and rank in long_ranks else 16
    )
    options = {"compiler": None, "offload_optimizer": "auto", "optimizer": adamw}
    budget = budget_for(0, 3, model, by_blocks, step=3, **options)

    def loop(run):
        by_blocks(run)
        for step in range(6):
            loss = run.loss(step)
            if not run.is_oracle and step >= 2:
                runtime, plan = (
                    deepcompile._zero.registry.state_of(run.model.blocks[0].up.weight).runtime,
                    planner_of(run).plan,
                )
                gathered = sum(runtime.bucket(index).whole is not None for index in range(12))
                assert (gathered == 12) if step == 2 else (gathered < 12 or dist.get_rank() not in long_ranks), step
                assert bool(plan.offloaded) == (step == 3 and dist.get_rank() in long_ranks) or step > 3
            loss.backward()
            run.step()

    check(3, loop, model, recompute="auto", memory_budget=budget, **options)


@on_ranks(cpu=True)
def test_a_second_forward_that_nothing_foretold_warns_once_and_is_then_planned_for():
    def loop(run):
        train(by_blocks(run), 2)
        for step in range(2):
            loss = run.loss(step) + run.loss(step + 9)
            with (
                pytest.warns(UserWarning, match="more than memory_budget")
                if step == 0 and not run.is_oracle
                else torch.enable_grad()
            ):
                loss.backward()
            if step and not run.is_oracle:
                planner = planner_of(run)
                assert (
                    sum(planner.ledger.peak_of(planner.ledger.latest, planner.model, planner.plan).values()) <= budget
                )
            run.step()

    budget = budget_for(0.5, 2, Tower, by_blocks, compiler=None)
    check(2, loop, Tower, compiler=None, recompute="auto", memory_budget=budget)


@on_ranks(cpu=True)
def test_a_long_evaluation_on_one_rank_inside_gathered_waits_for_nobody():
    model = functools.partial(Tower, Block, 12, 64, rows=lambda step, rank: 950 if step == 9 else 16)
    run = by_blocks(start(3, model, compiler=None, recompute="auto", memory_budget="5MiB"))
    steps(run, range(2))
    planner = planner_of(run)
    with run.gathered(), torch.no_grad():
        if run.rank == 0:
            run.loss(9)
            assert sum(planner.model.least(planner.ledger.largest, planner.plan).values()) > planner.budget
        dist.barrier()
    steps(run, range(2))
    assert len(planner.plan.resident) < 12


class TwoLengths(Tower):
    def batch(self, step, rank):
        return [randn(step, rank, rows, self.width) for rows in ((512, 32), (32, 512))[step % 2]]

    def forward(self, source, target):
        for block in self.blocks:
            source = block(source)
        for block in self.blocks:
            target = block(target)
        return source.sum() + target.sum()


@on_ranks(cpu=True)
def test_batches_that_each_fit_are_not_refused_together():
    budget = max(budget_for(0, 2, TwoLengths, by_blocks, step, compiler=None) for step in (0, 1))
    run = by_blocks(start(2, TwoLengths, compiler=None, recompute="auto", memory_budget=budget))
    steps(run, range(4))
    planner = planner_of(run)
    assert sum(planner.model.least(planner.ledger.largest).values()) > budget
