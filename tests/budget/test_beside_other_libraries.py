"""Recomputing beside what people add for speed. Each library is optional."""

import pytest
import torch
from budgets import Block, Tower, budget_for, by_blocks, check_recomputing, choice_of, with_inductor
from support import Oracle, build, by_shapes_alone, device, on_ranks, sgd, start
from support.models import tokens
from torch import nn

VOCABULARY = 512


def plain_tower():
    return Tower(Block, 4, 64)


def float8_tower():
    float8 = pytest.importorskip("torchao.float8")
    config = float8.Float8LinearConfig(emulate=device().type == "cpu")
    return float8.convert_to_float8_training(plain_tower(), config=config)


@pytest.mark.parametrize("stage", [2, 3])
@on_ranks()
def test_torchaos_float8_layers(stage):
    first, *_, last = check_recomputing(stage, float8_tower, by_blocks, steps=2)
    assert first.kept < last.kept < last.kept_without


@on_ranks()
@by_shapes_alone()
def test_torchaos_float8_layers_under_inductor():
    """Fused kernels round some values to another float8, so the bound is how far float8 itself is from fp32."""

    def gradients(run):
        for step in range(2):  # the second keeps more
            run.optimizer.zero_grad()
            run.loss(step).backward()
            grads = torch.cat([grad.flatten().cpu() for grad in run.grads().values()])
            run.optimizer.step()
        return grads

    budget = budget_for(0.4, 3, float8_tower, with_inductor, compiler=None)
    run = start(3, float8_tower, compiler=None, recompute="auto", memory_budget=budget)
    ours = gradients(with_inductor(run))
    assert choice_of(run).kept < choice_of(run).kept_without
    float8, fp32 = (gradients(Oracle(each, sgd(each))) for each in map(build, [float8_tower, plain_tower]))
    assert (ours - float8).norm() < (float8 - fp32).norm() / 2


class FusedLoss(Tower):
    def __init__(self):
        super().__init__(Block, 4, 64)
        self.head = nn.Linear(64, VOCABULARY, bias=False)
        self.loss = pytest.importorskip("liger_kernel.transformers").LigerFusedLinearCrossEntropyLoss()

    def batch(self, step, rank):
        return *super().batch(step, rank), tokens(step, rank, VOCABULARY, 256)

    def forward(self, x, targets):
        for block in self.blocks:
            x = block(x)
        return self.loss(self.head.weight, x, targets)


@pytest.mark.gpu
@pytest.mark.parametrize("stage", [2, 3])
@on_ranks()
def test_ligers_fused_loss(stage):
    first, *_, last = check_recomputing(stage, FusedLoss, by_blocks, steps=2)
    assert first.kept < last.kept < last.kept_without
