"""Reads what a launcher has told this process about its place in the job."""

import multiprocessing
import os
import re
from collections.abc import Iterable
from typing import NamedTuple

from ..limits import MAX_RANKS, brief, shortened

TO_RUN_ALONE = "If each process is meant to train on its own, set RANK=0 and WORLD_SIZE=1."

# The variables for the fields of Place. Inner launchers come first: torchrun may run under mpirun, and that under srun.
_VARIABLES = {
    "torchrun": ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    "Horovod": tuple(f"HOROVOD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")),
    "Open MPI": tuple(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")),
    "MVAPICH": tuple(f"MV2_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")),
    "PMI": ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),  # MPICH and Intel MPI
    "jsrun": tuple(f"JSM_NAMESPACE_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")),
    "PALS": ("PALS_RANKID", "", "PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE"),
    "Flux": ("FLUX_TASK_RANK", "FLUX_JOB_SIZE", "FLUX_TASK_LOCAL_ID", ""),
    # Not SLURM_NTASKS: that is also set in a batch script, which is one process.
    "srun": ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"),
    "PMIx": ("PMIX_RANK", "", "", ""),
}


class Place(NamedTuple):
    """A process's place in its job. None stands for what no launcher has said."""

    rank: int | None
    size: int | None
    local_rank: int | None
    per_node: int | None


def place() -> Place:
    """The innermost launcher's account, with its gaps filled by the launchers that agree with it."""
    accounts = list(_accounts().values())
    size = next((each.size for each in accounts if each.size is not None), None)
    accounts = [each for each in accounts if each.size in (size, None)]
    complete_first = sorted(accounts, key=lambda each: each.size is None)
    rank = next((each.rank for each in complete_first if each.rank is not None), None)
    accounts = [each for each in accounts if each.rank in (rank, None)]
    local_rank = next((each.local_rank for each in accounts if each.local_rank is not None), None)
    return Place(rank, size, local_rank, next((each.per_node for each in accounts if each.per_node), None))


def ranks_per_node() -> int | None:
    """The number of ranks on this node. None if the launcher doesn't say, or says that nodes differ."""
    return place().per_node


def company() -> str | None:
    """What shows that this process is one of several, in words. None if it is alone."""
    for launcher, (rank, size, local_rank, per_node) in _accounts().items():
        if size == 1 and rank == 0:
            return None if launcher == "torchrun" else _signs_of_a_job()  # only the former declares it
        if rank or local_rank or (size or 0) > 1 or (per_node or 0) > 1:
            return _quoted(_VARIABLES[launcher])
        if index := _spawn_index():
            return f"process {index} of torch.multiprocessing.spawn"
    return _signs_of_a_job()


def _signs_of_a_job() -> str | None:
    """What betrays a job of several processes that has given this one no rank."""
    if any(map(number, ("NODE_RANK", "GROUP_RANK"))) or (number("NNODES") or 0) > 1:
        return _quoted(("NODE_RANK", "GROUP_RANK", "NNODES"))
    # The address alone says nothing: a batch script may export it for a single process.
    if multiprocessing.parent_process() and (address := _quoted(("MASTER_ADDR", "MASTER_PORT"))):
        return f"a child of multiprocessing with {address}"
    return None


def _quoted(variables: Iterable[str]) -> str:
    return ", ".join(f"{name}={shortened(os.environ[name])}" for name in variables if os.environ.get(name))


def rank_and_size() -> tuple[int, int]:
    """This process's rank and the number of ranks. Raises if it has company, but can't find it."""
    if (evidence := company()) is None:
        return 0, 1
    rank, size, *_ = place()
    if _spawn_index() and number("RANK") is None:  # it has inherited its parent's place
        rank = None
    if rank is None or size is None or size == 1 or rank >= size:
        raise RuntimeError(
            f"this process is one of several ({evidence}), but its rank or their number is missing or out of range. "
            "Start it with torchrun, or set RANK, WORLD_SIZE, LOCAL_RANK, MASTER_ADDR and MASTER_PORT in each "
            f"process. {TO_RUN_ALONE}"
        )
    if size > MAX_RANKS:
        raise ValueError(f"the launcher names {size:,} ranks ({evidence}), but a job may have at most {MAX_RANKS:,}.")
    if not (os.environ.get("MASTER_ADDR") and os.environ.get("MASTER_PORT")):
        raise RuntimeError(
            f"this process is rank {rank} of {size} ({evidence}), but doesn't know where the ranks meet. On every "
            f"rank, set MASTER_ADDR to the host of rank 0 and MASTER_PORT to a free port there. {TO_RUN_ALONE}"
        )
    return rank, size


def _accounts() -> dict[str, Place]:
    accounts = {launcher: Place(*map(number, names)) for launcher, names in _VARIABLES.items()}
    if accounts["srun"].rank == 0 and accounts["srun"].size is None:  # a batch script
        del accounts["srun"]
    elif _started_from_srun_shell():
        del accounts["srun"], accounts["PMIx"]
        if accounts["PMI"].local_rank is None:  # then srun has set PMI's variables, not mpiexec
            del accounts["PMI"]
    return accounts


def number(variable: str) -> int | None:
    """An environment variable as a count, or None if it is unset."""
    text = os.environ.get(variable, "").strip()
    if variable == "SLURM_STEP_TASKS_PER_NODE":  # "4(x2)" is two nodes of four; "4,3" has no one answer
        text = "" if "," in text else text.partition("(")[0]
    if variable == "NNODES":  # "2:4" is torchrun's range
        text = text.partition(":")[0]
    if text and not re.fullmatch(r"[+-]?\d{1,18}", text):
        raise ValueError(
            f"the environment variable {variable} must be an integer of at most 18 digits, not {brief(text)}."
        )
    return int(text) if text and int(text) >= 0 else None  # scripts write -1 for "not distributed"


def _started_from_srun_shell() -> bool:
    """Whether this runs in the shell of `srun --pty`, which is task 0 of a step whose other tasks run no program."""
    if not os.environ.get("SLURM_PTY_PORT") or number("SLURM_PROCID") or number("SLURM_TASK_PID") == os.getpid():
        return False
    # The tasks of an srun typed in that shell inherit SLURM_PTY_PORT, but not the terminal.
    return os.isatty(0) or not os.environ.get("MASTER_ADDR")


def _spawn_index() -> int:
    """This process's number among those of torch.multiprocessing.spawn, which sets no variable. Otherwise 0."""
    process = vars(multiprocessing.current_process())
    is_spawned = getattr(process.get("_target"), "__module__", None) == "torch.multiprocessing.spawn"
    return process["_args"][1] if is_spawned else 0
