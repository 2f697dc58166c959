"""examples/deepspeed_style.py runs, learns and resumes."""

import contextlib
import io
import runpy
from pathlib import Path
from unittest import mock

EXAMPLES = Path(__file__).parents[2] / "examples"


def runs_the_example(*flags):
    argv = ["", "--deepspeed_config", str(EXAMPLES / "ds_config.json"), "--no-compile", *map(str, flags)]
    with mock.patch("sys.argv", argv), contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(str(EXAMPLES / "deepspeed_style.py"), run_name="__main__")
    return output.getvalue().splitlines()


def test_the_example_learns_and_resumes(cpu_ranks, tmp_path):
    def run(*flags):
        return cpu_ranks.run(runs_the_example, *flags, world=1, group=False)[0]

    whole = run("--steps", 12)
    assert len(whole) == 12 and float(whole[-1].split()[3]) < 0.75 * float(whole[0].split()[3])
    assert run("--steps", 5, "--checkpoints", tmp_path) + run("--steps", 12, "--checkpoints", tmp_path) == whole
