"""Settings of the process under which a recording would fail or hang lead to plain runs."""

import contextlib
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
from captured import calls, check_captured, replays, whole_step
from support import device, on_ranks
from support.tape import TapeRecorder
from usage.commands import SCRIPTS

from deepcompile._features.capture import cuda


@contextlib.contextmanager
def settings(allocator="native", **variables):
    """Yields what NCCL would read at each recording. On a CPU the tape takes the real recorder's start."""
    recorder, seen = cuda.Recorder if device().type == "cuda" else TapeRecorder, []

    def start(self, device, start=cuda.Recorder.__init__):
        with mock.patch("torch.cuda.Stream"):
            start(self, device)

    def record(self, body, record=recorder.record):
        seen.append(os.environ.get("NCCL_GRAPH_REGISTER"))
        return record(self, body)

    snapshot = contextlib.nullcontext()
    if allocator != "native":
        snapshot = mock.patch.object(recorder, "live_addresses", side_effect=RuntimeError("no snapshots"))
    others = {name: value for name, value in os.environ.items() if not name.endswith("_REGISTER")}
    with (
        mock.patch.dict(os.environ, others | variables, clear=True),
        mock.patch.object(torch.cuda, "get_allocator_backend", lambda: allocator),
        mock.patch.object(TapeRecorder, "__init__", start),
        mock.patch.object(recorder, "record", record),
        snapshot,
    ):
        yield seen


def train(warns=None):
    run = check_captured(2, lambda run, capture: calls(run, capture(whole_step(run)), 6), compiler=None, warns=warns)
    return replays(run.model)


@on_ranks()
def test_another_allocator_on_one_rank():
    rank = torch.distributed.get_rank()
    with settings("cudaMallocAsync" if rank else "native"):
        assert train("cudaMallocAsync allocator.*PYTORCH_CUDA_ALLOC_CONF" if rank else None) == 0


@pytest.mark.gpu
def test_the_real_asynchronous_allocator():
    environment = os.environ | {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}
    command = [sys.executable, SCRIPTS / "replayed.py", "destroy"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    assert "replays: 0" in result.stdout and "because the cudaMallocAsync allocator" in result.stdout


@pytest.mark.parametrize("variables", [{}, {"NCCL_GRAPH_REGISTER": "0", "NCCL_LOCAL_REGISTER": "0"}], ids=str)
@on_ranks()
def test_nccl_registers_nothing_while_it_is_recorded(variables):
    with settings(**variables) as seen:
        assert train() > 0 and seen == ["0"]


@pytest.mark.parametrize("variables", [{"NCCL_GRAPH_REGISTER": "1"}, {"NCCL_LOCAL_REGISTER": "0"}], ids=str)
@on_ranks()
def test_no_rank_records_if_one_would_register(variables):
    rank = torch.distributed.get_rank()
    with settings(**variables if rank else {}) as seen:
        assert train("NCCL_GRAPH_REGISTER=0" if rank else None) == 0 and not seen
