"""`deepcompile check` tells right gradients from wrong ones."""

import functools
import multiprocessing
import re

import jobs
import pytest
import torch

from deepcompile._features.tools.cli import main


def start_method():
    return multiprocessing.get_start_method()


@pytest.fixture
def quick_start(cpu_ranks, monkeypatch):
    """Starts the ranks as the pool does, from a process that has imported torch already."""
    (method,) = cpu_ranks.run(start_method, world=1, group=False)
    start = functools.partial(torch.multiprocessing.start_processes, start_method=method)
    monkeypatch.setattr(torch.multiprocessing, "spawn", start)


def test_a_right_model_passes(capsys):
    assert main(["check", f"{jobs.__file__}:noisy", "--compiler", "eager"]) == 0
    _, header, *rows, verdict = capsys.readouterr().out.splitlines()
    assert " ".join(header.split()) == "parameter stage 0 stage 1 stage 2 stage 3"
    assert [row.split()[0] for row in rows] == [name for name, _ in jobs.Noisy().named_parameters()]
    assert max(float(error) for row in rows for error in row.split()[1:]) < 1e-4
    assert verdict.startswith("OK")


def test_a_batch_of_keywords(capsys, quick_start):
    assert main(["check", f"{jobs.__file__}:with_keywords", "--compiler", "eager"]) == 0
    assert "lm_head.weight" in capsys.readouterr().out


def test_a_wrong_gradient_and_a_shared_batch_are_named(capsys, quick_start):
    assert main(["check", f"{jobs.__file__}:wrong_with_one_batch", "--compiler", "eager"]) == 1
    out = capsys.readouterr().out
    marked = [line.split() for line in out.splitlines() if "MISMATCH" in line]
    assert marked == [["wrong.weight", *["5.0e-01"] * 4, "MISMATCH"]]
    assert "same data" in out and "FAILED: 1 of 3" in out


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        ("raises_on_rank_1", r"FAILED: .*\nstage 0, rank 1: raises_on_rank_1\(1\) raised at jobs.py:\d+ KeyError"),
        ("dies_on_rank_1", r"FAILED: rank 1 terminated with signal SIGKILL"),
    ],
)
def test_a_rank_that_fails_is_named_and_the_other_is_ended(capsys, quick_start, function, expected):
    before = set(multiprocessing.active_children())
    assert main(["check", f"{jobs.__file__}:{function}", "--compiler", "eager"]) == 1
    assert re.match(expected, capsys.readouterr().out)
    assert set(multiprocessing.active_children()) <= before
