"""PyTorch issue 163023: an op that returns nothing is dropped, moved or taken for a value."""

import pytest
import torch
from support import ALONE, TINY_BUCKET_MB, against_eager, on_ranks, start, train
from support.models import Mlp, Stack

import deepcompile


class CheckedInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        torch._assert_async(grad.abs().max() < 100, "the gradient is too large")
        return grad


class Asserting(Mlp):
    def forward(self, x):
        torch._assert_async(x.abs().max() < 100, "the input is too large")
        torch._assert_async(self.first.weight.isfinite().all())
        return self.last(CheckedInBackward.apply(self.first(x)).tanh()).square().mean()


@against_eager([ALONE, 3], model=Asserting, inductor=[3], compile_args={"fullgraph": True}, bucket_mb=TINY_BUCKET_MB)
def test_true_assertions_in_forward_and_backward(run):
    train(run)


@pytest.mark.parametrize(("stage", "compiler"), [(ALONE, "eager"), (3, "eager"), (3, "inductor")])
@on_ranks(world=1, cpu=True)  # on a GPU, a false assertion ends the process's use of the device
def test_false_assertions_fire(stage, compiler):
    run = start(stage, Asserting, compiler=compiler, compile_args={"fullgraph": True})
    train(run, 1)
    (x,) = run.batch(0, 0)
    with pytest.raises(RuntimeError, match="the input is too large"):
        run.forward(x * 1000)
    with pytest.raises(RuntimeError, match="the gradient is too large"):
        (run.forward(x) * 1e9).backward()


@torch.library.custom_op("deepcompile_tests::halve_", mutates_args=["x"])
def halve_(x: torch.Tensor) -> None:
    x.mul_(0.5)


class HalvedInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight):
        return weight * 1

    @staticmethod
    def backward(ctx, grad):
        grad = grad.clone()
        halve_(grad)
        return grad


class Halving(Mlp):
    def forward(self, x):
        return self.last((x @ HalvedInBackward.apply(self.first.weight).t() + self.first.bias).tanh()).mean()


@against_eager([ALONE, 3], model=Halving, inductor=[2], compile_args={"fullgraph": True}, bucket_mb=TINY_BUCKET_MB)
def test_a_store_into_a_gradient_happens_before_it_is_reduced(run):
    train(run)


def remove_dead_code(module, *_):
    module.graph.eliminate_dead_code()
    module.recompile()


@against_eager([2, 3], model=Stack, inductor=[2, 3], bucket_mb=TINY_BUCKET_MB)
def test_our_own_ops_survive_dead_code_removal_and_reordering(run):
    if not run.is_oracle:
        deepcompile.experimental.register_pass(run.model, remove_dead_code)
    reordering = {"reorder_for_locality": True, "reorder_for_peak_memory": True}
    with torch._inductor.config.patch(reordering):
        train(run)
