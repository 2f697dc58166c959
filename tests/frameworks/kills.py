"""What a kill would leave on the disk at each moment of a save, as copies of the folder."""

import contextlib
import os
import shutil
import sys
import tempfile
import threading
from pathlib import Path

import torch
import torch.distributed as dist

import deepcompile

CHANGES = {"os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.symlink", "os.link", "os.truncate"}
_watchers = []
_lock = threading.RLock()


@contextlib.contextmanager
def before_each_change(look):
    """Calls `look(event, arguments)` on rank 0 before any thread writes, renames or removes a file."""
    if dist.get_rank() == 0:
        _watchers.append(look)
    try:
        yield
    finally:
        with _lock:
            _watchers.clear()


def _audit(event, arguments):
    if event in CHANGES or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)):
        with _lock:
            if _watchers:
                look = _watchers.pop()  # so that its own writes don't count
                try:
                    look(event, arguments)
                finally:
                    _watchers.append(look)


sys.addaudithook(_audit)


def _outline(root):
    """What a resume can tell apart: all but the contents of folders that nothing reads."""
    found = []
    for folder, folders, files in os.walk(root):
        folders[:] = [name for name in folders if not name.endswith((".partial", ".discarded"))]
        for path in (Path(folder, name) for name in folders + files):
            with contextlib.suppress(FileNotFoundError):
                found.append((path, path.is_file() and (path.lstat().st_ino, path.lstat().st_size)))
    return tuple(sorted(found))


@contextlib.contextmanager
def remains_of(root):
    """Yields a list that is filled, on all ranks, with a copy of `root` for each state that it goes through."""
    seen, copies = set(), []

    def copy(*_):
        if (outline := _outline(root)) not in seen:
            seen.add(outline)
            copies.append(Path(tempfile.mkdtemp(dir=root.parent), root.name))
            with contextlib.suppress(shutil.Error):  # another rank is renaming a file
                shutil.copytree(root, copies[-1], symlinks=True)

    with before_each_change(copy):
        yield copies
        dist.barrier()
    if dist.get_rank() == 0:
        copy()
    dist.broadcast_object_list(shared := [copies])
    copies[:] = shared[0]


def state_of(model, optimizer, *more):
    """As plain numbers: the weights, this rank's optimizer state, and whatever else a checkpoint holds."""
    tensors = [*deepcompile.full_state_dict(model).values()]
    tensors += [state["exp_avg"] for state in optimizer.state.values()]
    return torch.cat([each.cpu().flatten() for each in tensors]).sort().values.tolist(), *more


def assert_old_then_new(states, *whole):
    """Each state is one of `whole`, in their order, and all of them come up."""
    assert all(state in whole for state in states), [state in whole for state in states]
    numbers = [whole.index(state) for state in states]
    assert numbers == sorted(numbers) and len(set(numbers)) == len(whole), numbers
