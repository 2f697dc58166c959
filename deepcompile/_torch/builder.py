"""Builds the C++ runtime against the installed torch. Only the first use on a machine imports this."""

import contextlib
import fcntl
import os
import shutil
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

import torch

_ABANDONED_SECONDS = 24 * 3600  # a younger build folder may be in use on another node


def build_once(library: Path, folder: Path, sources: list[Path], flags: list[str]) -> ModuleType | None:
    """Builds and loads the library from the sources in `folder`. Gives None if another process was first."""
    _check_tools()
    with _build_lock(library.parent):
        return None if library.exists() else _build(library, folder, sources, flags)


@contextlib.contextmanager
def _build_lock(folder: Path) -> Iterator[None]:
    """Lets one process build at a time. It only saves work: a shared file system may lock by node, or not at all."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / "build.lock").open("w")
    except OSError as error:
        raise RuntimeError(
            f"deepcompile can't build its runtime in {folder} ({error.strerror}). Set TORCH_EXTENSIONS_DIR to a "
            "folder that you can write to."
        ) from error
    with lock:
        with contextlib.suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_EX)  # released when a build is killed, unlike torch's own lock file
        yield


def _check_tools() -> None:
    compiler = os.environ.get("CXX", "c++")
    if not shutil.which(compiler.split()[0] if compiler.strip() else ""):
        raise RuntimeError(
            f"deepcompile builds its runtime on first use, but found no C++ compiler ({compiler!r} is not on "
            "the PATH). Install g++ or clang++, or name one in the CXX variable."
        )
    if not shutil.which("ninja", path=_path_with_scripts()):
        raise RuntimeError("deepcompile needs ninja to build its runtime. Run: pip install ninja")


def _path_with_scripts() -> str:
    """The PATH with Python's own folder of scripts, where pip puts ninja. An environment may not be activated."""
    return os.pathsep.join([os.environ.get("PATH", ""), sysconfig.get_path("scripts")])


def _build(library: Path, source_folder: Path, sources: list[Path], flags: list[str]) -> ModuleType:
    from torch.utils import cpp_extension

    print(f"deepcompile: building the C++ runtime for torch {torch.__version__}, once.", file=sys.stderr, flush=True)
    includes = [str(source_folder)]
    if not (Path(torch.__file__).parent / "include" / "pybind11").is_dir():  # torch's own copy matches it best
        import pybind11

        includes.append(pybind11.get_include())
    for leftover in library.parent.glob("build-*"):
        with contextlib.suppress(OSError):
            if time.time() - leftover.stat().st_mtime > _ABANDONED_SECONDS:
                shutil.rmtree(leftover)
    path, os.environ["PATH"] = os.environ.get("PATH", ""), _path_with_scripts()
    try:
        with tempfile.TemporaryDirectory(prefix="build-", dir=library.parent, ignore_cleanup_errors=True) as folder:
            # Parsing torch's headers is most of the work, so there are just two units: the bindings, and the rest.
            units = Path(folder, "bindings.cpp"), Path(folder, "rest.cpp")
            for file in (file for file in sources if file.suffix == ".cpp"):
                with units['#include "bindings.h"' not in file.read_text()].open("a") as unit:
                    unit.write(f'#include "{file}"\n')
            module = cpp_extension.load(
                library.stem,
                [str(unit) for unit in units if unit.exists()],
                extra_cflags=flags,
                extra_include_paths=includes,
                build_directory=folder,
            )
            _publish(module.__file__, library)
            return module
    finally:
        os.environ["PATH"] = path


def _publish(built: str, library: Path) -> None:
    """Puts the library in place, unless one is there: over NFS, replacing it crashes the nodes that have loaded it."""
    try:
        os.link(built, library)
    except OSError:  # it exists, or this file system has no links
        if not library.exists():
            os.replace(built, library)
