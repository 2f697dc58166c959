"""State that a process has once: threads, and models on several process groups."""

import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from support import TINY_BUCKET_MB, against_eager, on_ranks, start, train
from support.models import Stack


@against_eager([3])
def test_threads_may_take_turns(run):
    for step in range(3):
        with ThreadPoolExecutor(1) as thread:
            thread.submit(lambda step=step: run.loss(step).backward()).result()
        run.step()


@pytest.mark.parametrize("stage", [0, 3])
@on_ranks(cpu=True)
def test_a_second_thread_in_backward_is_refused(stage):
    first, second = start(stage, Stack, compiler=None), start(stage, Stack, compiler=None)
    first_is_halfway, second_has_tried = threading.Event(), threading.Event()

    def pause(*_):
        first_is_halfway.set()
        assert second_has_tried.wait(60)

    hook = first.model.blocks[1].register_full_backward_pre_hook(pause)
    losses = first.loss(0), second.loss(0)
    with ThreadPoolExecutor(1) as thread:
        backward = thread.submit(losses[0].backward)
        assert first_is_halfway.wait(60)
        try:
            with pytest.raises(RuntimeError, match=r"two threads .* from one thread"):
                losses[1].backward()
        finally:
            second_has_tried.set()
        backward.result()
    hook.remove()
    first.step()
    train(second)
    assert all(torch.equal(first.records[0][1][name], grad) for name, grad in second.records[0][1].items())


class AllReduceInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        dist.all_reduce(torch.ones(1), async_op=True).wait(timedelta(seconds=4))
        return grad


class SkipsBelowACollective(Stack):
    skips = False

    def __init__(self):
        super().__init__(depth=6)

    def forward(self, x):
        for block in self.blocks[: 1 if self.skips else -1]:
            x = block(x)
        return self.blocks[-1](AllReduceInBackward.apply(x)).square().mean()


@pytest.mark.slow
@on_ranks(cpu=True, fresh=True)
def test_a_timeout_names_collectives_of_the_users_own():
    group = dist.new_group(timeout=timedelta(seconds=2))
    run = start(2, SkipsBelowACollective, compiler=None, process_group=group, bucket_mb=TINY_BUCKET_MB)
    train(run, 2)
    run.model.skips = run.rank == 1
    with pytest.raises(RuntimeError, match="a collective of your own" if run.rank == 1 else None):
        run.loss(2).backward()


@pytest.mark.parametrize("stage", [0, 3])
@on_ranks(cpu=True, fresh=True)
def test_two_models_on_two_groups_that_ranks_reach_in_other_orders(stage):
    groups = [dist.new_group(timeout=timedelta(seconds=20)) for _ in range(2)]
    runs = [start(stage, Stack, compiler=None, process_group=group, bucket_mb=TINY_BUCKET_MB) for group in groups]
    alone = start(stage, Stack, compiler=None)
    train(alone)
    for step in range(3):
        sum(run.loss(step) for run in runs[:: 1 if dist.get_rank() else -1]).backward()
        for run in runs:
            run.step()
    for run in runs:
        torch.testing.assert_close([value for _, value in run.records], [value for _, value in alone.records])
