"""PyTorch issue 144607: compiling on the meta device, with shapes that change."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import compiled, on_ranks
from torch import nn

SHAPES = [(1, 16, 128, 128), (1, 32, 64, 64), (1, 8, 256, 256)]
each_compiler = pytest.mark.parametrize("compiler", ["eager", "inductor"])


def assert_costs_nothing(work):
    """Once compiled, `work` allocates nothing and sends nothing."""
    work()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as trace:
        work()
    events = trace.events()
    assert not [event.name for event in events if event.name.startswith("c10d::")]
    assert max(event.cpu_memory_usage for event in events) <= 8  # a Python scalar wrapped in a tensor


@each_compiler
@on_ranks(world=1, cpu=True)
def test_a_function(compiler):
    function = compiled(lambda x: (x * 2).sum(1), compiler, fullgraph=True)

    def work():
        for shape in SHAPES:
            x = torch.empty(shape, device="meta", requires_grad=True)
            result = function(x)
            result.sum().backward()
            assert result.is_meta and result.shape == (1, *shape[2:])
            assert x.grad.is_meta and x.grad.shape == shape

    assert_costs_nothing(work)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv2d(1, 4, 3)
        self.head = nn.Linear(4, 10)

    def forward(self, x, labels):
        features = self.convolution(x.transpose(0, 1)).relu().mean((2, 3))
        return F.cross_entropy(self.head(features), labels)


@each_compiler
@on_ranks(cpu=True)
def test_a_training_model(compiler):
    if dist.get_rank() == 1:
        return  # so a collective would never finish
    with torch.device("meta"):
        model = Classifier()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    forward = compiled(model, compiler, fullgraph=True)

    def work():
        for shape in SHAPES:
            loss = forward(torch.empty(shape, device="meta"), torch.empty(shape[1], device="meta").long())
            loss.backward()
            assert loss.is_meta and loss.shape == ()
            for name, p in model.named_parameters():
                assert p.grad is not None and p.grad.is_meta and p.grad.shape == p.shape, name
            optimizer.step()
            optimizer.zero_grad()

    assert_costs_nothing(work)
