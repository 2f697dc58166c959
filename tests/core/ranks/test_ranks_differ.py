"""Ranks may compile other graphs, take other branches and use other parameters."""

import re

import pytest
import torch
from support import ALONE, TINY_BUCKET_MB, against_eager, assert_same, on_ranks, start, train
from support.models import WIDTH, Heads, Mlp, Routed, Stack, randn


class OneRankChanges(Mlp):
    def batch(self, step, rank):
        if rank == 1 and step == 1:
            return (randn(step, rank, 9, WIDTH),)
        if rank == 1 and step == 2:
            return (randn(step, rank, WIDTH, 4).t(),)
        return super().batch(step, rank)


@against_eager([ALONE, 2, 3], model=OneRankChanges, bucket_mb=TINY_BUCKET_MB)
def test_one_rank_changes_length_or_strides_and_recompiles(run):
    train(run, 4)


def decaying(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5, weight_decay=0.1)


@against_eager([0, 2, 3], model=Heads, optimizer=decaying, inductor=[2], bucket_mb=TINY_BUCKET_MB)
def test_each_rank_uses_another_head_and_one_head_is_used_by_none(run):
    train(run, 4)


@pytest.mark.parametrize("compile_blocks", [False, True])
@against_eager([0, 3], world=3, model=Routed, optimizer=decaying, bucket_mb=TINY_BUCKET_MB)
def test_ranks_take_different_routes(run, compile_blocks):
    if compile_blocks:
        run.forward = run.model
        for block in run.model.blocks:
            block.forward = run.compile(block.forward)
    train(run, 4)


class Branching(Stack):
    def forward(self, x):
        x = self.blocks[0](x)
        return self.blocks[1 if x.sum() > 0 else 2](x).square().mean()

    def batch(self, step, rank):
        return (randn(step, rank, 4, WIDTH) + (3 if rank and step == 2 else -3),)


@against_eager([2, 3], model=Branching, bucket_mb=TINY_BUCKET_MB)
def test_one_rank_leaves_the_usual_branch_because_of_its_data(run):
    train(run, 5)


@against_eager([2, 3], bucket_mb=TINY_BUCKET_MB)
def test_only_one_rank_compiles(run):
    if run.rank == 1 and run.stage != ALONE:
        run.forward = run.model
    train(run)


@against_eager([ALONE, 2])
def test_rank_zero_alone_evaluates(run):
    for step in range(3):
        run.loss(step).backward()
        run.optimizer.step()
        run.optimizer.zero_grad()
        if run.rank == 0:
            with torch.no_grad():
                run.record("compiled", run.forward(*run.batch(9, 0)))
            run.record("eager", run.model(*run.batch(9, 0)))
    run.record("weight", run.weights())


@against_eager([ALONE, 3], model=Mlp)
def test_one_rank_has_an_empty_batch(run):
    for step in range(3):

        def loss(rank, step=step):
            (x,) = run.batch(step, rank)
            return run.forward(x[: 0 if rank == 1 else 4]).nan_to_num()

        run.mean(loss).backward()
        run.step()


@on_ranks()
def test_gathering_on_one_rank_raises_and_the_remedy_works():
    run = start(3)
    train(run, 1)
    with pytest.raises(RuntimeError, match=r"enter deepcompile.gathered\(\) on all, and test the rank inside"):
        if run.rank == 0:
            with run.gathered():
                pass
        run.step()
    expected = run.weights()
    with run.gathered():
        if run.rank == 0:
            assert_same(dict(run.model.state_dict()), expected)


@pytest.mark.parametrize("stage", [0, 3])
@on_ranks(fresh=True)
def test_unequal_numbers_of_backwards_raise_on_every_rank(stage):
    run = start(stage)
    train(run, 2)
    with pytest.raises(RuntimeError, match="the ranks are at different collective calls") as caught:
        for _ in range(1 + run.rank):
            run.loss(0).backward()
        run.step()
    assert str(caught.value).startswith(f"rank {run.rank}: ")
    assert re.search(r"rank 0: full_grads\(\).*\n *rank 1: .*(backward|all-gather|reduc)", str(caught.value)), (
        caught.value
    )
