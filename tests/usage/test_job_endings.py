"""However a job ends, it ends: with a message that helps, and with no process left."""

import os
import re
import signal
import sys

import pytest
from usage.commands import GLOO, SCRIPTS, Command, free_port, run

FAULTY = SCRIPTS / "faulty.py"
NAMES_THE_BUCKET = r"RuntimeError: rank 0: .*bucket \d+"
CRASH = r"Segmentation fault|SIGSEGV|SIGABRT|terminate called|Fatal Python error"


@pytest.mark.parametrize(("fault", "stage"), [("die", 0), ("raise", 3)])
def test_the_survivor_names_the_bucket_it_waited_for(tmp_path, fault, stage):
    # Without torchrun, which could end the survivor before it has said anything.
    words = [sys.executable, FAULTY, fault, stage, tmp_path]
    world = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "LOCAL_RANK": 0}
    with Command(*words, RANK=0, **world) as survivor, Command(*words, RANK=1, **world) as faulty:
        assert faulty.wait() == (-signal.SIGKILL if fault == "die" else 1), faulty.output
        assert "rank 1 is at step 3" in faulty.output
        assert survivor.wait() == 1, survivor.output
        assert re.search(NAMES_THE_BUCKET, survivor.output), survivor.output


def test_a_stalled_rank_ends_the_job_at_the_timeout(tmp_path):
    output = run(GLOO, FAULTY, "stall", 2, tmp_path, succeeds=False)
    assert "rank 1 is at step 3" in output
    assert re.search(NAMES_THE_BUCKET, output), output
    assert not re.search(CRASH, output), output


def test_ctrl_c_leaves_no_process(tmp_path):
    with Command(GLOO, FAULTY, "endless", 2, tmp_path) as job:
        job.wait_for("rank 1 is at step 3")
        os.killpg(job.process.pid, signal.SIGINT)  # what a terminal does
        assert job.wait() != 0
        assert not job.survivors()
        assert not re.search(f"{CRASH}|forcefully exiting", job.output), job.output


def test_a_script_may_end_without_cleaning_up(tmp_path):
    output = run(GLOO, FAULTY, "none", 3, tmp_path)
    assert output.count("finished") == 2
    assert not re.search(f"{CRASH}|Traceback", output), output
