"""Runs commands as a user would, on the CPU and over loopback, and leaves no process behind."""

import contextlib
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from support.pool import QUICK_KERNELS

CHECKOUT = Path(__file__).resolve().parents[2]
EXAMPLES, LAUNCH, SCRIPTS = CHECKOUT / "examples", CHECKOUT / "launch", Path(__file__).with_name("scripts")
GLOO = LAUNCH / "gloo.sh"
ENVIRONMENT = {
    "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
    "CUDA_VISIBLE_DEVICES": "",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    **QUICK_KERNELS,
}
PATIENCE_SECONDS = 400  # only a hang takes this long


class Command:
    def __init__(self, *words, cwd=None, **env):
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "output")
        self._descendants = set()
        with self._log.open("w") as log:
            self.process = psutil.Popen(
                [str(word) for word in words],
                cwd=cwd or self._folder.name,
                env=os.environ | ENVIRONMENT | {key: str(value) for key, value in env.items()},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.kill()
        self._folder.cleanup()

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    def wait_for(self, pattern):
        self._wait_until(lambda: re.search(pattern, self.output) or self.process.poll() is not None)
        assert re.search(pattern, self.output), f"ended without printing {pattern!r}:\n{self.output}"

    def wait(self):
        self._wait_until(lambda: self.process.poll() is not None)
        return self.process.returncode

    def rank(self, number):
        [child] = [child for child in self.process.children() if child.environ().get("RANK") == str(number)]
        return child

    def survivors(self):
        """Those of its processes that still run."""
        alive = []
        for process in self._descendants:
            with contextlib.suppress(psutil.NoSuchProcess):
                if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    alive.append(process)
        return alive

    def kill(self):
        self._note_descendants()
        for process in [self.process, *self.survivors()]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self._wait_until(lambda: self.process.poll() is not None and not self.survivors())

    def _note_descendants(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            self._descendants.update(self.process.children(recursive=True))

    def _wait_until(self, condition):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not condition():
            assert time.monotonic() < deadline, f"hung:\n{self.output}"
            self._note_descendants()
            time.sleep(0.1)


def run(*words, succeeds=True, **options):
    """The output of a command that ends as expected and leaves nothing running."""
    with Command(*words, **options) as command:
        assert (command.wait() == 0) == succeeds, command.output
        assert not command.survivors()
        return command.output


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
