"""Ranks that torchrun didn't start form one world, or say what they lack. Variables stand in for the launchers."""

import os
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from core.ranks.launchers import TORCHRUN, launched, meeting_at, take_a_rank
from support import build, check, compiled, on_ranks
from support.models import Mlp
from usage.commands import free_port

import deepcompile

# Rank {0} of two, on one node.
SRUN = "SLURM_NTASKS=2 SLURM_STEP_NUM_TASKS=2 SLURM_PROCID={0} SLURM_LOCALID={0} SLURM_STEP_TASKS_PER_NODE=2"
OPEN_MPI = "OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_RANK={0} OMPI_COMM_WORLD_LOCAL_RANK={0} OMPI_COMM_WORLD_LOCAL_SIZE=2"
ONE_SRUN_TASK = "SLURM_NTASKS=8 SLURM_STEP_NUM_TASKS=1 SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_STEP_TASKS_PER_NODE=1"
BATCH_SCRIPT = "SLURM_NTASKS=8 SLURM_PROCID=0 SLURM_LOCALID=0"
SRUN_SHELL = "SLURM_STEP_NUM_TASKS=8 SLURM_PROCID=0 SLURM_PTY_PORT=1 SLURM_TASK_PID=0 PMI_RANK=0 PMI_SIZE=8"
LAUNCHERS = {
    "Open MPI": OPEN_MPI,
    "MPICH": "PMI_SIZE=2 PMI_RANK={0} MPI_LOCALRANKID={0} MPI_LOCALNRANKS=2",
    "MVAPICH": OPEN_MPI.replace("OMPI", "MV2"),
    "jsrun": OPEN_MPI.replace("OMPI_COMM_WORLD", "JSM_NAMESPACE"),
    "Flux": "FLUX_JOB_SIZE=2 FLUX_TASK_RANK={0} FLUX_TASK_LOCAL_ID={0}",
    "Horovod": OPEN_MPI.replace("OMPI_COMM_WORLD", "HOROVOD"),
    "srun": SRUN,
    "srun with PMI": SRUN + " PMI_SIZE=2 PMI_RANK={0}",
    "srun typed in an srun shell": SRUN + " SLURM_PTY_PORT=1 SLURM_TASK_PID={pid}",
    "srun and WORLD_SIZE": SRUN + " WORLD_SIZE=2",
    "PMIx and WORLD_SIZE": "WORLD_SIZE=2 PMIX_RANK={0} LOCAL_RANK={0}",
    "PALS and WORLD_SIZE": "WORLD_SIZE=2 PALS_RANKID={0} PALS_LOCAL_RANKID={0}",
    "mpirun in a batch script": f"{BATCH_SCRIPT} {OPEN_MPI}",
    "mpirun and empty variables": f"RANK= WORLD_SIZE= LOCAL_RANK= {OPEN_MPI}",
    "mpirun and an inherited RANK": f"RANK=0 {OPEN_MPI}",
    "torchrun under srun": f"{ONE_SRUN_TASK} {TORCHRUN}",
    "torchrun under mpirun": f"OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_RANK=3 {TORCHRUN}",
}
HALF_SET = [
    "OMPI_COMM_WORLD_SIZE=8",
    "PMIX_RANK=3",
    "SLURM_NTASKS=8 SLURM_PROCID=3",
    "RANK=1",
    "RANK=1 WORLD_SIZE=",
    "RANK=1 WORLD_SIZE=1",
    "RANK=2 WORLD_SIZE=2",
    "WORLD_SIZE=2",
    "WORLD_SIZE=1 OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_RANK=0",
    f"WORLD_SIZE=2 {BATCH_SCRIPT}",
    "LOCAL_RANK=1",
    "LOCAL_WORLD_SIZE=2",
    "NODE_RANK=1",
    "GROUP_RANK=1",
    "NNODES=2 NODE_RANK=0",
    "NNODES=2:4",
    f"{ONE_SRUN_TASK} NODE_RANK=1",
]
LONE = [
    BATCH_SCRIPT,
    "SLURM_NTASKS=8",  # the shell of salloc
    ONE_SRUN_TASK,
    SRUN_SHELL,
    "OMPI_COMM_WORLD_SIZE=1 OMPI_COMM_WORLD_RANK=0 PMIX_RANK=0",
    "RANK= WORLD_SIZE= LOCAL_RANK=",
    "RANK=-1 LOCAL_RANK=-1",
    "RANK=0 LOCAL_RANK=0",
    "WORLD_SIZE=1",
    "NNODES=1 NODE_RANK=0",
]
ALONE_ON_PURPOSE = "RANK=0 WORLD_SIZE=1"


