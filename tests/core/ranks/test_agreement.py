"""What it costs the ranks to agree, and what they send."""

import math
import re
import warnings

import pytest
import torch.distributed as dist
from core.ranks.test_ranks_differ import Routed
from support import STAGES, TINY_BUCKET_MB, on_ranks, start, train
from support.models import WIDTH, Mlp, Stack
from support.sockets import bytes_by_sender, connections
from torch import nn

import deepcompile


def counts(run, label):
    """From explain(): in the last step, and so far."""
    return tuple(map(int, re.search(rf"{label} +(\d+) +(\d+)", str(deepcompile.explain(run.model))).groups()))


def steps(run, count, micro_batches=1):
    for step in range(count):
        for micro_batch in range(micro_batches):
            run.loss(step + micro_batch).backward()
        run.clip(1.0)
        run.optimizer.step()
        run.optimizer.zero_grad()


@pytest.mark.parametrize("micro_batches", [1, 4])
@pytest.mark.parametrize("stage", STAGES)
@on_ranks()
def test_a_steady_step_waits_after_each_pass_for_clipping_and_for_the_update(stage, micro_batches):
    run = start(stage, Stack, bucket_mb=TINY_BUCKET_MB)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*agreed plan")
        steps(run, 12, micro_batches)
    assert counts(run, "exchanges waited for")[0] == micro_batches * (2 if stage == 3 else 1) + 2
    assert counts(run, "negotiations")[0] == 0 and counts(run, "off the plan") == (0, 0)


@pytest.mark.parametrize("stage", STAGES)
@on_ranks(fresh=True)
def test_a_mismatch_in_a_steady_job_is_named_on_every_rank(stage):
    run = start(stage, Stack, bucket_mb=TINY_BUCKET_MB)
    steps(run, 6, 2)
    with pytest.raises(RuntimeError, match=r"(?s)different collective calls.*rank 0: .*rank 1: clip_grad_norm_"):
        steps(run, 1, 2 - run.rank)


@on_ranks()
def test_a_job_that_keeps_leaving_its_plan_gets_one_warning():
    run = start(3, Routed, compiler=None, bucket_mb=TINY_BUCKET_MB)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        train(run, 20)
    said = [str(each.message) for each in caught if "agreed plan" in str(each.message)]
    assert len(said) == (run.rank == 0) and all(re.search(r"because some rank .* bucket \d", text) for text in said)
    assert counts(run, "negotiations")[1] >= counts(run, "off the plan")[1] > 10


@on_ranks(12, cpu=True, fresh=True)
def test_agreement_connects_a_rank_to_few_others():
    dist.barrier()
    before = connections()
    train(start(2, compiler=None))
    assert 0 < len(connections().keys() - before.keys()) <= 2 * math.ceil(math.log2(12)) < 11


class Wide(Mlp):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(WIDTH, 512)
        self.last = nn.Sequential(*(nn.Linear(512, 512) for _ in range(8)))


@on_ranks(4, cpu=True)
def test_bytes_that_cross_between_replicas():
    def crossing(shard_size):
        """In a step, from one half of the ranks to the other, in units of the model's size."""
        run = start(3, Wide, compiler=None, shard_size=shard_size)
        steps(run, 3)
        before = connections()
        steps(run, 10)
        received = bytes_by_sender(before, connections())
        shares = [None] * 4
        dist.all_gather_object(shares, sum(size for rank, size in received.items() if rank // 2 != run.rank // 2))
        return sum(shares) / 2 / 10 / sum(param.nbytes for param in run.model.parameters())

    assert crossing(2) == pytest.approx(1, rel=0.1)
    assert crossing(None) > 2.5
