"""`doctor`, `export`, and what every command does with bad input."""

import subprocess
import sys

import jobs
import pytest
import safetensors.torch
import torch
from support import assert_same, start

import deepcompile
from deepcompile._features.tools.cli import main
from deepcompile._torch import ops


def assert_one_line(capsys, arguments, expected):
    assert main(arguments) == 2
    out, err = capsys.readouterr()
    assert not out and err.count("\n") == 1 and expected in err, err


@pytest.mark.parametrize("command", [["check"], ["plan", "--world-size", "2"]], ids=["check", "plan"])
@pytest.mark.parametrize(
    ("target", "expected"),
    [
        ("absent.py:job", "there is no file absent.py"),
        ("{}", "expected FILE.py:FUNCTION"),
        ("{}:absent", "has no function absent"),
        ("{}:WIDTH", "has no function WIDTH"),
        ("{}:no_batch", "must return (model, args), a module and a tuple or dict, not Noisy"),
        ("{}:bare_tensor", "not (Noisy, Tensor)"),
        ("{}:no_scalar", "must be a scalar loss, not a tensor of shape (8, 3)"),
        ("{}:frozen", "no trainable parameters"),
        ("{}:raises", "raises(0) raised at jobs.py:"),
        ("{}:takes_nothing", "takes 0 positional arguments"),
        ("{}:wrong_shape", "the model raised"),
    ],
)
def test_a_bad_function(capsys, command, target, expected):
    ops.load()  # a first build announces itself
    capsys.readouterr()
    assert_one_line(capsys, [*command, target.format(jobs.__file__)], expected)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("", "COMMAND"),
        ("plan a.py:f", "--world-size"),
        ("plan a.py:f --world-size 0", "at least 1, not '0'"),
        ("plan a.py:f --world-size 2.5", "at least 1, not '2.5'"),
        ("plan a.py:f --world-size 2 --zero-stage 4", "--zero-stage"),
        ("plan a.py:f --world-size 2 --param-dtype int8", "--param-dtype"),
        ("plan a.py:f --world-size 2 --memory-budget 60gigs", "such as 60GiB, not '60gigs'"),
        ("plan a.py:f --world-size 2 --memory-budget 0.5", "such as 60GiB, not '0.5'"),
        ("check a.py:f --ranks -1", "at least 1"),
        ("check a.py:f --tolerance nan", "positive number"),
        ("export absent out.safetensors", "absent"),
        ("export absent out.txt", ".safetensors"),
    ],
)
def test_a_bad_option(capsys, arguments, expected):
    assert_one_line(capsys, arguments.split(), expected)


def test_a_file_that_does_not_import_gives_one_line_from_a_real_process(tmp_path):
    (tmp_path / "job.py").write_text("def job(:\n")
    command = [sys.executable, "-m", "deepcompile", "check", f"{tmp_path}/job.py:job"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 2 and result.stderr.count("\n") == 1 and "SyntaxError" in result.stderr


def doctor(capsys):
    status = main(["doctor"])
    return status, dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())


def test_doctor_reports_each_part(capsys):
    status, rows = doctor(capsys)
    assert status == 0 and list(rows) == ["torch", "compiler", "runtime", "gloo", "GPU", "NCCL", "Triton"]
    assert torch.__version__ in rows["torch"] and rows["runtime"].startswith("ok")


def test_doctor_gives_the_remedy_for_what_is_missing(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", str(tmp_path / "no-compiler"))
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))
    monkeypatch.setattr(ops, "load", ops.build.load.__wrapped__)  # as if not loaded yet
    monkeypatch.setitem(sys.modules, "triton", None)
    status, rows = doctor(capsys)
    assert status == 1 and "pip install triton" in rows["Triton"]
    for part in ("compiler", "runtime"):
        assert rows[part].startswith("MISSING") and "Install g++" in rows[part]


def save_checkpoint(path):
    run = start(3, compiler=None)
    deepcompile.save(path, run.model, run.optimizer)
    return run.weights()


def test_export_writes_the_whole_weights(cpu_ranks, tmp_path):
    weights, _ = cpu_ranks.run(save_checkpoint, tmp_path / "checkpoint")
    assert main(["export", str(tmp_path / "checkpoint"), str(tmp_path / "model.safetensors")]) == 0
    assert_same(safetensors.torch.load_file(tmp_path / "model.safetensors"), weights, tolerance=0)