def prepare():
    deepcompile.prepare(torch.nn.Linear(2, 2), None)


def assert_runs_alone():
    prepare()
    deepcompile.init_distributed("gloo")
    assert dist.get_world_size() == 1


def assert_refused_unless_alone(variables, cause, evidence=""):
    with launched(variables):
        with pytest.raises(RuntimeError, match=rf"{cause}{evidence}.*set RANK, WORLD_SIZE"):
            deepcompile.init_distributed("gloo")
        with pytest.raises(RuntimeError, match=rf"{cause}.*init_distributed"):
            prepare()
    with launched(f"{variables} {ALONE_ON_PURPOSE}"):
        assert_runs_alone()


def join_and_train(variables, port, folder):
    rank = take_a_rank(folder)
    with launched(f"{variables} {meeting_at(port)}", rank):
        deepcompile.init_distributed("gloo", timeout=60)
        assert (dist.get_rank(), dist.get_world_size()) == (rank, 2)
        check(2, compiler=None)
        dist.barrier()


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_launchers_ranks_form_one_world(cpu_ranks, tmp_path, launcher):
    cpu_ranks.run(join_and_train, LAUNCHERS[launcher], free_port(), tmp_path, group=False)


@on_ranks(world=1, cpu=True, group=False)
def test_ranks_with_no_address_or_no_group_are_refused():
    for variables in LAUNCHERS.values():
        for rank in range(2):
            with launched(variables, rank):
                with pytest.raises(RuntimeError, match=f"rank {rank} of 2.*set MASTER_ADDR"):
                    deepcompile.init_distributed("gloo")
                with pytest.raises(RuntimeError, match=r"one of several.*init_distributed"):
                    prepare()
            with launched(f"{variables} {ALONE_ON_PURPOSE}", rank):
                assert_runs_alone()


@on_ranks(world=1, cpu=True, group=False)
def test_the_backend_alone_refuses_mpiruns_ranks_with_no_group():
    model = build(Mlp)
    with launched(OPEN_MPI), pytest.raises(RuntimeError, match=r"OMPI_COMM_WORLD_SIZE=2.*init_distributed"):
        compiled(model)(*model.batch(0, 0)).backward()


@on_ranks(world=1, cpu=True, group=False)
def test_half_set_variables_are_refused():
    for variables in HALF_SET:
        assert_refused_unless_alone(variables, "one of several")
    with launched("WORLD_SIZE=two"), pytest.raises(ValueError, match="WORLD_SIZE must be an integer"):
        deepcompile.init_distributed("gloo")


@on_ranks(world=1, cpu=True, group=False)
def test_a_lone_process_runs():
    for variables in LONE:
        with launched(variables):
            assert_runs_alone()
    with mock.patch("multiprocessing.parent_process", return_value=None), mock.patch("os.isatty", return_value=True):
        for variables in ("", BATCH_SCRIPT, SRUN_SHELL):
            with launched(f"{variables} {meeting_at(free_port())}"):
                assert_runs_alone()


@on_ranks(world=1, cpu=True, group=False)
def test_a_child_of_multiprocessing_with_an_address_needs_a_rank():
    """The pool's processes are such children."""
    for variables in ("MASTER_ADDR=127.0.0.1", "MASTER_PORT=29500", f"{ONE_SRUN_TASK} {meeting_at(29500)}"):
        assert_refused_unless_alone(variables, "child of multiprocessing", ".*MASTER_")


