"""Building the C++ runtime: once, by one rank, and again after a kill.

A small stand-in source keeps this quick. The real one is built by whichever test runs first.
"""

import errno
import fcntl
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.utils import cpp_extension

from deepcompile._torch import build

SOURCE = """
#include <Python.h>
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "deepcompile_runtime"};
PyMODINIT_FUNC PyInit_deepcompile_runtime() { return PyModule_Create(&definition); }
"""
# Without the package's own __init__.py, whose imports take longer than the build.
SCRIPT = """
import pathlib, sys, types
sys.modules["deepcompile"] = types.ModuleType("deepcompile")
sys.modules["deepcompile"].__path__ = [pathlib.Path(sys.argv[1]).parents[1].as_posix()]
from deepcompile._torch import build
build.source_folder = lambda: pathlib.Path(sys.argv[2])
print(build.load().__name__)
"""


@pytest.fixture
def start_rank(tmp_path):
    (tmp_path / "module.cpp").write_text(SOURCE)

    def start(**environment):
        return subprocess.Popen(
            [sys.executable, "-c", SCRIPT, build.__file__, tmp_path],
            env=os.environ | {"TORCH_EXTENSIONS_DIR": str(tmp_path / "cache")} | environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )

    return start


@pytest.mark.slow
def test_three_ranks_build_once_after_a_killed_build(start_rank, tmp_path):
    stuck = tmp_path / "stuck++"
    stuck.write_text(
        f'#!/bin/sh\ncase "$*" in *rest.cpp*) touch {tmp_path}/started; exec sleep 5;; esac\nexec c++ "$@"\n'
    )
    stuck.chmod(0o755)
    killed = start_rank(CXX=str(stuck))
    while not (tmp_path / "started").exists():
        assert killed.poll() is None, killed.stdout.read()
        time.sleep(0.05)
    os.killpg(killed.pid, signal.SIGKILL)
    killed.communicate()

    outputs = [rank.communicate(timeout=300)[0] for rank in [start_rank() for _ in range(3)]]
    assert all(output.splitlines()[-1] == "deepcompile_runtime" for output in outputs), outputs
    assert sum("building the C++ runtime" in output for output in outputs) == 1
    assert len(list((tmp_path / "cache").rglob("*.so"))) == 1


def test_a_missing_compiler_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CXX", raising=False)
    with pytest.raises(RuntimeError, match=r"no C\+\+ compiler.*Install g\+\+"):
        build.load.__wrapped__()


def test_the_cache_is_by_torch_version_and_source(monkeypatch, tmp_path):
    paths = {build.library_path()}
    monkeypatch.setattr(build, "source_folder", lambda: tmp_path)
    for text in ("int a;", "int b;"):
        Path(tmp_path, "module.cpp").write_text(text)
        paths.add(build.library_path())
    monkeypatch.setattr(torch, "__version__", "9.9")
    assert len(paths | {build.library_path()}) == 4


@pytest.fixture
def sources(monkeypatch, tmp_path):
    folder = tmp_path / "sources"
    folder.mkdir()
    (folder / "module.cpp").write_text(SOURCE)
    monkeypatch.setattr(build, "source_folder", lambda: folder)
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "cache"))
    return folder


def stand_in_for_compiler(monkeypatch, meanwhile=lambda: None):
    """Each build's library holds the name of the folder that it was built in."""

    def compile_and_load(*_, build_directory, **__):
        built = Path(build_directory, "built.so")
        built.write_text(build_directory)
        meanwhile()
        return SimpleNamespace(__file__=str(built), text=built.read_text())

    monkeypatch.setattr(cpp_extension, "load", compile_and_load)


def refusing(code):
    def refuse(*_, **__):
        raise OSError(code, os.strerror(code))

    return refuse


def test_sources_in_subfolders_are_built_and_keyed(sources):
    (sources / "one").mkdir()
    (sources / "two").mkdir()
    (sources / "one/answer.h").write_text("int answer();")
    (sources / "two/answer.cpp").write_text('#include "one/answer.h"\nint answer() { return 42; }')
    using_it = SOURCE.replace("return", "if (answer() != 42) return nullptr; return")
    (sources / "module.cpp").write_text(f'#include "one/answer.h"{using_it}')
    command = [sys.executable, "-c", SCRIPT, build.__file__, sources]  # a process loads one runtime only
    assert subprocess.check_output(command, text=True).splitlines()[-1] == "deepcompile_runtime"

    assert build.library_path().exists()
    (sources / "one/answer.h").write_text("long answer();")
    assert not build.library_path().exists()


def test_missing_sources_are_an_error(sources):
    (sources / "module.cpp").unlink()
    with pytest.raises(RuntimeError, match="sources are missing"):
        build.library_path()


@pytest.mark.parametrize("flock", [lambda *_: None, refusing(errno.ENOSYS)], ids=["node-local", "unsupported"])
@pytest.mark.parametrize("link", [os.link, refusing(errno.EPERM)], ids=["links", "no links"])
def test_two_nodes_build_in_one_cache_at_once(sources, monkeypatch, flock, link):
    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(os, "link", link)
    finished = []

    def other_node_builds():
        stand_in_for_compiler(monkeypatch)
        finished.append(build.load.__wrapped__())

    stand_in_for_compiler(monkeypatch, meanwhile=other_node_builds)
    finished.append(build.load.__wrapped__())
    assert build.library_path().read_text() == finished[0].text != finished[1].text
    assert not list(build.library_path().parent.glob("build-*"))
