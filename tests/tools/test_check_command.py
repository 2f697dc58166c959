"""`deepcompile check` tells right gradients from wrong ones."""

import jobs

from deepcompile._cli import main


def test_a_right_model_passes(capsys):
    assert main(["check", f"{jobs.__file__}:noisy", "--compiler", "eager"]) == 0
    _, header, *rows, verdict = capsys.readouterr().out.splitlines()
    assert " ".join(header.split()) == "parameter stage 0 stage 1 stage 2 stage 3"
    assert [row.split()[0] for row in rows] == [name for name, _ in jobs.Noisy().named_parameters()]
    assert max(float(error) for row in rows for error in row.split()[1:]) < 1e-4
    assert verdict.startswith("OK")


def test_a_wrong_gradient_and_a_shared_batch_are_named(capsys):
    assert main(["check", f"{jobs.__file__}:wrong_with_one_batch", "--compiler", "eager"]) == 1
    out = capsys.readouterr().out
    marked = [line.split() for line in out.splitlines() if "MISMATCH" in line]
    assert marked == [["wrong.weight", *["5.0e-01"] * 4, "MISMATCH"]]
    assert "same data" in out and "FAILED: 1 of 3" in out
