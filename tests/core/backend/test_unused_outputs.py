"""What feeds only outputs that a backward doesn't use gets no gradient, as in eager."""

import pytest
import torch
from support import ALONE, against_eager, check, on_ranks
from support.models import WIDTH, Block, Model
from torch import nn
from torch.utils.checkpoint import checkpoint

import deepcompile


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.5, eps=1e-2)


class TwoHeads(Model):
    def __init__(self):
        super().__init__()
        self.trunk, self.left, self.right = Block(), nn.Linear(WIDTH, 3), nn.Linear(WIDTH, 3)

    def forward(self, x):
        h = self.trunk(x)
        return self.left(h), self.right(h)


@against_eager([ALONE, 2, 3], model=TwoHeads, optimizer=adamw, inductor=[3])
def test_two_heads_in_turn(run):
    for step in range(3):
        run.loss(step, lambda x, step=step: run.forward(x)[step % 2].square().mean()).backward()
        run.step()


@against_eager([0, 3], model=TwoHeads)
def test_ranks_and_backwards_that_use_other_heads(run):
    run.mean(lambda rank: run.forward(*run.batch(0, rank))[rank % 2].sum()).backward()
    run.step()
    outputs = {}
    for head in (0, 1):
        run.mean(
            lambda rank, head=head: outputs.setdefault(rank, run.forward(*run.batch(1, rank)))[head].sum()
        ).backward(retain_graph=True)
        run.record("gradient", run.grads())
        run.optimizer.zero_grad()
    left = run.forward(*run.batch(2, run.rank))[0].sum()
    weights = run.model.left.weight, run.model.right.weight
    run.record("local", dict(enumerate(torch.autograd.grad(left, weights, allow_unused=True))))


class Towers(Model):
    """`join` is a graph whose second input feeds only its second output."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.third, self.head = Block(), Block(), Block(), nn.Linear(WIDTH, 2)

    def join(self, a, b):
        return a.sin(), self.head(b)


@pytest.mark.slow
@pytest.mark.parametrize("upstream", ["eager", "compiled", "reentrant", "checkpointed"])
@against_eager([0, 3], model=Towers)
def test_what_lies_before_an_unused_output(run, upstream):
    model, join, seen = run.model, run.compile(run.model.join), set()
    second, third = (each if upstream == "eager" else run.compile(each) for each in (model.second, model.third))
    model.head.bias.register_hook(lambda grad: 2 * grad)
    model.second.linear.bias.register_hook(lambda grad: 2 * grad)
    if upstream == "eager":
        model.third.register_full_backward_hook(lambda *_: seen.add("third"))

    def loss(x, used):
        h = model.first(x)
        if upstream in ("eager", "compiled"):
            b = third(second(h))
        else:
            b = checkpoint(lambda h: third(second(h)), h, use_reentrant=upstream == "reentrant")
        b.register_hook(lambda grad: 3 * grad)
        return join(h, b)[used].square().mean()

    for step in range(3):
        run.loss(step, lambda x, step=step: loss(x, step % 2)).backward()
        run.record("hooks", sorted(seen))
        run.step()


class Singular(TwoHeads):
    def forward(self, x):
        h = self.trunk(x)
        return self.left(h), self.right((h - h.detach()).sqrt()), (0 * h).log()


@against_eager([2], model=Singular, inductor=[2])
def test_an_unused_output_with_an_infinite_derivative(run):
    run.loss(0, lambda x: run.forward(x)[0].square().mean()).backward()
    run.step()


class ManyKinds(Model):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(5))

    def forward(self, x, changed):
        a, b, c, d = (layer(x) for layer in self.layers[1:])
        changed.mul_(a)
        return x.shape[0], x[0], x.argmax(), b.tanh(), None, c.tanh().t(), (e := d.tanh())[0], e[1:], changed


@pytest.mark.slow
@against_eager([2], model=ManyKinds, inductor=[2], compile_args={"dynamic": True})
def test_changed_inputs_and_views_among_the_outputs(run):
    def loss(x, used):
        return run.forward(x, run.model.layers[0](x))[used].square().mean()

    for step, used in enumerate([3, 5, 6, 7, 8]):
        run.loss(step, lambda x, used=used: loss(x, used)).backward()
        run.step()


class Exits(Model):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(TwoHeads() for _ in range(2))

    def forward(self, x, head):
        return sum(block(x)[head].square().mean() for block in self.blocks)


@on_ranks()
def test_blocks_with_two_heads():
    def loop(run):
        if not run.is_oracle:
            deepcompile.compile_blocks(run.model, options={"compiler": "eager"})
        for step in range(3):
            run.loss(step, lambda x, step=step: run.model(x, step % 2)).backward()
            run.step()

    check(2, loop, Exits, adamw, compiler=None)
