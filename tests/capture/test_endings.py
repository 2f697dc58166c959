"""A job with CUDA graphs ends as any other does."""

import re
import sys

import pytest
from usage.commands import SCRIPTS, Command, free_port
from usage.test_job_endings import CRASH


@pytest.mark.gpu
@pytest.mark.parametrize("ending", ["exit", "destroy", "die", "die in a replay"])
def test_with_graphs_alive(ending):
    words = [sys.executable, SCRIPTS / "replayed.py", ending]
    world = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "LOCAL_RANK": 0}
    world |= {"CUDA_VISIBLE_DEVICES": 0, "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": 1}
    world["TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"] = 100  # or the watchdog waits a minute before it ends the process
    with (
        Command(*words, RANK=0, NCCL_HOSTID="first", **world) as first,
        Command(*words, RANK=1, NCCL_HOSTID="second", **world) as second,
    ):
        if ending.startswith("die"):
            assert first.wait() != 0
            assert re.search(r"gave up waiting|Watchdog|remote process exited", first.output), first.output
            return
        for rank in (first, second):
            assert rank.wait() == 0, rank.output
            assert re.search(r"replays: [1-9]", rank.output) and not re.search(f"{CRASH}|Traceback", rank.output)
