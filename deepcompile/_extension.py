"""Builds the C++ runtime against the installed torch, once, and loads it."""

import fcntl
import functools
import hashlib
import importlib.util
import os
import shutil
import sys
import sysconfig
import tempfile
from pathlib import Path
from types import ModuleType

import torch

_NAME = "deepcompile_runtime"
_FLAGS = ["-O2", "-g0", "-fvisibility=hidden", "-Wall"]


def source_folder() -> Path:
    package = Path(__file__).parent
    shipped = package / "_csrc"
    return shipped if shipped.is_dir() else package.parent / "csrc" / "compile"


def library_path() -> Path:
    """Where the build for this torch, Python and source lives."""
    digest = hashlib.sha256(f"{_FLAGS} {torch.version.git_version} {sysconfig.get_config_var('SOABI')}".encode())
    for path in sorted([*source_folder().glob("*.cpp"), *source_folder().glob("*.h")]):
        digest.update(path.read_bytes())
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "torch_extensions"
    root = Path(os.environ.get("TORCH_EXTENSIONS_DIR") or default)
    return root / "deepcompile" / f"torch-{torch.__version__}-{digest.hexdigest()[:16]}" / f"{_NAME}.so"


@functools.cache
def load() -> ModuleType:
    library = library_path()
    if not library.exists():
        _check_tools()
        library.parent.mkdir(parents=True, exist_ok=True)
        # The kernel releases this lock when a build is killed; torch's own lock file would stay.
        with open(library.with_name("build.lock"), "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not library.exists():
                return _build(library)
    spec = importlib.util.spec_from_file_location(_NAME, library)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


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
    includes = []
    if not (Path(torch.__file__).parent / "include" / "pybind11").is_dir():  # torch's own copy matches it best
        import pybind11

        includes.append(pybind11.get_include())
    for leftover in library.parent.glob("build-*"):
        shutil.rmtree(leftover, ignore_errors=True)
    path, os.environ["PATH"] = os.environ.get("PATH", ""), _path_with_scripts()
    try:
        with tempfile.TemporaryDirectory(prefix="build-", dir=library.parent) as folder:
            # Parsing torch's headers is most of the work, so there are just two units: the bindings, and the rest.
            bindings, rest = source_folder() / "module.cpp", Path(folder, "rest.cpp")
            files = sorted(set(source_folder().glob("*.cpp")) - {bindings})
            rest.write_text("".join(f'#include "{file}"\n' for file in files))
            module = cpp_extension.load(
                _NAME,
                [str(bindings), str(rest)],
                extra_cflags=_FLAGS,
                extra_include_paths=includes,
                build_directory=folder,
            )
            os.replace(module.__file__, library)
            return module
    finally:
        os.environ["PATH"] = path
