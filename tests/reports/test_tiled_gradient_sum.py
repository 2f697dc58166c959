"""Reported against Helion: a gradient summed tile by tile has a symbolic length, and its slot a fixed one."""

import pytest
import torch
from support import ALONE, assert_same, device, on_ranks, start
from torch import nn

WIDTH, TILE = 5632, 1024


def sum_tiles(grad, length):
    total = grad.new_zeros(length, dtype=torch.float32)
    for tile in grad.split(TILE):
        total += tile[:, :length].sum(0, dtype=torch.float32)
    return total


@torch.library.custom_op("deepcompile_tests::symbolic_sum", mutates_args=())
def symbolic_sum(grad: torch.Tensor, ruler: torch.Tensor) -> torch.Tensor:
    return sum_tiles(grad, len(ruler))


@torch.library.custom_op("deepcompile_tests::data_dependent_sum", mutates_args=())
def data_dependent_sum(grad: torch.Tensor, ruler: torch.Tensor) -> torch.Tensor:
    return sum_tiles(grad, int(ruler.sum()))


@symbolic_sum.register_fake
def _(grad, ruler):
    return grad.new_empty(ruler.shape, dtype=torch.float32)


@data_dependent_sum.register_fake
def _(grad, ruler):
    return grad.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.float32)


class AddBias(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, bias, ruler, symbolic):
        ctx.save_for_backward(ruler)
        ctx.symbolic = symbolic
        return x + bias.half()

    @staticmethod
    def backward(ctx, grad):
        tiled_sum = symbolic_sum if ctx.symbolic else data_dependent_sum
        return None, tiled_sum(grad, *ctx.saved_tensors), None, None


class Biased(nn.Module):
    def __init__(self):
        super().__init__()
        self.tiled_bias = nn.Parameter(torch.zeros(WIDTH))

    def forward(self, x, ruler, symbolic):
        return AddBias.apply(x, self.tiled_bias, ruler, symbolic)


def tangent(step, rank, rows):
    """Small whole numbers: their sums are exact in fp32 and would be rounded in fp16."""
    column = (torch.arange(rows, device=device()) + step) % 7
    return column.half()[:, None] + ((torch.arange(WIDTH, device=device()) + rank) % 5).half()


def backward(run, step, rows, length, kind):
    grad = tangent(step, run.rank, rows)
    ruler = torch.ones(length, dtype=torch.int64, device=device())
    torch._dynamo.maybe_mark_dynamic(ruler, 0)
    run.forward(grad, ruler, kind == "symbolic").backward(grad)


def start_biased(stage, compiler):
    return start(stage, Biased, compiler=compiler, compile_args={"fullgraph": True, "dynamic": True})


each_kind = pytest.mark.parametrize("kind", ["symbolic", "data-dependent"])


@each_kind
@pytest.mark.parametrize(("stage", "compiler", "rows"), [(ALONE, "eager", 8), (3, "eager", 8), (2, "inductor", 4096)])
@on_ranks()
def test_sizes_that_agree_at_run_time(stage, compiler, rows, kind):
    run = start_biased(stage, compiler)
    for step in range(3):
        backward(run, step, rows, WIDTH, kind)
        expected = sum(tangent(step, rank, rows).sum(0, dtype=torch.float32) for rank in range(2)) / 2
        assert_same(run.grads(), {"tiled_bias": expected}, tolerance=0)
        run.step()


@each_kind
@pytest.mark.parametrize(
    ("stage", "compiler", "good_steps"), [(ALONE, "eager", 0), (2, "inductor", 1), (3, "eager", 1)]
)
@on_ranks()
def test_sizes_that_disagree(stage, compiler, good_steps, kind):
    run = start_biased(stage, compiler)
    for step in range(good_steps):
        backward(run, step, 8, WIDTH, kind)
        run.step()
    with pytest.raises(RuntimeError) as error:
        backward(run, 0, 8, WIDTH - 1, kind)
    # Tracing finds a symbolic length first, and then the error is torch's.
    for fact in ("5632",) if kind == "symbolic" else ("tiled_bias", "5631", "5632", "custom backward"):
        assert fact in str(error.value), f"{fact!r} is not in: {error.value}"
