"""`plan` foretells the choice, and `explain` shows it."""

import json
import os
import re

import pytest
import torch
from budgets import Block, Tower, budget_for, by_blocks, choice_of
from support import by_shapes_alone, on_ranks, start, train

import deepcompile
from deepcompile._features.tools.cli import main


def tower(rank):
    return deepcompile.compile_blocks(Tower(Block, 6)), (torch.randn(int(os.environ.get("ROWS", 512)), 16),)


class FixedBatch(Tower):
    def forward(self, x):
        return super().forward(x.view(512, 16))


def fixed_batch(rank):
    return FixedBatch(), (torch.randn(512, 16),)


@pytest.fixture
def plan(capsys):
    def run(function, budget, *options):
        arguments = ["--world-size", "2", "--zero-stage", "2", "--memory-budget", str(budget), *options]
        assert main(["plan", f"{__file__}:{function}", *arguments]) == 0
        output = capsys.readouterr()
        return json.loads(output.out)["stages"][0] if "--json" in options else output.out + output.err

    return run


def test_plan_tells_what_is_recomputed(plan):
    without, lean = plan("tower", "1MiB", "--json"), plan("tower", "1MiB", "--json", "--recompute")
    assert not without["fits"] and "recomputation" not in without
    assert lean["fits"] and lean["least_budget"] < lean["peak"] <= 2**20
    assert 0 < lean["recomputation"]["operators"]["matmul"] < 6
    assert lean["largest_batch"] > 512 > without["largest_batch"]
    assert re.search(
        r"Stage 2 keeps .* of .* for backward, and recomputes .*\d matmuls?", plan("tower", "1MiB", "--recompute")
    )


def test_the_largest_batch_is_the_last_that_fits(plan, monkeypatch):
    largest = plan("tower", "1MiB", "--json", "--recompute")["largest_batch"]
    for rows, fits in [(largest, True), (largest + 1, False)]:
        monkeypatch.setenv("ROWS", str(rows))
        assert plan("tower", "1MiB", "--json", "--recompute")["fits"] is fits


def test_a_batch_that_cannot_grow_is_still_planned(plan):
    assert re.search(
        r"largest batch +unknown\nfits 1.00 GiB +yes\n.*unknown: .*in place of 512", plan("fixed_batch", "1GiB"), re.S
    )


@on_ranks()
@by_shapes_alone()
def test_explain_shows_the_choice_and_the_activations():
    budget = budget_for(0.4, 3, Tower, by_blocks, compiler=None)
    run = by_blocks(start(3, Tower, compiler=None, recompute="auto", memory_budget=budget))
    train(run, 4)
    report = deepcompile.explain(run.model)
    assert re.search(f"recompute +{re.escape(str(choice_of(run)))}", report.summary())
    assert "recompiles" not in report.summary()
    assert sum(map(int, re.findall(r"calls that keep .* at level \d of \d: (\d)", str(report)))) == 4

    def top(kind):
        points = re.search(f'class="{kind}" points="(.*?)"', report.memory_curve)[1]
        return min(float(point.split(",")[1]) for point in points.split())

    assert top("activations") < top("gathered") - 50  # of 180, and the axis points down
