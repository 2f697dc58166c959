"""Slots at the edges of buckets and shards, with a rank that is late."""

import time

import torch
from support import ALONE, TINY_BUCKET_MB, against_eager, train
from support.models import randn
from torch import nn


class Sizes(nn.Module):
    def __init__(self, sizes=(0, 1, 7, 16, 17, 0, 2, 50)):  # a tiny bucket holds 16
        super().__init__()
        self.weights = nn.ParameterList(torch.randn(size) for size in sizes)

    def batch(self, step, rank):
        return (randn(step, rank, 50),)

    def forward(self, x):
        total = x.mean()
        for weight in self.weights:
            total = total.tanh() + (weight * x[: weight.shape[0]] + total).sin().sum() / 10
        return total


@against_eager([ALONE, 2, 3], world=3, model=Sizes, inductor=[2], bucket_mb=TINY_BUCKET_MB)
def test_odd_sizes_with_a_late_rank(run):
    def wait_if(late):
        time.sleep(0.05 if late and not run.is_oracle else 0)

    for step in range(3):
        wait_if(run.rank == step)
        loss = run.loss(step)
        wait_if(run.rank == (step + 1) % 3)
        loss.backward()
        wait_if(run.rank == (step + 2) % 3)
        run.step()


@against_eager(
    [0, 2, 3], world=3, model=lambda: Sizes([1]), optimizer=lambda m: torch.optim.Adam(m.parameters()), compiler=None
)
def test_fewer_elements_than_ranks(run):
    for step in range(3):
        run.loss(step).backward()
        run.record("norm", run.clip(0.01))
        run.step()


@against_eager([0, 3], world=3, model=Sizes, bucket_mb=1e-9, compiler=None)
def test_a_bucket_smaller_than_one_element(run):
    train(run)
