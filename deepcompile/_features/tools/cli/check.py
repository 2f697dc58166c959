"""Train a few steps on local gloo ranks at each stage, and compare the gradients with one eager process."""

import argparse
import functools
import math
import os
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing as multiprocessing
from torch import Tensor

from ...._interface import prepare
from ...._torch import compat
from ...._torch.modules import is_split
from ...._zero.state_dict import full_grads
from ...loading.initializers import tensors_of
from ..explain.text import table
from .inputs import BadInput, Job, as_rank_0_of, loss_of, rank_count

STAGES, STEPS = range(4), 3
MOST_RANKS = 64  # each is a process on this machine


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("job", metavar="FILE.py:FUNCTION", help=Job.HELP)
    ranks = functools.partial(rank_count, most=MOST_RANKS)
    parser.add_argument("--ranks", type=ranks, default=2, metavar="N", help=f"at most {MOST_RANKS}; default: 2")
    parser.add_argument("--compiler", choices=["inductor", "eager"], default="inductor", help="default: inductor")
    parser.add_argument("--tolerance", type=float, metavar="T", help="default: 1e-4, or 5e-2 with 16-bit parameters")


def run(options: argparse.Namespace) -> int:
    if options.tolerance is not None and not 0 < options.tolerance < math.inf:
        raise BadInput(f"--tolerance must be a positive number, not {options.tolerance}.")
    job = Job(options.job)
    with as_rank_0_of(options.ranks):
        model, (args, kwargs) = job.build(0)
    if job.mesh or is_split(model):
        raise BadInput("check compares with one plain process, so it can't take a mesh. Return the model unsplit.")
    if elsewhere := {param.device.type for param in model.parameters()} - {"cpu"}:
        raise BadInput(f"check runs on CPUs, but the model is on {elsewhere.pop()}. Build it with no device.")
    with job.running("the model"):
        loss_of(model(*args, **kwargs)).backward()
    tolerance = options.tolerance or (5e-2 if any(param.itemsize == 2 for param in model.parameters()) else 1e-4)

    with tempfile.TemporaryDirectory(prefix="deepcompile-") as folder:
        try:
            multiprocessing.spawn(_train, (options, Path(folder)), options.ranks)
        except multiprocessing.ProcessExitedException as error:
            print(f"FAILED: {str(error).replace('process', 'rank', 1)}.")
            if (failures := Path(folder, "failures")).exists():  # in order, so a cause precedes its effects
                print(failures.read_text("utf-8"), end="")
            return 1
        errors = []
        for stage in STAGES:
            files = [Path(folder, f"{stage}-{rank}.pt") for rank in range(options.ranks)]
            runs = [torch.load(file, weights_only=False) for file in files]
            with job.running("the eager model"):
                errors.append(_replay(job, runs))

    worst = {name: [by_name[name] for by_name in errors] for name in errors[0]}
    wrong = [name for name, row in worst.items() if max(row) > tolerance]
    rows = [[name, *(f"{error:.1e}" for error in row), "MISMATCH" * (name in wrong)] for name, row in worst.items()]
    print(f"Worst relative error of each gradient in {STEPS} steps on {options.ranks} ranks:")
    print(table([["parameter", *(f"stage {stage}" for stage in STAGES), ""], *rows], "<>>>><"))
    if all(_same(runs[0]["batch"], other["batch"]) for other in runs[1:]):
        print("Warning: all ranks were given the same data, which proves little. Vary it by rank.")
    verdict = f"FAILED: {len(wrong)} of {len(worst)} gradients differ by more than" if wrong else "OK: all within"
    print(f"{verdict} {tolerance:g}.")
    return int(bool(wrong))


def _train(rank: int, options: argparse.Namespace, folder: Path) -> None:
    """One rank. It writes down its batch; rank 0 adds the first weights and each step's reduced gradients."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(max(torch.get_num_threads() // options.ranks, 1))
    dist.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=options.ranks)
    job = Job(options.job)
    for stage in STAGES:
        try:
            torch.compiler.reset()
            torch.manual_seed(rank)
            model, (args, kwargs) = job.build(rank)
            start = {name: value.detach().clone() for name, value in tensors_of(model).items() if rank == 0}
            model, optimizer = prepare(model, torch.optim.AdamW(model.parameters()), zero_stage=stage, debug=True)
            # fallback_random makes dropout draw what eager draws.
            settings = {"compiler": options.compiler, "fallback_random": True}
            compiled, steps = torch.compile(model, backend="deepcompile", options=settings), []
            for step in range(STEPS):
                _seed(step, rank)
                loss_of(compiled(*args, **kwargs)).backward()
                steps.append(full_grads(model))
                optimizer.step()
                optimizer.zero_grad()
            record = {"batch": (args, kwargs), "start": start, "steps": steps * (rank == 0)}
            torch.save(record, folder / f"{stage}-{rank}.pt")
        except Exception as error:
            cause = error if isinstance(error, BadInput) else f"{type(error).__name__}: {error}"
            with (folder / "failures").open("a", encoding="utf-8") as failures:
                print(f"stage {stage}, rank {rank}: {cause}".strip(), file=failures)
            sys.exit(1)
    dist.barrier()
    dist.destroy_process_group()


def _replay(job: Job, runs: list[dict[str, Any]]) -> dict[str, float]:
    """The worst error by parameter, against a plain model that averages the ranks' losses."""
    model, _ = job.build(0)
    for name, tensor in tensors_of(model).items():
        tensor.detach().copy_(runs[0]["start"][name])
    params = {name: param for name, param in model.named_parameters() if param.requires_grad}
    buffers = [{name: buffer.clone() for name, buffer in model.named_buffers()} for _ in runs]
    optimizer, worst = torch.optim.AdamW(params.values()), dict.fromkeys(params, 0.0)
    for step, reduced in enumerate(runs[0]["steps"]):
        for rank, each in enumerate(runs):
            _seed(step, rank)
            (loss_of(torch.func.functional_call(model, buffers[rank], *each["batch"])) / len(runs)).backward()
        errors = relative_errors(reduced, {name: param.grad for name, param in params.items()})
        for name, param in params.items():
            worst[name] = max(worst[name], errors[name])
            # AdamW turns such noise into a full step, so both sides step with the same gradients.
            param.grad = None if reduced[name] is None else reduced[name].to(param.dtype)
        optimizer.step()
        optimizer.zero_grad()
    return worst


def relative_errors(got: Mapping[str, Tensor | None], expected: Mapping[str, Tensor | None]) -> dict[str, float]:
    """Each tensor's largest difference over its largest expected value. None counts as zeros, and NaN as infinite."""
    scales = {name: _largest(_dense(tensor)) for name, tensor in expected.items()}
    # A tensor that is zero on paper is rounding noise, whose size the others set.
    floor = max(max(scales.values()) / 100, sys.float_info.min)
    errors = {name: _largest(_dense(got[name]) - _dense(expected[name])) / max(scales[name], floor) for name in scales}
    return {name: math.inf if math.isnan(error) else error for name, error in errors.items()}


def _seed(step: int, rank: int) -> None:
    torch.manual_seed(1_000_000 + STEPS * rank + step)


def _dense(grad: Tensor | None) -> Tensor:
    return torch.zeros(()) if grad is None else grad.to_dense()


def _largest(tensor: Tensor) -> float:
    return tensor.abs().max().item() if tensor.numel() else 0.0


def _same(first: Any, second: Any) -> bool:
    left, right = ([leaf for leaf in compat.tree_leaves(args) if isinstance(leaf, Tensor)] for args in (first, second))
    return len(left) == len(right) and all(map(torch.equal, left, right))
