"""Custom backwards and hooks that write `.grad` themselves, as tiled kernels do."""

import pytest
import torch
from support import ALONE, TINY_BUCKET_MB, against_eager, on_ranks, start
from support.models import WIDTH, Block, Model
from torch import nn


def assign(weight, total):
    weight.grad = total


def add_in_place(weight, total):
    if weight.grad is None:
        weight.grad = total
    else:
        weight.grad += total


def add_through_data(weight, total):
    if weight.grad is None:
        weight.grad = total
    else:
        weight.grad.data += total


class WritesGrad(torch.autograd.Function):
    """A matmul whose backward hands the weight's gradient to `write`, or without that returns it."""

    @staticmethod
    def forward(ctx, x, weight, owner):
        ctx.save_for_backward(x)
        ctx.owner = owner
        return x @ owner.weight

    @staticmethod
    def backward(ctx, grad):
        (x,), owner = ctx.saved_tensors, ctx.owner
        total = sum(rows.t() @ tile for rows, tile in zip(x.split(2), grad.split(2), strict=True))
        if owner.write:
            owner.write(owner.weight, total)
        return grad @ owner.weight.detach().t(), None if owner.write else total, None


class Tiled(Model):
    write = None

    def __init__(self):
        super().__init__()
        self.first, self.last = Block(), Block()
        self.weight = nn.Parameter(torch.randn(WIDTH, WIDTH) / 3)
        self.is_input, self.comes_last = True, False

    @torch.compiler.disable
    def tiled(self, x):
        return WritesGrad.apply(x, self.weight if self.is_input or not self.write else None, self)

    def forward(self, x):
        x = self.first(x)
        x = self.tiled(self.last(x)) if self.comes_last else self.last(self.tiled(x))
        return x.square().mean()


@pytest.mark.parametrize("is_input", [True, False])
@against_eager([ALONE, 0, 2], model=Tiled, bucket_mb=TINY_BUCKET_MB)
def test_a_gradient_assigned_during_backward_is_the_local_one(run, is_input):
    run.model.write, run.model.is_input = None if run.is_oracle else assign, is_input
    for step in range(3):
        run.model.comes_last = step == 2
        run.loss(step).backward()
        run.step()


@pytest.mark.parametrize("write", [add_in_place, add_through_data])
@against_eager([ALONE, 0], model=Tiled)
def test_adding_to_a_plain_gradient_before_the_backend_sees_backward(run, write):
    run.model.write, run.model.comes_last = None if run.is_oracle else write, True
    for step in range(2):
        run.loss(step).backward()
        run.loss(step + 10).backward()
        run.step()


@pytest.mark.parametrize("write", [assign, add_in_place])
@pytest.mark.parametrize("stage", [ALONE, 0, 2])
@on_ranks()
def test_what_cannot_count_names_the_remedy(stage, write):
    run = start(stage, Tiled)
    run.loss(0).backward()
    run.model.write = write
    with pytest.raises(RuntimeError, match=r"(?s)weight\.grad.*during backward.*custom backward.* return"):
        run.loss(1).backward()
    run.optimizer.zero_grad()


def add_a_scalar(weight, total):
    weight.grad.add_(total.sum())


@pytest.mark.parametrize("write", [add_in_place, add_a_scalar])
@pytest.mark.parametrize("stage", [2])
@on_ranks()
def test_adding_to_a_sharded_gradient_before_the_backend_sees_backward(stage, write):
    run = start(stage, Tiled)
    run.loss(0).backward()
    run.model.write = write
    x = run.batch(1, run.rank)[0].requires_grad_()
    with pytest.raises(RuntimeError, match=r"(?s)weight\.grad.*during backward.*custom backward.* return"):
        run.model.tiled(x).sum().backward()


@against_eager([ALONE, 0, 2], model=Tiled, bucket_mb=TINY_BUCKET_MB)
def test_a_hook_that_clears_a_finished_gradient(run):
    def clear(_):
        run.model.last.linear.weight.grad = None

    for step in range(3):
        x = torch.ones((), device=run.model.weight.device, requires_grad=True)
        x.register_hook(clear)
        run.mean(lambda rank, x=x, step=step: run.forward(x * run.batch(step, rank)[0])).backward()
        run.step()
