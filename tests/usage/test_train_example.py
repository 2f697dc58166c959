"""examples/train.py under the scripts of launch/."""

import math
import re
import sys

import pytest
from usage.commands import EXAMPLES, GLOO, LAUNCH, Command, free_port, run

TRAIN = [EXAMPLES / "train.py", "--width", 32, "--layers", 1, "--context", 32, "--steps", 120, "--lr", 0.01]
QUICK = [*TRAIN, "--compiler", "eager", "--log-every", 1]


def losses(output):
    return {int(step): float(loss) for step, loss in re.findall(r"step +(\d+)/\d+  loss (\S+)", output)}


@pytest.fixture(scope="module")
def curve():
    """The losses of a run that nothing interrupts."""
    result = losses(run(GLOO, *QUICK))
    assert list(result) == list(range(1, 121))
    return result


def test_it_learns_and_writes_with_inductor(curve):
    output = run(GLOO, *TRAIN)
    found = losses(output)
    assert found[1] == pytest.approx(math.log(256), abs=0.5)
    assert found[120] < 3  # the bytes' frequencies alone give more than that
    assert found == pytest.approx({step: curve[step] for step in found}, abs=2e-4)  # printed to 1e-4
    assert re.search(r"[\d,]+ tokens/s  peak [\d,]+ MiB", output)
    assert len(output.partition("sample:\nThe ")[2]) > 200


def test_it_resumes_after_a_kill_and_under_max_restarts(tmp_path, curve):
    words = [*QUICK, "--checkpoint", tmp_path / "checkpoint", "--save-every", 10]
    with Command(GLOO, *words) as job:
        job.wait_for("saved step 10 ")
        job.kill()

    torchrun = ["torchrun", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2]
    with Command(*torchrun, "--max-restarts", 1, *words) as job:
        job.wait_for("saved step")
        job.rank(1).kill()
        assert job.wait() == 0, job.output
        first, second = map(int, re.findall(r"resumed after step (\d+)", job.output))
        assert 10 <= first < second < 120
        assert losses(job.output) == {step: curve[step] for step in range(first + 1, 121)}


def test_two_agents_on_loopback_train_as_two_nodes(curve):
    words = [LAUNCH / "nodes.sh", "--local-addr", "127.0.0.1", *QUICK, "--zero-stage", 3]
    cluster = {"NODES": 2, "RANKS": 1, "HEAD": f"127.0.0.1:{free_port()}"}
    with Command(*words, **cluster) as one, Command(*words, **cluster) as other:
        assert (one.wait(), other.wait()) == (0, 0), one.output + other.output
        assert losses(one.output + other.output) == pytest.approx(curve, abs=2e-4)


def test_a_text_that_is_too_short_is_refused(tmp_path):
    (tmp_path / "short.txt").write_text("hello")
    output = run(sys.executable, *TRAIN, "--data", tmp_path / "short.txt", succeeds=False)
    assert "the text has 5 bytes" in output
    assert "Traceback" not in output
