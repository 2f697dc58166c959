"""Gradients that eager code makes count like any other."""

import pytest
import torch
from support import ALONE, TINY_BUCKET_MB, against_eager, check, on_ranks, train
from support.models import WIDTH, Mlp, Stack, randn


class DisabledLayer(Stack):
    def forward(self, x):
        x = self.blocks[0](x)
        x = self.outside(x)
        return self.blocks[2](x).square().mean()

    @torch.compiler.disable
    def outside(self, x):
        return self.blocks[1](x)


@against_eager([0, 3], model=DisabledLayer, bucket_mb=TINY_BUCKET_MB)
def test_a_layer_under_compiler_disable(run):
    train(run)


@on_ranks()
def test_without_prepare_a_layer_that_no_graph_saw_is_never_left_unreduced():
    try:
        check(ALONE, model=DisabledLayer)
    except RuntimeError as error:
        assert "prepare" in str(error)


class BreakInTheLoop(Stack):
    def forward(self, x):
        for block in self.blocks:
            x = block(x)
            torch._dynamo.graph_break()
        return x.square().mean()


@against_eager([ALONE, 3], model=BreakInTheLoop, bucket_mb=TINY_BUCKET_MB)
def test_a_break_inside_the_layer_loop(run):
    train(run)


class NewShapeEachStep(Mlp):
    def batch(self, step, rank):
        return (randn(step, rank, 2 + step * rank, WIDTH),)


@against_eager([ALONE, 3], model=NewShapeEachStep, compile_args={"dynamic": False}, bucket_mb=TINY_BUCKET_MB)
def test_one_rank_reaches_the_recompile_limit(run):
    with torch._dynamo.config.patch(recompile_limit=2, fail_on_recompile_limit_hit=False):
        train(run, 4)


@pytest.mark.parametrize("order", ["before", "after"])
@against_eager([ALONE, 0, 2], bucket_mb=TINY_BUCKET_MB)
def test_a_penalty_added_outside_the_model(run, order):
    def penalty():
        return sum(p.square().sum() for p in run.model.parameters()) / 10

    for step in range(4):
        if step < 2:  # long enough for the runtime to expect no penalty
            loss = run.loss(step)
        else:
            loss = penalty() + run.loss(step) if order == "before" else run.loss(step) + penalty()
        loss.backward()
        run.step()


@against_eager([ALONE, 3], bucket_mb=TINY_BUCKET_MB)
def test_a_forward_that_gets_no_backward(run):
    kept = []
    for step in range(3):
        kept.append(run.loss(step + 10))
        run.loss(step + 20)
        run.loss(step).backward()
        run.step()
