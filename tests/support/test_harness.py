"""The harness can fail: it reports errors, crashes, hangs and wrong numbers."""

import os
import time

import pytest
import torch
import torch.distributed as dist

from support import RankError, assert_same, device


def count_ranks():
    one = torch.ones(1, device=device())
    dist.all_reduce(one)
    return int(one)


def fail_on_rank_one(how):
    if dist.get_rank() == 1:
        if how == "raised":
            raise ValueError("on purpose")
        if how == "died":
            os._exit(3)
        time.sleep(600)


def test_the_default_group_is_the_world_of_the_test(cpu_ranks):
    for world in (3, 1, 2, 2, 3):
        assert cpu_ranks.run(count_ranks, world=world) == [world] * world
    assert cpu_ranks.run(dist.is_initialized, world=1, group=False) == [False]


@pytest.mark.parametrize("how", ["raised", "died", "hung"])
def test_the_pool_reports_a_failure_and_recovers(cpu_ranks, monkeypatch, how):
    cpu_ranks.run(count_ranks)
    with monkeypatch.context() as patch, pytest.raises(RankError, match=f"rank 1 {how}"):
        if how == "hung":
            patch.setattr(cpu_ranks, "timeout", 3)
        cpu_ranks.run(fail_on_rank_one, how)
    assert cpu_ranks.run(count_ranks) == [2, 2]


@pytest.mark.parametrize("wrong", [None, torch.zeros(2), torch.full((2,), 0.010001), torch.ones(1) / 100])
def test_a_small_wrong_gradient_is_noticed_beside_a_large_right_one(wrong):
    right = {"large": torch.ones(2), "small": torch.full((2,), 0.01)}
    with pytest.raises(AssertionError, match="small"):
        assert_same(right | {"small": wrong}, right)
