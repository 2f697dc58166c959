"""Building the C++ runtime: once, by one rank, and again after a kill.

A small stand-in source keeps this quick. The real one is built by whichever test runs first.
"""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from deepcompile import _extension

SOURCE = """
#include <Python.h>
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "deepcompile_runtime"};
PyMODINIT_FUNC PyInit_deepcompile_runtime() { return PyModule_Create(&definition); }
"""
SCRIPT = """
import pathlib, runpy, sys
extension = runpy.run_path(sys.argv[1])
extension["library_path"].__globals__["source_folder"] = lambda: pathlib.Path(sys.argv[2])
print(extension["load"]().__name__)
"""


@pytest.fixture
def build(tmp_path):
    (tmp_path / "module.cpp").write_text(SOURCE)

    def start(**environment):
        return subprocess.Popen(
            [sys.executable, "-c", SCRIPT, _extension.__file__, tmp_path],
            env=os.environ | {"TORCH_EXTENSIONS_DIR": str(tmp_path / "cache")} | environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )

    return start


def test_three_ranks_build_once_after_a_killed_build(build, tmp_path):
    stuck = tmp_path / "stuck++"
    stuck.write_text(
        f'#!/bin/sh\ncase "$*" in *rest.cpp*) touch {tmp_path}/started; exec sleep 5;; esac\nexec c++ "$@"\n'
    )
    stuck.chmod(0o755)
    killed = build(CXX=str(stuck))
    while not (tmp_path / "started").exists():
        assert killed.poll() is None, killed.stdout.read()
        time.sleep(0.05)
    os.killpg(killed.pid, signal.SIGKILL)
    killed.communicate()

    outputs = [rank.communicate(timeout=300)[0] for rank in [build() for _ in range(3)]]
    assert all(output.splitlines()[-1] == "deepcompile_runtime" for output in outputs), outputs
    assert sum("building the C++ runtime" in output for output in outputs) == 1
    assert len(list((tmp_path / "cache").rglob("*.so"))) == 1


def test_a_missing_compiler_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CXX", raising=False)
    with pytest.raises(RuntimeError, match=r"no C\+\+ compiler.*Install g\+\+"):
        _extension.load.__wrapped__()


def test_the_cache_is_by_torch_version_and_source(monkeypatch, tmp_path):
    paths = {_extension.library_path()}
    monkeypatch.setattr(_extension, "source_folder", lambda: tmp_path)
    for text in ("int a;", "int b;"):
        Path(tmp_path, "module.cpp").write_text(text)
        paths.add(_extension.library_path())
    monkeypatch.setattr(torch, "__version__", "9.9")
    assert len(paths | {_extension.library_path()}) == 4
