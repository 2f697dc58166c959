"""A stage-3 parameter in a higher-order operator matches eager, or raises. Its clone works."""

import functools

import pytest
import torch
from support import against_eager, check, on_ranks, start, train
from support.models import WIDTH, Model
from torch import func, nn
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan, while_loop
from torch.nn.attention.flex_attention import flex_attention


class Through(Model):
    def __init__(self, operator, clone=False):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(WIDTH, WIDTH) / 3)
        self.operator, self.clone = operator, clone

    def forward(self, x):
        return self.operator(x, self.weight.clone() if self.clone else self.weight).square().mean()


def attend(x, weight):
    query = x[None, None]
    return flex_attention(query, query, query, lambda score, batch, head, row, column: score + weight[row, column])


TORCHS_ERRORS = (RuntimeError, TypeError, AssertionError)
REFUSED = {
    "while_loop": lambda x, w: while_loop(lambda i, x: i < 2, lambda i, x: (i + 1, x @ w), (x.new_zeros(()), x))[1],
    "scan": lambda x, w: scan(lambda carry, row: ((carry @ w + row).tanh(), carry.clone()), x[0], x)[0],
    "map": lambda x, w: map_rows(torch.sin, w),
    "flex_attention": attend,
}


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.13", reason="Dynamo's tracing of these has been checked from torch 2.13 on")
@pytest.mark.parametrize("name", REFUSED)
@on_ranks(world=1, cpu=True)
def test_operators_that_keep_their_body(name):
    def evaluate(run):
        run.record("loss", run.loss(0))

    model = functools.partial(Through, REFUSED[name])
    with torch.set_grad_enabled(name != "flex_attention"):  # it has no backward on a CPU
        for compiler in (None, "eager"):
            with pytest.raises(TORCHS_ERRORS):
                evaluate(start(3, model, compiler=compiler))
        loop = functools.partial(train, steps=1) if torch.is_grad_enabled() else evaluate
        check(3, loop, functools.partial(model, clone=True))


@torch.compiler.nested_compile_region
def region(x, weight):
    return (x @ weight).sin()


@on_ranks(world=1)
def test_a_nested_region():
    model = functools.partial(Through, region)
    if torch.__version__ < "2.13":
        with pytest.raises(TORCHS_ERRORS):
            train(start(3, model), 1)
        model = functools.partial(model, clone=True)
    check(3, functools.partial(train, steps=1), model)


def inlined(x, weight):
    x = torch.cond(x.sum() > 0, lambda x: x * weight.shape[0], torch.cos, (x,))
    x = func.vmap(lambda row: row @ weight)(x)
    return x @ func.grad(lambda weight: (x @ weight).sin().sum())(weight)


@against_eager([3], world=1, model=functools.partial(Through, inlined))
def test_operators_that_are_inlined_or_read_only_the_shape(run):
    train(run, 1)
