"""Paths as users give them, and writes that are all or nothing."""

import os
import re
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from ..._zero.limits import shortened


def local_path(path: str | os.PathLike) -> Path:
    """Expands `~`, and refuses a URL, which would become a folder named after its scheme."""
    if len(os.fspath(path)) > 4096:
        raise ValueError(f"a path may have at most 4,096 characters, and {shortened(os.fspath(path))} has more.")
    if re.match(r"[a-z][a-z0-9+]+://", os.fspath(path)):
        raise ValueError(f"{path} is a URL. Give a path on a mounted disk, and copy the files from or to there.")
    return Path(os.path.expanduser(path))


def read_small_file(path: Path, most: int) -> bytes:
    """The file's bytes. Refuses, unread, a file of more than `most`, and a pipe or device, which may never end."""
    if path.stat().st_size > most:
        limit = f"{most >> 20} MiB" if most >> 20 else f"{most >> 10} KiB"
        raise RuntimeError(f"{path} is larger than {limit}, the limit for such a file. Restore it, or move it away.")
    if not path.is_file():
        raise RuntimeError(f"{path} is not a regular file. Move it away.")
    return path.read_bytes()


def sync(path: Path) -> None:
    """Flushes a file, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_atomically(path: Path, write: Callable[[Path], object]) -> None:
    path = local_path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        partial.touch()
        mode = partial.stat().st_mode
        write(partial)
        if partial.stat().st_mode != mode:  # safetensors leaves it readable by its owner alone
            partial.chmod(mode)
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    sync(path.parent)


def write_weights(path: Path, weights: dict[str, Any]) -> None:
    """Writes safetensors if the name says so, and torch's format otherwise."""
    if path.suffix != ".safetensors":
        return write_atomically(path, lambda file: torch.save(weights, file))
    tensors, seen = {}, set()
    for key, value in weights.items():
        if not isinstance(value, torch.Tensor):
            raise RuntimeError(f"{key} is not a tensor, so safetensors can't hold it. Write a .pt file.")
        # safetensors refuses shared memory, and a strict load wants a tied weight under each of its names.
        tensors[key] = value.contiguous().clone() if value.data_ptr() in seen else value.contiguous()
        seen.add(value.data_ptr())
    write_atomically(path, lambda file: save_file(tensors, file, metadata={"format": "pt"}))
