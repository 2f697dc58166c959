"""DeepSpeed issue 7682: a parameter's gradient is also an input of further math in the same graph."""

import re

import pytest
import torch
from support import ALONE, TINY_BUCKET_MB, against_eager, on_ranks, start, train
from support.models import WIDTH, Model, randn
from torch import nn

import deepcompile


class Positional(nn.Module):
    """`pos` has the activation's full shape, so the linear layer's gradients are made from its gradient."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(WIDTH, 7)
        self.pos = nn.Parameter(torch.randn(2, 3, 7))
        self.out = nn.Linear(7, 5)

    def batch(self, step, rank):
        return (randn(step, rank, 2, 3, WIDTH),)

    def forward(self, x):
        return self.out(torch.tanh(self.linear(x) + self.pos)).square().mean()


@against_eager([], model=Positional, inductor=[ALONE, 0, 2, 3], bucket_mb=TINY_BUCKET_MB)
def test_a_gradient_that_feeds_a_sum_and_a_reshape(run):
    train(run)


@pytest.mark.parametrize("stage", [3])
@on_ranks()
def test_the_graph_shows_reduce_grad_then_sync_grad_then_sum(stage):
    run = start(stage, Positional, compiler="inductor", bucket_mb=TINY_BUCKET_MB)
    train(run, 1)
    text = str(deepcompile.explain(run.model))
    calls = re.findall(r"(\w+) = \w+\.(\w+)[\w.]*\((\w+)", text[text.index("tangents_1") :])
    source = {name: (op, argument) for name, op, argument in calls}

    def chain(name):
        op, argument = source[name]
        return [*(chain(argument) if argument in source and argument != name else []), op]

    chains = [[op for op in chain(name) if op not in ("view", "reshape")] for name in source]
    assert ["reduce_grad", "sync_grad", "sum"] in [ops[-3:] for ops in chains], chains


class SumOfParameters(Model):
    """One node is the gradient of two parameters, of a third through a view, and of the input."""

    def __init__(self):
        super().__init__()
        self.a = nn.Parameter(torch.randn(4, WIDTH))
        self.b = nn.Parameter(torch.randn(4, WIDTH))
        self.c = nn.Parameter(torch.randn(WIDTH, 4))

    def forward(self, x):
        return (self.a + self.b + self.c.t() + x).tanh()


@against_eager([ALONE, 3], model=SumOfParameters, inductor=[0, 2], bucket_mb=TINY_BUCKET_MB)
def test_a_sum_of_parameters_and_an_input_that_requires_grad(run):
    for step in range(3):
        inputs = [run.batch(step, rank)[0].requires_grad_() for rank in range(run.world)]
        for _ in range(1 + step % 2):
            run.mean(lambda rank, inputs=inputs: run.forward(inputs[rank]).square().mean()).backward()
        run.step()  # first, so that an input's gradient which aliases a bucket would be spoilt by now
        run.record("input's gradient", inputs[run.rank].grad * (run.world if run.is_oracle else 1))


class PassThrough(SumOfParameters):
    def forward(self, x):
        return self.a + self.b + self.c.t() + x


@against_eager([ALONE, 3], model=PassThrough, inductor=[2])
def test_the_gradient_is_the_callers_own_tangent(run):
    for step in range(3):
        tangents = [run.batch(step, rank)[0] for rank in range(run.world)]
        if run.is_oracle:
            run.forward(tangents[0]).backward(sum(tangents) / run.world)
        else:
            run.forward(tangents[0]).backward(tangents[run.rank])
        run.record("tangent", tangents[run.rank])
        tangents[run.rank].zero_()
        run.step()
        run.forward(tangents[0]).sum().backward()  # a tangent with zero strides
        run.step()