def spawned(index, variables, size):
    with launched(variables, index):
        deepcompile.init_distributed("gloo", timeout=60)
        assert dist.get_world_size() == size
        dist.barrier()


@on_ranks(world=1, cpu=True, group=False)
def test_spawned_processes_need_the_variables():
    def spawn(*args):
        torch.multiprocessing.start_processes(spawned, args, nprocs=2, start_method="fork")

    for variables in ("", ONE_SRUN_TASK):
        with pytest.raises(torch.multiprocessing.ProcessRaisedException, match=r"process 1 of torch.*set RANK"):
            spawn(variables, 1)
    spawn(f"{TORCHRUN} {meeting_at(free_port())}", 2)
    spawn(ALONE_ON_PURPOSE, 1)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (OPEN_MPI, 2),
        (LAUNCHERS["torchrun under srun"], 2),
        (LAUNCHERS["srun with PMI"], 2),
        (f"{SRUN} SLURM_STEP_NUM_TASKS=8 SLURM_STEP_TASKS_PER_NODE=4(x2)", 4),
        (f"{SRUN} SLURM_STEP_NUM_TASKS=7 SLURM_STEP_TASKS_PER_NODE=4,3", None),
        (f"{ONE_SRUN_TASK} RANK=0 WORLD_SIZE=2", None),
        (BATCH_SCRIPT, None),
    ],
)
def test_ranks_per_node(variables, expected):
    with launched(variables):
        assert deepcompile._zero.ranks.launcher.ranks_per_node() == expected


def gpu_taken(variables, *, count=4, current=0, group=None):
    """What init_distributed() does as rank 1, on a machine with `count` GPUs."""
    cuda = {"is_available": lambda: True, "device_count": lambda: count, "current_device": lambda: current}
    with (
        mock.patch.dict(os.environ, clear=True),
        launched(f"{variables} {meeting_at(free_port())}", 1),
        mock.patch.multiple(torch.cuda, **cuda),
        mock.patch.multiple(dist, is_initialized=lambda: bool(group), get_backend=lambda: "nccl"),
        mock.patch.object(dist, "group", SimpleNamespace(WORLD=group)),
        mock.patch.object(dist, "init_process_group") as init,
        mock.patch.object(torch.cuda, "set_device") as set_device,
    ):
        device = deepcompile.init_distributed()
        order = os.environ.get("NCCL_LAUNCH_ORDER_IMPLICIT")
    assert order == (None if group else "0" if "IMPLICIT=0" in variables else "1")
    set_device.assert_called_once_with(device.index)
    assert group or init.call_args.kwargs["device_id"] == device
    return device.index


def test_a_job_keeps_the_gpu_that_it_chose():
    assert gpu_taken(TORCHRUN, current=3) == 3
    assert gpu_taken(TORCHRUN, current=3, group=SimpleNamespace(bound_device_id=None)) == 3
    for index in (0, 2):
        assert gpu_taken(TORCHRUN, group=SimpleNamespace(bound_device_id=torch.device("cuda", index))) == index


def test_nccl_orders_its_communicators_unless_the_user_has_chosen():
    for chosen in ("", "NCCL_LAUNCH_ORDER_IMPLICIT=0"):
        gpu_taken(f"{TORCHRUN} {chosen}")


def test_any_other_job_gets_its_local_ranks_gpu():
    for variables in LAUNCHERS.values():
        assert gpu_taken(variables) == 1
    assert gpu_taken(TORCHRUN, group=SimpleNamespace(bound_device_id=None)) == 1
    assert gpu_taken(TORCHRUN, count=1) == 0
    assert gpu_taken(f"{SRUN} LOCAL_RANK=2") == 2
    with pytest.raises(RuntimeError, match="local rank 4 has no GPU"):
        gpu_taken(f"{TORCHRUN} LOCAL_RANK=4")
