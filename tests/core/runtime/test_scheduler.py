"""The scheduler alone, with no torch: simulated_ranks.cpp checks order, progress and sums, and reports on each job."""

import json
import os
import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).parent
SOURCES = HERE.parents[2] / "csrc" / "compile"


@pytest.fixture(scope="module")
def jobs(request, tmp_path_factory):
    program = tmp_path_factory.mktemp("scheduler") / "simulated_ranks"
    files = [HERE / "simulated_ranks.cpp", *(SOURCES / "schedule").glob("*.cpp")]
    flags = ["-std=c++17", "-O1", "-pthread", "-D_GLIBCXX_ASSERTIONS", f"-I{SOURCES}"]
    subprocess.run([*os.environ.get("CXX", "c++").split(), *flags, *files, "-o", program], check=True)
    count = request.config.getoption("--examples") or 300
    result = subprocess.run([program, "1", str(count), "64"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-300:] + result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


def test_ranks_on_random_routes_launch_the_same_collectives_and_lose_no_gradient(jobs):
    assert any(job["ranks"] == 64 and job["negotiations"] > 20 for job in jobs)


def test_a_steady_step_waits_after_each_pass_for_clipping_and_for_the_update(jobs):
    steady = [job for job in jobs if job["steady"]]
    assert steady
    for job in steady:
        assert job["waits"] <= job["models"] * (job["micro_batches"] + 2) + job["settles"], job
