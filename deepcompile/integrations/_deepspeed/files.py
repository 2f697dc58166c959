"""The files that rank 0 handles for all ranks: `latest`, and whole weights."""

import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors.torch import save_file


def on_rank_0(action: Callable[[], Any]) -> Any:
    """Runs `action` on rank 0. Every rank gets its result, or raises if it failed. Collective."""
    outcome: list[Any] = [None, None]
    failure = None
    if dist.get_rank() == 0:
        try:
            outcome = [action(), None]
        except Exception as error:
            failure, outcome = error, [None, str(error) or repr(error)]
    dist.broadcast_object_list(outcome, src=0)
    result, message = outcome
    if message:
        raise RuntimeError(f"rank 0: {message}") from failure
    return result


def replace_file(path: Path, write: Callable[[Path], object]) -> None:
    """A crash leaves either the old file or the whole new one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=path.parent) as folder:
        new, ordinary = Path(folder, "new"), Path(folder, "ordinary")
        write(new)
        ordinary.touch()
        shutil.copymode(ordinary, new)  # safetensors makes its file readable by the owner alone
        _flush(new)
        new.replace(path)
    _flush(path.parent)


def write_weights(path: Path, weights: dict[str, Any]) -> None:
    """Writes safetensors if the name says so, and torch's format otherwise."""
    if path.suffix != ".safetensors":
        return replace_file(path, lambda file: torch.save(weights, file))
    tensors, seen = {}, set()
    for name, value in weights.items():
        if not isinstance(value, torch.Tensor):
            raise RuntimeError(f"{name} is not a tensor, so safetensors can't hold it. Write a .bin file.")
        tensors[name] = (value.clone() if id(value) in seen else value).contiguous()  # safetensors refuses ties
        seen.add(id(value))
    replace_file(path, lambda file: save_file(tensors, file, metadata={"format": "pt"}))


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
