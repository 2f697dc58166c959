"""Buckets never break the graph, and they leave while backward still runs."""

import pytest
import torch
from support import on_ranks, start, train
from support.models import Model, randn
from torch import nn
from torch._dynamo.utils import counters

WIDTH = 32
LAYER_MB = WIDTH * WIDTH * 4 / 2**20


class Deep(Model):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(6))

    def batch(self, step, rank):
        return (randn(step, rank, 4, WIDTH),)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x).tanh()
        return x.sum()


@pytest.mark.slow
@pytest.mark.parametrize("stage", [2, 3])
@on_ranks()
def test_there_is_one_graph_whatever_the_bucket_size(stage):
    for layers in (0.1, 2, 100):
        torch.compiler.reset()
        counters.clear()
        train(start(stage, Deep, bucket_mb=layers * LAYER_MB))
        assert counters["stats"]["unique_graphs"] == 1 and not counters["graph_break"]


def sends_gradients(event):
    return event.name.startswith("c10d::") and "gather" not in event.name and "broadcast" not in event.name


@pytest.mark.parametrize(("stage", "compiler"), [(0, "eager"), (3, "eager"), (2, "inductor")])
@on_ranks()
def test_buckets_leave_before_backward_ends(stage, compiler):
    run = start(stage, Deep, compiler=compiler, bucket_mb=LAYER_MB)
    train(run, 2)
    loss = run.loss(2)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as trace:
        loss.backward()
    events = trace.events()
    last_matmul = max(e.time_range.start for e in events if e.name in ("aten::mm", "aten::addmm", "aten::addmm_"))
    early = [e.name for e in events if sends_gradients(e) and e.time_range.start < last_matmul]
    assert len(early) >= 4, early
