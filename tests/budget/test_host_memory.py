"""Nothing is offloaded beyond a rank's share of the host's memory."""

import functools
import os
from dataclasses import replace
from unittest import mock

import pytest
import torch
from budgets import Block, Tower, planner_of
from support import build, by_shapes_alone, check, on_ranks, start, train
from test_simulation import GIB, calls, job

import deepcompile
from deepcompile._features.budget import host
from deepcompile._features.budget.search import Search

MODEL = functools.partial(Tower, Block, 12, 64, rows=lambda step, rank: 4)
STATE = 12 * 2 * 4 * (8 * 64 * 64 + 5 * 64) // 2  # Adam's, on each of two ranks


def adamw(model):
    return torch.optim.AdamW(model.parameters(), 0.01, eps=0.01)


def host_with(nbytes):
    """Only rank 1's host is that small."""
    return mock.patch.object(host, "share", lambda: int(nbytes / 0.9) if torch.distributed.get_rank() else 2**40)


@pytest.mark.parametrize(
    ("own", "limits", "least"),
    [
        ("0::/", {"memory.max": "4096"}, 4096),
        ("0::/job/step", {"job/memory.max": "2048", "job/step/memory.max": "max"}, 2048),
        ("4:memory:/docker/1f\n1:cpu:/\n0::/", {"memory/memory.limit_in_bytes": "1024"}, 1024),
        ("0::/", {}, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")),
    ],
    ids=["container", "slurm", "cgroup 1", "none"],
)
def test_a_nodes_ranks_share_the_least_limit(own, limits, least, tmp_path, monkeypatch):
    for name, text in {"own": own, **limits}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(host, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(host, "_CGROUPS", tmp_path)
    monkeypatch.setattr(host, "ranks_per_node", lambda: 4)
    assert host.share() == least // 4


@pytest.mark.parametrize("options", [{"zero_stage": 3}, {"zero_stage": "auto"}])
@on_ranks(cpu=True)
def test_forced_offloading_is_refused_before_anything_changes(options):
    optimizer = adamw(model := build(MODEL))
    with host_with(STATE // 2):
        with pytest.raises(ValueError, match=r'host memory.* needs 1.52 MiB: optimizer state 1.51 MiB.*="auto"'):
            deepcompile.prepare(model, optimizer, offload_optimizer=True, **options)
        deepcompile.prepare(model, optimizer, offload_optimizer="auto", memory_budget="1GiB", **options)


@on_ranks(cpu=True)
def test_a_later_optimizer_and_frozen_weights_count():
    with host_with(STATE // 4):
        model, _ = deepcompile.prepare(build(MODEL), None, offload_optimizer=True)
        with pytest.raises(ValueError, match="host memory"):
            deepcompile.prepare(model, adamw(model), offload_optimizer=True)
        options = {"offload_optimizer": True, "param_dtype": torch.bfloat16}
        frozen = build(MODEL).requires_grad_(False)
        frozen.blocks[0].up.bias.requires_grad_()
        with pytest.raises(ValueError, match=r"fp32 values of frozen weights.*built in param_dtype"):
            deepcompile.prepare(frozen, None, **options)
        deepcompile.prepare(frozen.bfloat16(), None, **options)


@on_ranks(cpu=True)
def test_auto_offloads_what_the_host_holds_and_says_when_that_is_too_little():
    options = {"compiler": None, "offload_optimizer": "auto"}
    with host_with(STATE // 2 + 16):
        model = planner_of(start(3, MODEL, adamw, memory_budget="1GiB", **options)).model
        least = sum(model.least(()).values())
        with pytest.raises(ValueError, match=r"least that can work.*more host memory \(a rank's 7\d\d.\d\d KiB are"):
            start(3, MODEL, adamw, memory_budget=least - 1, **options)

        def loop(run):
            train(run)
            assert run.is_oracle or len(planner_of(run).plan.offloaded) == 6

        with by_shapes_alone():
            check(3, loop, MODEL, adamw, memory_budget=least, **options)


def test_pinned_blocks_count_as_torch_rounds_them():
    assert [host.Host(pins=True).block(size) for size in (0, 1, 1024, 1025)] == [0, 1, 1024, 2048]
    tight = job(0.1, offload="auto")
    tight = replace(tight, model=replace(tight.model, host=host.Host(3 * GIB, pins=True)), spare_host=64 * GIB)
    plan = Search(tight, calls(), GIB).best()  # nothing fits, so it takes the leanest
    assert sum(tight.model.on_host(plan).values()) == 3 * GIB and len(plan.offloaded) == 8
