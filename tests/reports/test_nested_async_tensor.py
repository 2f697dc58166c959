"""PyTorch issue 180614: an async tensor inside another wrapper is read before its collective is done.

Rank 1 joins each collective late, so a missing wait shows on rank 0 as wrong values.
"""

import time

import pytest
import torch
import torch.distributed as dist
from support import ALONE, assert_same, compiled, device, on_ranks, start
from support.models import WIDTH, Mlp, randn
from torch.distributed._functional_collectives import AsyncCollectiveTensor, all_reduce
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate
from torch.distributed.tensor.debug import _clear_sharding_prop_cache
from torch.testing._internal.two_tensor import TwoTensor


def new_mesh():
    _clear_sharding_prop_cache()  # or results carry an earlier test's mesh, which torch can't trace
    return init_device_mesh(device().type, (2,))


def part(step, rank):
    return randn(step, rank, 4, WIDTH).to(device())


def total(step):
    return part(step, 0) + part(step, 1)


def be_late():
    time.sleep(0.1 * dist.get_rank())


def async_sum(step):
    be_late()
    result = all_reduce(part(step, dist.get_rank()), "sum", dist.group.WORLD)
    assert isinstance(result, AsyncCollectiveTensor)
    return result


def async_dtensor(step, mesh):
    be_late()
    partial = DTensor.from_local(part(step, dist.get_rank()), mesh, [Partial()], run_check=False)
    result = partial.redistribute(mesh, [Replicate()], async_op=True)
    assert isinstance(result._local_tensor, AsyncCollectiveTensor)
    return result


def plain_dtensor(step, mesh):
    return DTensor.from_local(total(step), mesh, [Replicate()], run_check=False)


# Whether each call's input is async. The first calls compile, which hides a late rank.
PATTERNS = {"async": [1, 1, 1], "async first": [1, 0, 1, 0, 1], "plain first": [0, 1, 0, 1, 1]}


@pytest.mark.parametrize("compiler", ["eager", "inductor"])
@pytest.mark.parametrize("pattern", PATTERNS)
@on_ranks()
def test_an_async_tensor_inside_a_dtensor(pattern, compiler):
    mesh = new_mesh()
    function = compiled(lambda x: x.sin() * 2, compiler, fullgraph=True)
    for step, is_async in enumerate(PATTERNS[pattern]):
        result = function((async_dtensor if is_async else plain_dtensor)(step, mesh))
        assert_same(result.to_local(), total(step).sin() * 2, f"call {step}")


@pytest.mark.parametrize("pattern", PATTERNS)
@on_ranks()
def test_an_async_tensor_three_wrappers_deep(pattern):
    function = compiled(lambda x: x.sin() * 2, "inductor", fullgraph=True)
    for step, is_async in enumerate(PATTERNS[pattern]):
        innermost = (async_sum if is_async else total)(step)
        x = innermost
        for _ in range(3):
            x = TwoTensor(total(step), x)
        assert_same(function(x).b.b.b, total(step).sin() * 2, f"call {step}")


class Substitute(torch.autograd.Function):
    """Gives the graph before it the tangent that `make()` returns during backward."""

    @staticmethod
    def forward(ctx, x, make):
        ctx.make = make
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return ctx.make(), None


@pytest.mark.parametrize("pattern", PATTERNS)
@on_ranks()
def test_an_async_tensor_inside_a_dtensor_as_a_tangent(pattern):
    mesh = new_mesh()
    function = compiled(lambda x: x.sin() * 2, "inductor", fullgraph=True)
    for step, is_async in enumerate(PATTERNS[pattern]):
        x = plain_dtensor(9, mesh).requires_grad_()
        make = async_dtensor if is_async else plain_dtensor
        Substitute.apply(function(x), lambda make=make, step=step: make(step, mesh)).sum().backward()
        assert_same(x.grad.to_local(), total(step) * total(9).cos() * 2, f"call {step}")


class TakesDTensor(Mlp):
    def forward(self, x):
        return self.first(x.to_local())[:, :WIDTH].tanh()


@pytest.mark.parametrize(("stage", "compiler"), [(ALONE, "eager"), (2, "inductor"), (3, "eager")])
@on_ranks()
def test_a_model_with_async_inputs_and_tangents(stage, compiler):
    mesh = new_mesh()
    run = start(stage, TakesDTensor, compiler=compiler)
    plain = TakesDTensor().to(device())
    plain.load_state_dict(run.weights())
    for step, is_async in enumerate(PATTERNS["plain first"]):
        output = run.forward((async_dtensor if is_async else plain_dtensor)(step, mesh))
        make = async_sum if is_async else total
        Substitute.apply(output, lambda make=make, step=step: make(step + 10)).sum().backward()
        expected = plain(plain_dtensor(step, mesh))
        expected.backward(total(step + 10))
        assert_same(output.detach(), expected.detach(), f"call {step}")
        assert_same(run.grads(), {name: p.grad for name, p in plain.named_parameters()}, f"call {step}")
