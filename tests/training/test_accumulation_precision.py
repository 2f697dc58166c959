"""The precision in which each stage sums bf16 gradients over many micro-batches, as docs/memory.md states it."""

import contextlib

import pytest
import torch
from support import STAGES, device, on_ranks, start
from torch import nn

MICRO_BATCHES = 300  # in bf16, 256 + 1 is 256


def sum_of_ones(stage, no_sync, **options):
    run = start(stage, lambda: nn.Linear(1, 1, bias=False), compiler=None, param_dtype=torch.bfloat16, **options)
    with run.no_sync() if no_sync else contextlib.nullcontext():
        for _ in range(MICRO_BATCHES):
            run.model(torch.ones(1, device=device())).backward()
    return run.grads()["weight"].item()


@pytest.mark.parametrize("stage", STAGES)
@on_ranks()
def test_the_precision_of_accumulated_gradients(stage):
    if stage >= 2:
        assert sum_of_ones(stage, no_sync=True) == MICRO_BATCHES
    else:
        assert sum_of_ones(stage, no_sync=True) == 256
        assert sum_of_ones(stage, no_sync=True, reduce_dtype=torch.float32) == MICRO_BATCHES
        assert sum_of_ones(stage, no_sync=False) == MICRO_BATCHES
