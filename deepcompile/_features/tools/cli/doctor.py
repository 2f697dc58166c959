"""Build the C++ runtime, and report what this machine has and lacks. Under torchrun, also try the ranks."""

import argparse
import importlib
import os
import shlex
import subprocess
import sys
from collections.abc import Iterable, Iterator

import torch
import torch.distributed as dist

from ...._torch import build, compat, ops
from ...._zero.ranks.peers import Peers
from ...._zero.ranks.ranks import ranks_of
from ...._zero.ranks.start import init_distributed
from ..explain.text import table
from .doctor_link import link_rows
from .doctor_stages import stage_rows

Row = tuple[str, str, str]  # what was probed, the verdict, and the finding or the remedy


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(options: argparse.Namespace) -> int:
    rows = _machine_rows()
    if not (dist.is_available() and dist.is_torchelastic_launched()):
        print(table(rows, "<<<"))
        return int(_has_fault(rows))
    try:
        device = init_distributed()
    except (RuntimeError, ValueError) as error:  # there is no rank 0 to tell
        print(table([*rows, ("ranks", "MISSING", str(error))], "<<<"))
        return 1
    peers = Peers(dist.group.WORLD, device)
    try:
        rows.extend(_job_rows(peers, rows.copy()))
    finally:  # what was found before an error helps to explain it
        if peers.rank == 0:
            print(table(rows, "<<<"), flush=True)
    status = max(peers.gather(int(_has_fault(rows))))  # after printing: torchrun ends all ranks when one fails
    dist.destroy_process_group()
    return status


def _has_fault(rows: Iterable[Row]) -> bool:
    return any(verdict in ("MISSING", "MISMATCH") for _, verdict, _ in rows)


def _job_rows(peers: Peers, own: list[Row]) -> Iterator[Row]:
    """What other machines lack, or if none lacks anything, the link and the stages. Collective."""
    machines = peers.gather(own)
    lacks = {row: rank for rank, rows in reversed(list(enumerate(machines))) for row in rows if _has_fault([row])}
    yield from ((name, verdict, f"on rank {rank}: {text}") for (name, verdict, text), rank in lacks.items() if rank)
    if not lacks:
        ranks = ranks_of(None, peers.device)
        yield "ranks", "ok", f"{ranks.size}, over {ranks.backend}"
        yield from link_rows(ranks)
        yield from stage_rows(ranks)


def _machine_rows() -> list[Row]:
    has_gpu = torch.cuda.is_available()
    # Each probe returns what it found, or raises an error that gives the remedy.
    probes = [
        ("torch", _torch, False),
        ("compiler", _compiler, True),
        ("runtime", _runtime, True),
        ("gloo", _gloo, True),
        ("GPU", _gpu, False),
        ("NCCL", _nccl, has_gpu),
        ("Triton", _triton, has_gpu),
    ]
    rows = []
    for name, probe, required in probes:
        try:
            rows.append((name, "ok", probe()))
        except RuntimeError as error:
            rows.append((name, "MISSING" if required else "note", str(error)))
    return rows


def _torch() -> str:
    if not compat.torch_is_tested():
        tested = " or ".join(compat.TESTED_TORCH)
        raise RuntimeError(f"{torch.__version__} is untested. If it misbehaves, install {tested}.")
    return f"{torch.__version__}, Python {sys.version.split()[0]}"


def _compiler() -> str:
    compiler = os.environ.get("CXX", "c++")
    try:
        return subprocess.check_output([*shlex.split(compiler), "--version"], text=True).partition("\n")[0]
    except (OSError, ValueError, subprocess.CalledProcessError) as error:
        raise RuntimeError(f"{compiler!r} doesn't run. Install g++ or clang++, or name one in CXX.") from error


def _runtime() -> str:
    try:
        ops.load()
    except (OSError, ImportError, RuntimeError, subprocess.CalledProcessError) as error:
        lines = str(error).splitlines()
        if (cause := next((line for line in lines if "error:" in line), None)) or not isinstance(error, RuntimeError):
            raise RuntimeError(
                f"{cause or error}. It needs a C++20 compiler, Python's headers (python3-dev), and a "
                "TORCH_EXTENSIONS_DIR that is writable and holds no damaged build."
            ) from error
        raise
    return str(build.library_path())


def _gloo() -> str:
    if not (dist.is_available() and dist.is_gloo_available()):
        raise RuntimeError("ranks agree over gloo, on GPUs too. Install a torch that is built with it.")
    return "built into torch"


def _gpu() -> str:
    if not torch.cuda.is_available():
        remedy = "check the driver and CUDA_VISIBLE_DEVICES" if torch.version.cuda else "install a CUDA build of torch"
        raise RuntimeError(f"none, so ranks run on CPUs. To use one, {remedy}.")
    return f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}, CUDA {torch.version.cuda}"


def _nccl() -> str:
    if not (dist.is_available() and dist.is_nccl_available()):
        raise RuntimeError("none. GPUs need it: install a CUDA build of torch for Linux.")
    return ".".join(map(str, torch.cuda.nccl.version()))


def _triton() -> str:
    try:
        return importlib.import_module("triton").__version__
    except ImportError as error:
        raise RuntimeError("none. GPUs need it: pip install triton") from error
