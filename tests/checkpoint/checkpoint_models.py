"""What the checkpoint tests share."""

import contextlib
import threading
from unittest import mock

import torch
import torch.distributed as dist
from support import device
from support.models import randn
from torch import nn

import deepcompile

TINY_BUCKETS = 100 / 2**20


class Mixed(nn.Module):
    """Tied, frozen, unused, empty, scalar and channels-last parameters, and both kinds of buffer."""

    def __init__(self, noisy=False, width=5):
        super().__init__()
        self.conv = nn.Conv2d(3, width, 2).to(memory_format=torch.channels_last)
        self.noise = nn.Sequential(nn.BatchNorm1d(width), nn.Dropout(0.3)) if noisy else nn.Identity()
        self.frozen = nn.Linear(width, width).requires_grad_(False)
        self.first = nn.Linear(width, width, bias=False)
        self.second = nn.Linear(width, width)
        self.second.weight = self.first.weight
        self.gain = nn.Parameter(torch.rand(()) + 1)
        self.unused = nn.Parameter(torch.randn(3))
        self.empty = nn.Parameter(torch.zeros(0, 2))
        self.register_buffer("shift", torch.randn(width))
        self.register_buffer("ramp", torch.arange(width) / width, persistent=False)

    def batch(self, step, rank):
        return (randn(step, rank, 4, 3, 2, 2),)

    def forward(self, x):
        h = self.noise(self.conv(x).flatten(1).tanh()) + (self.shift + self.ramp).to(x.dtype)
        return (self.gain * self.second(self.first(self.frozen(h)).tanh())).float().square().mean()


def adam(model, cls=torch.optim.AdamW, **options):
    trainable = [p for p in model.parameters() if p.requires_grad]
    groups = [{"params": trainable[:3]}, {"params": trainable[3:], "lr": 0.02}]
    return cls(groups, lr=0.01, **options)


def make(stage, seed=0, model=Mixed, optimizer=adam, **options):
    """A model and its optimizer, prepared unless `stage` is None."""
    torch.manual_seed(seed)
    module = model().to(device())
    built = optimizer(module) if optimizer else None
    if stage is not None:
        deepcompile.prepare(module, built, zero_stage=stage, **{"bucket_mb": TINY_BUCKETS, **options})
    return module, built


def train(model, optimizer, steps, same_data=False):
    """With `same_data`, the run doesn't depend on the number of ranks."""
    losses = []
    for step in steps:
        loss = model(*(x.to(device()) for x in model.batch(step, 0 if same_data else dist.get_rank())))
        loss.backward()
        for each in optimizer if isinstance(optimizer, list) else [optimizer]:
            each.step()
            each.zero_grad()
        losses.append(loss.item())
    return losses


@contextlib.contextmanager
def held_writer():
    """Background saves that begin in the block write nothing until it ends, or calls what this yields."""
    from deepcompile._features.checkpoint import writer

    released, write = threading.Event(), writer.write_checkpoint

    def hold(*args):
        assert threading.current_thread() is threading.main_thread() or released.wait(120)
        write(*args)

    with mock.patch.object(writer, "write_checkpoint", hold):
        try:
            yield released.set
        finally:
            released.set()
