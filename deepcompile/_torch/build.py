"""Finds the C++ runtime that was built for this torch, and loads it."""

import functools
import hashlib
import importlib.util
import os
import sysconfig
from pathlib import Path
from types import ModuleType

import torch

_NAME = "deepcompile_runtime"
_FLAGS = ["-O2", "-g0", "-fvisibility=hidden", "-Wall"]


def source_folder() -> Path:
    """Where the C++ lies, in an installed package or in a checkout."""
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
        from .builder import build_once

        if built := build_once(library, source_folder(), _sources(), _FLAGS):
            return built
    spec = importlib.util.spec_from_file_location(_NAME, library)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
