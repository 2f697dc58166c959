"""What it costs the ranks to agree, and what they send."""

import math
import re
import warnings

import pytest
import torch.distributed as dist
from support import TINY_BUCKET_MB, on_ranks, start, train
from support.models import Routed, Stack
from support.sockets import connections

from deepcompile._zero.registry import prepared_state


def agreement_of(run):
    return prepared_state(run.model, "the test").agreement


def steps(run, count, micro_batches=1):
    for step in range(count):
        for micro_batch in range(micro_batches):
            run.loss(step + micro_batch).backward()
        run.clip(1.0)
        run.optimizer.step()
        run.optimizer.zero_grad()


@pytest.mark.parametrize(("stage", "micro_batches"), [(0, 4), (1, 4), (2, 1), (2, 4), (3, 1), (3, 4)])
@on_ranks()
def test_a_steady_step_waits_after_each_pass_for_clipping_and_for_the_update(stage, micro_batches):
    run = start(stage, Stack, bucket_mb=TINY_BUCKET_MB)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*agreed plan")
        steps(run, 12, micro_batches)
    last_step, so_far = agreement_of(run).last_step, agreement_of(run).so_far()
    assert last_step.waited == micro_batches * (2 if stage == 3 else 1) + 2
    assert last_step.negotiations == so_far.plan_misses == 0


@pytest.mark.parametrize("stage", [2, 3])
@on_ranks(fresh=True)
def test_a_mismatch_in_a_steady_job_is_named_on_every_rank(stage):
    run = start(stage, Stack, bucket_mb=TINY_BUCKET_MB, compiler=None)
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
    so_far = agreement_of(run).so_far()
    assert so_far.negotiations >= so_far.plan_misses > 10


@pytest.mark.slow
@on_ranks(12, cpu=True, fresh=True)
def test_agreement_connects_a_rank_to_few_others():
    dist.barrier()
    before = connections()
    train(start(2, compiler=None))
    assert 0 < len(connections().keys() - before.keys()) <= 2 * math.ceil(math.log2(12)) < 11
