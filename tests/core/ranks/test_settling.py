"""At stage 3, a collective of the user's may follow a forward in which the ranks took different paths."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist
from support import TINY_BUCKET_MB, against_eager, compiled, on_ranks, start, train
from support.models import WIDTH, Block, Stack, randn
from torch import nn

import deepcompile


class Towers(Stack):
    """On some steps, one rank runs a further tower at the very end, and another leaves out the last block."""

    def __init__(self):
        super().__init__()
        self.tower = Block()

    def batch(self, step, rank):
        return randn(step, rank, 4, WIDTH), step in (0, 3) and rank == 1, step == 4 and rank == 0

    def forward(self, x, has_image, is_short):
        for block in self.blocks[:-1] if is_short else self.blocks:
            x = block(x)
        return (self.tower(x) if has_image else x).square().mean()


class BrokenTowers(Towers):
    def forward(self, *args):
        torch._dynamo.graph_break()
        return super().forward(*args)


class Around(nn.Module):
    """Its own forward is never called, as with a LightningModule."""

    def __init__(self):
        super().__init__()
        self.inner = Towers()
        self.batch = self.inner.batch


def train_and_log(run, forward):
    for step in range(6):
        loss = run.loss(step, forward)
        mean = loss.detach().clone()
        if not run.is_oracle:
            dist.all_reduce(mean.div_(run.world))
        run.record("loss", mean)
        loss.backward()
        run.step()


@pytest.mark.parametrize("how", ["eager", "blocks", "whole", "function"])
@against_eager([3], model=Towers, compiler=None, bucket_mb=TINY_BUCKET_MB)
def test_the_loss_is_all_reduced_before_backward(run, how):
    forward = run.model
    if how == "blocks" and not run.is_oracle:
        deepcompile.compile_blocks(run.model, options={"compiler": "eager"})
    elif how != "eager" and not run.is_oracle:
        forward = compiled(run.model if how == "whole" else lambda *args: run.model(*args), fullgraph=True)
    train_and_log(run, forward)


@against_eager([3], model=BrokenTowers, bucket_mb=TINY_BUCKET_MB)
def test_a_graph_break_inside_a_compiled_function(run):
    train_and_log(run, run.compile(lambda *args: run.model(*args)))


@against_eager([3], model=Around, compiler=None, bucket_mb=TINY_BUCKET_MB)
def test_the_loop_calls_only_a_part_of_the_model(run):
    train_and_log(run, run.model.inner)


@on_ranks()
def test_several_forwards_gather_each_bucket_once_each():
    run = start(3, Stack, compiler=None)
    state = deepcompile._zero.registry.prepared_state(run.model, "the test")

    def gathers():
        return [state.runtime.bucket(index).gathers for index in range(3)]

    for step in range(5):
        before = gathers()
        with torch.no_grad():
            run.loss(step)
        run.loss(step).backward()
        run.optimizer.step()
    assert [now - then for now, then in zip(gathers(), before, strict=True)] == [2, 3, 2]  # and once for backward
    assert state.agreement.last_step.negotiations == 0


@on_ranks()
def test_one_rank_runs_a_copy_or_a_gathered_model_alone():
    run = start(3, Stack, compiler=None)
    train(run, 1)
    twin = pickle.loads(pickle.dumps(copy.deepcopy(run.model)))
    with run.gathered():
        if run.rank == 0:
            assert torch.equal(run.loss(0), run.loss(0, twin))
        dist.barrier()
