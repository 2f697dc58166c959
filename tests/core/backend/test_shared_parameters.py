"""One parameter gets several gradients, or one graph serves several parameters."""

import torch
import torch.nn.functional as F
from support import ALONE, TINY_BUCKET_MB, against_eager, train
from support.models import WIDTH, Model, Stack, tokens
from torch import nn


class TiedAcrossABreak(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(9, WIDTH)
        self.middle = nn.Linear(WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, 9, bias=False)
        self.embedding.weight = self.head.weight

    def batch(self, step, rank):
        return (tokens(step, rank, 9, 5),)

    def forward(self, text):
        h = self.middle(self.embedding(text))
        torch._dynamo.graph_break()
        return F.cross_entropy(self.head(h), text)


@against_eager([ALONE, 3], model=TiedAcrossABreak, inductor=[2], bucket_mb=TINY_BUCKET_MB)
def test_embedding_and_head_tied_across_a_graph_break(run):
    train(run)


@against_eager([ALONE, 3], model=lambda: Stack(12), compiler=None, bucket_mb=TINY_BUCKET_MB)
def test_one_block_compiled_once_serves_many_layers(run):
    torch._dynamo.utils.counters.clear()
    for block in () if run.is_oracle else run.model.blocks:
        block.compile(backend="deepcompile", options={"compiler": "eager"})
    train(run)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] <= 2  # the first input needs no gradient


@against_eager([ALONE, 2, 3], model=Stack, bucket_mb=TINY_BUCKET_MB)
def test_a_block_is_called_more_often_than_in_the_last_step(run):
    blocks = [run.compile(block) for block in run.model.blocks]
    for step, repeats in enumerate([1, 1, 3, 1, 2]):

        def forward(x, repeats=repeats):
            for block in blocks * repeats:
                x = block(x)
            return x.tanh().square().mean()

        run.loss(step, forward).backward()
        run.step()


@against_eager([ALONE, 0, 3], bucket_mb=TINY_BUCKET_MB)
def test_two_backwards_over_a_retained_graph(run):
    for step in range(3):
        loss = run.loss(step)
        loss.backward(retain_graph=True)
        (3 * loss).backward()
        run.step()


@against_eager([ALONE, 2, 3], bucket_mb=TINY_BUCKET_MB)
def test_several_forwards_before_their_backwards(run):
    for step in range(3):
        first, second, third = (run.loss(step + 10 * turn) for turn in range(3))
        (first + 2 * third).backward()
        second.backward()
        run.step()


class Twins(Model):
    """Two parameters of the same values, which must not be taken for one."""

    def __init__(self):
        super().__init__()
        self.first = nn.Parameter(torch.ones(WIDTH))
        self.second = nn.Parameter(torch.ones(WIDTH))


@against_eager([ALONE, 3], model=Twins)
def test_one_function_gets_its_parameters_in_any_order(run):
    function = run.compile(lambda x, a, b: ((x * a).tanh() + x * x * b).square().mean())
    first, second = run.model.parameters()
    for step, weights in enumerate([(first, second), (second, first), (first, first), (2 * first, second)]):
        run.loss(step, lambda x, weights=weights: function(x, *weights) + (first * second).sum()).backward()
        run.step()


@against_eager([ALONE, 2], model=Twins)  # at stage 3 torch refuses: the parameters are subclasses
def test_mutated_inputs_that_alias_do_not_shift_the_parameters(run):
    def function(a, b):
        a.mul_(2)
        return ((a * run.model.first).tanh() + b * b * run.model.second).square().mean()

    function = run.compile(function)
    for step in range(3):
        run.loss(step, lambda x: function(x[:3], x[1:])).backward()
        run.step()


@against_eager([3], inductor=[3], model=Twins)
def test_outputs_that_are_views_of_one_tensor(run):
    def views(x):
        whole = x * run.model.first + run.model.second
        other = whole.sin()
        return whole[:2], whole[1:], other, other[0], other[1:], x[:1], x[1:]

    views = run.compile(views)
    for step in range(2):
        run.loss(step, lambda x: sum(view.square().mean() for view in views(x))).backward()
        run.step()
