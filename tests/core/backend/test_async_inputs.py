"""Blocks whose input is the result of a collective that is still under way."""

import pytest
import torch
import torch.distributed as dist
from support import assert_same, build, device, on_ranks
from support.models import WIDTH, randn
from torch import nn
from torch.distributed._functional_collectives import all_to_all_single

import deepcompile


class Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return all_to_all_single(x, None, None, dist.group.WORLD)

    @staticmethod
    def backward(ctx, grad):
        return all_to_all_single(grad.contiguous(), None, None, dist.group.WORLD)


class Exchanging(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(2))

    def forward(self, x):
        return self.blocks[1](Exchange.apply(self.blocks[0](x))).square().mean()


@pytest.mark.parametrize("stage", [2, 3])
@on_ranks()
def test_the_gradient_goes_back_through_the_collective(stage):
    model, plain, x = build(Exchanging), build(Exchanging), randn(0, dist.get_rank(), 4, WIDTH).to(device())
    deepcompile.prepare(model, torch.optim.SGD(model.parameters()), zero_stage=stage)
    deepcompile.compile_blocks(model, options={"compiler": "eager"})
    model(x).backward()
    plain(x).backward()
    for param in plain.parameters():
        dist.all_reduce(param.grad.div_(2))
    assert_same(deepcompile.full_grads(model), {name: param.grad for name, param in plain.named_parameters()})
