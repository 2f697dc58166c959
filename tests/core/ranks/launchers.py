"""Lets the pool's processes pass for ones that a launcher has started."""

import contextlib
import os
from unittest import mock

import torch.distributed as dist

TORCHRUN = "WORLD_SIZE=2 RANK={0} LOCAL_RANK={0} LOCAL_WORLD_SIZE=2"


@contextlib.contextmanager
def launched(variables, rank=0):
    """`variables` are NAME=VALUE pairs, in which {0} stands for the rank."""
    with mock.patch.dict(os.environ, [pair.split("=") for pair in variables.format(rank, pid=os.getpid()).split()]):
        yield
    if dist.is_initialized():
        dist.destroy_process_group()


def meeting_at(port):
    return f"MASTER_ADDR=127.0.0.1 MASTER_PORT={port}"


def take_a_rank(folder):
    try:
        (folder / "rank 0 is taken").touch(exist_ok=False)
    except FileExistsError:
        return 1
    return 0
