"""Builds the C++ runtime against the installed torch, once, and loads it."""

import contextlib
import fcntl
import functools
import hashlib
import importlib.util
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

_NAME = "deepcompile_runtime"
_FLAGS = ["-O2", "-g0", "-fvisibility=hidden", "-Wall"]
_ABANDONED_SECONDS = 24 * 3600  # a younger build folder may be in use on another node


def source_folder() -> Path:
    package = Path(__file__).parents[1]
    shipped = package / "_csrc"
    return shipped if shipped.is_dir() else package.parent / "csrc" / "compile"


def _sources() -> list[Path]:
    found = [*source_folder().rglob("*.cpp"), *source_folder().rglob("*.h")]
    if not found:
        raise RuntimeError(f"deepcompile's C++ sources are missing from {source_folder()}. Install the package again.")
    return sorted(path for path in found if not path.parent.name.startswith("build-"))  # the cache may lie among them


def library_path() -> Path:
    """Where the build for this torch, Python and source lives."""
    digest = hashlib.sha256(f"{_FLAGS} {torch.version.git_version} {sysconfig.get_config_var('SOABI')}".encode())
    for path in _sources():
        digest.update(path.read_bytes())
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "torch_extensions"
    root = Path(os.environ.get("TORCH_EXTENSIONS_DIR") or default)
    return root / "deepcompile" / f"torch-{torch.__version__}-{digest.hexdigest()[:16]}" / f"{_NAME}.so"


@functools.cache
def load() -> ModuleType:
    library = library_path()
    if not os.path.exists(library):
        _check_tools()
        with _build_lock(library.parent):
            if not library.exists():
                return _build(library)
    spec = importlib.util.spec_from_file_location(_NAME, library)
    assert spec is not None and spec.loader is not None
    try:
        module = importlib.util.module_from_spec(spec)
    except ImportError as error:
        raise RuntimeError(
            f"deepcompile can't load its runtime ({error}). If {library} is damaged, delete it. If it was built on "
            "another system that shares this cache, give each system its own TORCH_EXTENSIONS_DIR."
        ) from error
    spec.loader.exec_module(module)
    return module


@contextlib.contextmanager
def _build_lock(folder: Path) -> Iterator[None]:
    """Only saves work: on a shared file system a lock may hold for one node, or not be supported."""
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
    """pip puts ninja beside Python, which is not on the PATH of an environment that isn't activated."""
    return os.pathsep.join([os.environ.get("PATH", ""), sysconfig.get_path("scripts")])


def _build(library: Path) -> ModuleType:
    from torch.utils import cpp_extension

    print(f"deepcompile: building the C++ runtime for torch {torch.__version__}, once.", file=sys.stderr, flush=True)
    includes = [str(source_folder())]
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
            bindings, rest = source_folder() / "module.cpp", Path(folder, "rest.cpp")
            files = [file for file in _sources() if file.suffix == ".cpp" and file != bindings]
            rest.write_text("".join(f'#include "{file}"\n' for file in files))
            module = cpp_extension.load(
                _NAME,
                [str(bindings), str(rest)],
                extra_cflags=_FLAGS,
                extra_include_paths=includes,
                build_directory=folder,
            )
            _publish(module.__file__, library)
            return module
    finally:
        os.environ["PATH"] = path


def _publish(built: str, library: Path) -> None:
    """The first build stays: over NFS, replacing a library crashes the nodes that have loaded it."""
    try:
        os.link(built, library)
    except OSError:  # it exists, or this file system has no links
        if not library.exists():
            os.replace(built, library)
