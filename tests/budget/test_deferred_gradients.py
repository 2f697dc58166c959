"""Plans for a slow link, which keep gradients local and let reductions run on, change no result."""

import contextlib
import functools
from unittest import mock

import pytest
import torch
from budgets import Block, Tower, budget_for, by_blocks, planner_of
from support import by_shapes_alone, check, on_ranks, start, train
from support.models import Model, randn
from torch import nn

import deepcompile
from deepcompile._features.budget import costs, optimizers, search
from deepcompile._features.budget.link import Link
from deepcompile._zero.registry import prepared_state


def on_a_slow_link():
    return mock.patch.object(costs, "measure", lambda *_: Link(1e-3, 1e6))


def choosing_stage(stage):
    return mock.patch.object(optimizers, "stages_for", lambda *_, **__: ([stage], False))


def with_plan(**counts):
    return mock.patch.object(search.Search, "best", lambda self: self.plan(search.Choice(**counts)))


def accumulate(run, step, count=3):
    for number in range(count):
        with run.no_sync() if number < count - 1 else contextlib.nullcontext():
            run.loss(10 * step + number).backward()


def counts_of(run, kind):
    state = prepared_state(run.model, "the test")
    return [getattr(state.runtime.bucket(index), kind) for index in range(len(state.layout.buckets))]


class Branching(Model):
    """In some micro-batches, one rank leaves a layer out."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(6))

    def batch(self, step, rank):
        return randn(step, rank, 4, 8), (step + rank) % 6 if step in (30, 41, 42) else None

    def forward(self, x, left_out):
        for number, layer in enumerate(self.layers):
            x = x if number == left_out else layer(x).tanh()
        return x.square().mean()


OPTIONS = {"memory_budget": "1GiB", "bucket_mb": 300 / 2**20, "compiler": None}


@pytest.mark.parametrize(("stage", "world", "shard_size"), [(2, 2, None), (3, 3, None), (3, 4, 2)])
def test_any_loop_gives_eagers_result(ranks, stage, world, shard_size):
    ranks.run(check_many_idioms, stage, shard_size, world=world)


def check_many_idioms(stage, shard_size):
    def loop(run):
        for step in range(5):
            accumulate(run, step)
            assert run.is_oracle or step == 0 or len(planner_of(run).plan.local) == 3
            run.record("norm", run.clip(0.01))
            run.step()
        with run.no_sync():  # no backward outside it
            run.loss(50).backward()
        run.step()
        with run.no_sync():
            run.loss(60).backward()
        run.record("read", run.model.layers[1].weight.grad.clone())
        run.loss(61).backward()
        run.record("read while arriving", run.model.layers[0].weight.grad.clone())
        run.step()
        for set_to_none in (True, False):
            with run.no_sync():
                run.loss(70).backward()
            run.model.layers[2].zero_grad(set_to_none)
            run.model.layers[3].zero_grad(set_to_none)
            accumulate(run, 8)
            run.step()

    with with_plan(resident=2, in_flight=3, local=3), choosing_stage(stage):
        check("auto", loop, Branching, shard_size=shard_size, **OPTIONS)


@on_ranks()
def test_on_a_slow_link_each_bucket_travels_once_each_way_and_nothing_is_negotiated():
    with on_a_slow_link(), choosing_stage(3):
        run = start("auto", Branching, **OPTIONS)
    for step in range(5, 9):
        before = counts_of(run, "gathers") + counts_of(run, "reduces")
        accumulate(run, step)
        run.optimizer.step()
        run.optimizer.zero_grad()
    after = counts_of(run, "gathers") + counts_of(run, "reduces")
    assert {now - then for now, then in zip(after, before, strict=True)} == {1}
    assert prepared_state(run.model, "the test").agreement.last_step.negotiations == 0
    summary = deepcompile.explain(run.model).summary()
    assert "6 resident, 6 local" in summary and "the device waited" in summary
    assert "To shorten that:\na link twice as fast, which saves" in str(deepcompile.explain(run.model))


@on_ranks()
def test_local_gradients_are_summed_in_fp32():
    with on_a_slow_link(), choosing_stage(3):
        run = start("auto", Branching, param_dtype=torch.bfloat16, **OPTIONS)
    accumulate(run, 0)
    run.step()
    assert planner_of(run).plan.local
    run.loss(0).backward()
    one = run.grads()["layers.0.weight"]
    run.optimizer.zero_grad()
    for number in range(300):  # a sum in bf16 would stop growing at 256
        with run.no_sync() if number < 299 else contextlib.nullcontext():
            run.loss(0).backward()
    assert (run.grads()["layers.0.weight"] / 300 - one).norm() < 0.008 * one.norm()


@on_ranks(cpu=True)
def test_a_long_batch_on_one_rank_sends_the_local_buckets_before_it_runs():
    model = functools.partial(Tower, Block, 12, 64, rows=lambda step, rank: 2048 if (step, rank) == (21, 1) else 16)
    budget = budget_for(0.01, 3, model, by_blocks, step=21, compiler=None) + 2**18

    def loop(run):
        by_blocks(run)
        for step in range(4):
            for number in range(3):
                with run.no_sync() if number < 2 else contextlib.nullcontext():
                    loss = run.loss(10 * step + number)
                    if not run.is_oracle and step in (1, 2) and number == 1:
                        assert any(each is not None for each in counts_of(run, "local")) == (step == 1)
                    loss.backward()
            run.step()

    with on_a_slow_link(), choosing_stage(3):
        check("auto", loop, model, compiler=None, memory_budget=budget)


def adamw(model):
    return torch.optim.AdamW(model.parameters(), 0.01, eps=0.01)


@pytest.mark.parametrize(("budget", "is_sharded"), [(None, False), ("1500KiB", True)])
@on_ranks()
def test_auto_is_the_one_setting(budget, is_sharded):
    def loop(run):
        by_blocks(run)
        for step in range(4):
            accumulate(run, step, 2)
            run.step()
        if not run.is_oracle:
            state, planner = prepared_state(run.model, "the test"), planner_of(run)
            assert state.config.shards_weights or not is_sharded
            assert planner.model.options.recompute and not planner.plan.offloaded

    with by_shapes_alone():
        model = functools.partial(Tower, Block, 4, 32, rows=lambda step, rank: 64)
        check("auto", loop, model, adamw, compiler=None, memory_budget=budget)


class Normalised(torch.optim.SGD):
    """Couples all parameters."""

    def step(self):
        grads = [param.grad for group in self.param_groups for param in group["params"] if param.grad is not None]
        torch._foreach_div_(grads, torch.nn.utils.get_total_norm(grads))
        super().step()


@on_ranks()
def test_auto_takes_stage_0_for_an_optimizer_that_couples_parameters():
    check("auto", train, optimizer=lambda model: Normalised(model.parameters(), 0.1))


@on_ranks(cpu=True)
def test_state_that_moves_to_the_host_and_back_keeps_every_bit():
    runs = [start(3, Branching, adamw, param_dtype=torch.bfloat16, offload_optimizer="auto", **OPTIONS) for _ in "ab"]
    state = prepared_state(runs[1].model, "the test")
    for away in ((), range(6), (1, 2), ()):
        for run in runs:
            train(run, 2)
        state.weights.placement.move(state, away)
        assert [flat.dtype == torch.bfloat16 for flat in state.weights.flats] == [n in away for n in range(6)]
        torch.testing.assert_close(runs[1].weights(), runs[0].weights(), rtol=0, atol=0)
