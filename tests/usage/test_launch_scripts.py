"""The scripts that can't run for real here, with stand-ins for pip, torchrun and SLURM."""

import os
import shutil

import pytest
from usage.commands import CHECKOUT, LAUNCH, run

ECHO = 'printf "%s" "${0##*/}"; printf " [%s]" "$@"; echo'


def stand_in(path, body=ECHO):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


@pytest.fixture
def checkout(tmp_path):
    root = tmp_path / "a checkout"
    shutil.copytree(LAUNCH, root / "launch")
    shutil.copy(CHECKOUT / "pyproject.toml", root)
    for venv in (".venv", ".venv-torch-2.11.0"):
        for tool in ("pip", "python", "torchrun"):
            stand_in(root / venv / "bin" / tool)
    return root


def test_the_test_script_installs_once_for_each_torch_and_passes_arguments_on(checkout):
    script, words = checkout / "launch/test.sh", ["-k", "a or $(b)"]
    pytest_call = "python [-m] [pytest] [-n] [2] [--dist] [loadfile] [-k] [a or $(b)]\n"
    assert run(script, *words).endswith(f"pip [install] [torch==2.13.0] [--editable] [.[test]]\n{pytest_call}")
    assert run(script, *words) == pytest_call
    assert run(script, "--quick", "-x").endswith("[loadfile] [tests/core] [-m] [not slow] [-x]\n")

    output = run(script, "--torch", "2.11.0", *words)
    assert ".venv-torch-2.11.0\npip [install] [torch==2.11.0]" in output
    assert output.endswith(pytest_call)
    assert "is not a torch version" in run(script, "--torch", "../elsewhere", succeeds=False)


def test_a_failed_install_stops_the_script_and_is_tried_again(checkout):
    stand_in(checkout / ".venv/bin/pip", "exit 1")
    assert "[pytest]" not in run(checkout / "launch/test.sh", succeeds=False)
    stand_in(checkout / ".venv/bin/pip")
    assert "pip [install]" in run(checkout / "launch/test.sh")


@pytest.mark.parametrize(("gpu_probe", "ranks"), [("exit 0", "gpu"), ("exit 1", "2")])
def test_the_quick_start_takes_the_gpus_if_there_are_some(checkout, gpu_probe, ranks):
    stand_in(checkout / ".venv/bin/python", gpu_probe)
    output = run(checkout / "launch/quickstart.sh", "--steps", 5)
    assert f"[--nproc-per-node] [{ranks}] [{checkout}/examples/train.py] [--steps] [5]" in output


def test_the_slurm_template_meets_at_the_first_node(checkout):
    tools = checkout / ".venv/bin"
    (tools / "activate").touch()
    stand_in(tools / "scontrol", "echo first; echo second")
    stand_in(tools / "srun", 'shift 3; exec "$@"')
    job = {"SLURM_JOB_NODELIST": "-", "SLURM_JOB_NUM_NODES": 2, "SLURM_JOB_ID": 7, "SLURM_CPUS_PER_TASK": 1}
    output = run("bash", "launch/slurm.sbatch", cwd=checkout, PATH=f"{tools}:{os.environ['PATH']}", **job)
    assert "torchrun [--nnodes] [2] [--nproc-per-node] [gpu]" in output
    assert "[--rdzv-endpoint] [first:20007] [--rdzv-id] [7]" in output


def test_the_gloo_script_tunes_malloc_unless_the_user_has(checkout):
    tools = checkout / ".venv/bin"
    stand_in(tools / "torchrun", "echo $MALLOC_MMAP_THRESHOLD_ $MALLOC_TRIM_THRESHOLD_")
    command, path = [checkout / "launch/gloo.sh", "train.py"], f"{tools}:{os.environ['PATH']}"
    assert run(*command, PATH=path) == f"{32 << 20} {64 << 20}\n"
    assert run(*command, PATH=path, MALLOC_MMAP_THRESHOLD_=4096, MALLOC_TRIM_THRESHOLD_=0) == "4096 0\n"
