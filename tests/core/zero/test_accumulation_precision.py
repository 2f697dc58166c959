"""Every stage sums the gradients of many micro-batches in fp32, and sends them in bf16."""

import contextlib

import pytest
import torch
from support import device, on_ranks, start
from support.models import randn
from torch import nn

from deepcompile._zero.registry import state_of

MICRO_BATCHES = 512


@pytest.mark.slow
@pytest.mark.parametrize(("stage", "no_sync"), [(0, True), (0, False), (1, True), (2, True), (3, False)])
@on_ranks()
def test_the_sum_of_many_micro_batches(stage, no_sync):
    run = start(stage, lambda: nn.Linear(64, 1, bias=False), compiler=None, param_dtype=torch.bfloat16)
    batches = [(1 + randn(0, rank, MICRO_BATCHES, 64)).bfloat16() for rank in range(run.world)]
    for number, x in enumerate(batches[run.rank], start=1):
        with run.no_sync() if no_sync and number < MICRO_BATCHES else contextlib.nullcontext():
            run.model(x.to(device())).backward()
    exact = torch.stack(batches).double().sum(1).mean(0)
    assert (run.grads()["weight"][0] - exact).norm() < 0.004 * exact.norm()


@pytest.mark.parametrize("stage", [0, 1])
@on_ranks()
def test_a_local_sum_is_sent_in_bf16(stage):
    run = start(stage, param_dtype=torch.bfloat16)
    with run.no_sync():
        run.loss(0).backward()
    run.loss(1).backward()
    arrived = state_of(run.model.last.weight).runtime.bucket(0).reduced
    assert arrived.dtype == torch.bfloat16
