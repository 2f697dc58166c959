"""`deepcompile plan` on a job that builds a mesh, against the same job on real ranks."""

import json

import pytest
import torch
import torch.distributed as dist
from mesh.split_models import Tower, adam, mesh_of, split_tower

import deepcompile
from deepcompile._features.budget.planner import planners
from deepcompile._features.tools.cli import main
from deepcompile._zero.registry import prepared_state


def job(rank):
    mesh, text = mesh_of(dp=2, tp=2), torch.zeros(2, 8, dtype=torch.int64)
    model = deepcompile.compile_blocks(split_tower(Tower(), mesh), options={"compiler": "eager"})
    return model, (text, text), mesh["dp"]


def without_a_mesh(rank):
    return job(rank)[:2]


def measured():
    model, args, mesh = job(dist.get_rank())
    deepcompile.prepare(model, optimizer := adam(model), zero_stage=3, mesh=mesh, memory_budget="1GiB")
    state, totals = prepared_state(model, "the test"), []
    for _ in range(4):
        model(*args)["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()
        counts = [(state.runtime.bucket(n), each) for n, each in enumerate(state.layout.buckets) if each.spread == 1]
        totals.append(sum((seen.gathers + seen.reduces) * bucket.nbytes for seen, bucket in counts))
    planner = planners[state]
    return planner.ledger.peak_of(planner.ledger.latest, planner.model, planner.plan), (totals[-1] - totals[-2]) // 2


def test_memory_and_traffic_are_those_of_a_real_run(cpu_ranks, capsys):
    options = "--world-size 4 --zero-stage 3 --memory-budget 1GiB --json"
    assert main(["plan", f"{__file__}:job", *options.split()]) == 0
    result = json.loads(capsys.readouterr().out)
    [stage], (usage, sent) = result["stages"], cpu_ranks.run(measured, world=4)[0]
    assert result["parameters"] == sum(each.numel() for each in Tower().parameters())
    assert stage["sent_per_step"] == sent  # the experts have one holder each, and so send nothing
    for kind in ("weights", "optimizer state", "gathered weights"):
        assert stage["memory"][kind.replace(" ", "_")] == usage[kind]
    assert stage["memory"]["activations"] == pytest.approx(usage["activations"], rel=0.1)
    assert stage["largest_batch"] > 2


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("plan {}:without_a_mesh --world-size 4", "returns mesh= as its last value"),
        ("plan {}:job --world-size 4 --shard-size 2", "Leave those out"),
        ("plan {}:job --world-size 2", "job(0) raised"),
        ("check {}:job --ranks 4", "Return the model unsplit"),
    ],
)
def test_what_cannot_be_planned_or_checked(capsys, command, expected):
    assert main(command.format(__file__).split()) == 2
    assert expected in capsys.readouterr().err and not dist.is_initialized()
