"""Builds the C++ runtime against the installed torch. Only the first use on a machine imports this."""

import contextlib
import fcntl
import os
import shutil
import sys
import sysconfig
import tempfile
from pathlib import Path
from types import ModuleType

import torch


def build_once(library: Path, folder: Path, sources: list[Path], flags: list[str]) -> ModuleType | None:
    """Builds and loads the library from the sources in `folder`. Gives None if another process was first."""
    compiler = os.environ.get("CXX", "c++")
    if not shutil.which(compiler.split()[0] if compiler.strip() else ""):
        raise RuntimeError(
            f"deepcompile builds its runtime on first use, but found no C++ compiler ({compiler!r} is not on "
            "the PATH). Install g++ or clang++, or name one in the CXX variable."
        )
    library.parent.mkdir(parents=True, exist_ok=True)
    with library.with_name("build.lock").open("w") as lock:
        with contextlib.suppress(OSError):  # it only saves work: a shared file system may lock by node, or not at all
            fcntl.flock(lock, fcntl.LOCK_EX)  # released when a build is killed, unlike torch's own lock file
        return None if library.exists() else _build(library, folder, sources, flags)


def _build(library: Path, source_folder: Path, sources: list[Path], flags: list[str]) -> ModuleType:
    from torch.utils import cpp_extension

    print(f"deepcompile: building the C++ runtime for torch {torch.__version__}, once.", file=sys.stderr, flush=True)
    includes = [str(source_folder)]
    if not (Path(torch.__file__).parent / "include" / "pybind11").is_dir():  # torch's own copy matches it best
        import pybind11

        includes.append(pybind11.get_include())
    path = os.environ.get("PATH", "")
    os.environ["PATH"] = path + os.pathsep + sysconfig.get_path("scripts")  # for ninja, if no environment is activated
    try:
        with tempfile.TemporaryDirectory(prefix="build-", dir=library.parent, ignore_cleanup_errors=True) as folder:
            # Parsing torch's headers is most of the work, so there are just two units: the bindings, and the rest.
            units = Path(folder, "bindings.cpp"), Path(folder, "rest.cpp")
            for file in (file for file in sources if file.suffix == ".cpp"):
                with units['#include "bindings.h"' not in file.read_text()].open("a") as unit:
                    unit.write(f'#include "{file}"\n')
            written = [str(unit) for unit in units if unit.exists()]
            module = cpp_extension.load(
                library.stem, written, extra_cflags=flags, extra_include_paths=includes, build_directory=folder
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
