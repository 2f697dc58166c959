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
    rows = list(_machine_rows())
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


def _machine_rows() -> Iterator[Row]:
    if compat.torch_is_tested():
        yield "torch", "ok", f"{torch.__version__}, Python {sys.version.split()[0]}"
    else:
        tested = " or ".join(compat.TESTED_TORCH)
        yield "torch", "note", f"{torch.__version__} is untested. If it misbehaves, install {tested}."
    yield _compiler()
    yield _runtime()
    if dist.is_available() and dist.is_gloo_available():
        yield "gloo", "ok", "built into torch"
    else:
        yield "gloo", "MISSING", "ranks agree over gloo, on GPUs too. Install a torch that is built with it."
    if torch.cuda.is_available():
        yield "GPU", "ok", f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}, CUDA {torch.version.cuda}"
    else:
        remedy = "check the driver and CUDA_VISIBLE_DEVICES" if torch.version.cuda else "install a CUDA build of torch"
        yield "GPU", "note", f"none, so ranks run on CPUs. To use one, {remedy}."
    lacking = "MISSING" if torch.cuda.is_available() else "note"
    if dist.is_available() and dist.is_nccl_available():
        yield "NCCL", "ok", ".".join(map(str, torch.cuda.nccl.version()))
    else:
        yield "NCCL", lacking, "none. GPUs need it: install a CUDA build of torch for Linux."
    try:
        yield "Triton", "ok", importlib.import_module("triton").__version__
    except ImportError:
        yield "Triton", lacking, "none. GPUs need it: pip install triton"


def _compiler() -> Row:
    compiler = os.environ.get("CXX", "c++")
    try:
        version = subprocess.check_output([*shlex.split(compiler), "--version"], text=True)
    except (OSError, ValueError, subprocess.CalledProcessError):
        return "compiler", "MISSING", f"{compiler!r} doesn't run. Install g++ or clang++, or name one in CXX."
    return "compiler", "ok", version.partition("\n")[0]


def _runtime() -> Row:
    try:
        ops.load()
    except (OSError, ImportError, RuntimeError, subprocess.CalledProcessError) as error:
        cause = next((line for line in str(error).splitlines() if "error:" in line), None)
        if isinstance(error, RuntimeError) and not cause:  # the builder's own, which has its remedy
            return "runtime", "MISSING", str(error)
        needs = "a C++20 compiler, Python's headers (python3-dev), and a TORCH_EXTENSIONS_DIR that is writable"
        return "runtime", "MISSING", f"{cause or error}. It needs {needs} and holds no damaged build."
    return "runtime", "ok", str(build.library_path())
