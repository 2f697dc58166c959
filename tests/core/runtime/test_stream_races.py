"""Two NCCL ranks, with one stream held back and freed memory overwritten: results don't change."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from support import ALONE, MODES, check, device, on_ranks
from support.models import Model, randn
from torch import nn

pytestmark = pytest.mark.gpu

WIDTH = 256
LAYER_MB = WIDTH * WIDTH * 4 / 2**20
DELAY_CYCLES = 20_000_000  # about 10 ms, in which the host gets far ahead of the device


def poison():
    """Fill with NaN whatever the allocator would hand out next on this stream."""
    stream = torch.cuda.current_stream().cuda_stream
    free = [
        block["size"]
        for segment in torch.cuda.memory_snapshot()
        if segment["stream"] == stream
        for block in segment["blocks"]
        if block["state"] == "inactive"
    ]
    sizes = [size for size in sorted(free, reverse=True) if size <= 2**24]
    sizes += [2**20] * 8  # a large free block of the small pool is only reached in pieces
    return len([torch.full((size // 4,), torch.nan, device=device()) for size in sizes])


@torch.library.custom_op("deepcompile_tests::disturb", mutates_args=())
def disturb(x: torch.Tensor, delay: bool) -> torch.Tensor:
    """A copy, made from inside the compiled forward and backward."""
    if delay:
        torch.cuda._sleep(DELAY_CYCLES // 10)
    poison()
    return x.clone()


disturb.register_fake(lambda x, delay: torch.empty_like(x))
disturb.register_autograd(
    lambda ctx, grad: (disturb(grad, ctx.delay), None),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "delay", inputs[1]),
)


class Disturbed(Model):
    def __init__(self, delay):
        super().__init__()
        self.delay = delay
        self.position = nn.Parameter(torch.randn(8, WIDTH))
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(5))

    def batch(self, step, rank):
        return (randn(step, rank, 8, WIDTH),)

    def forward(self, x):
        x = self.layers[0](x) + self.position
        for layer in self.layers[1:]:
            x = x + disturb(layer(x), self.delay).tanh()
        return x.square().mean()


def hold_back_collectives():
    """Queue a collective behind a sleeping stream; the group's later ones wait behind it."""
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(5 * DELAY_CYCLES)
        return dist.all_reduce(torch.zeros(1, device=device()), async_op=True)


@pytest.mark.parametrize("delayed", ["compute", "communication", "compute on a side stream"])
@pytest.mark.parametrize("stage", MODES)
@on_ranks()
def test_a_delayed_stream_and_poisoned_memory(stage, delayed):
    def loop(run):
        pending = []

        def disturbance():
            if run.is_oracle:
                return
            if delayed == "communication":
                pending.append(hold_back_collectives())
            elif run.rank == 0:
                torch.cuda._sleep(DELAY_CYCLES)
            poison()

        batches = [[run.batch(step, rank) for rank in range(run.world)] for step in range(8)]
        torch.cuda.synchronize()
        side = "side" in delayed
        with torch.cuda.stream(torch.cuda.Stream()) if side else contextlib.nullcontext():
            for step in range(4):  # reads nothing, since a read would let the device catch up
                for batch in batches[2 * step : 2 * step + 1 + step % 2]:
                    disturbance()
                    loss = run.mean(lambda rank, batch=batch: run.forward(*batch[rank]))
                    disturbance()
                    loss.backward()
                disturbance()
                if stage != ALONE:
                    run.clip(1.0)
                run.optimizer.step()
                run.optimizer.zero_grad()
            run.loss(9).backward()
            run.step()
        for work in pending:
            work.wait()

    check(
        stage,
        loop,
        lambda: Disturbed(delayed != "communication"),
        lambda model: torch.optim.AdamW(model.parameters(), 0.1, eps=0.1),
        compiler="inductor",
        bucket_mb=LAYER_MB,
    )


@on_ranks()
def test_the_disturbances_expose_a_real_race():
    x = torch.ones(WIDTH, device=device())
    dist.all_reduce(x.clone())
    poison()
    torch.cuda.synchronize()
    held = hold_back_collectives()
    work = dist.all_reduce(x, async_op=True)
    too_early = x.clone()
    held.wait()
    work.wait()
    assert too_early[0] == 1 and x[0] == 2

    freed = torch.ones(WIDTH, device=device())
    address = freed.data_ptr()
    del freed
    poison()
    again = [torch.empty(WIDTH, device=device()) for _ in range(256)]
    assert all(tensor.isnan().all() for tensor in again if tensor.data_ptr() == address)
    assert address in [tensor.data_ptr() for tensor in again]
