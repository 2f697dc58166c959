"""A checkpoint's folder: whose turn it is, which save gets to commit, and what may be removed.

A data folder is removed only on the word of a *ticket*, a file that a save puts beside it:

    .deepcompile-<data folder>-<ranks>.saving    a save is filling it; renaming this file to the manifest commits
    .deepcompile-<data folder>-<ranks>.unused    it may go, once the manifest doesn't name it

Each save starts by turning the others' `.saving` into `.unused`. A save that has lost its ticket can't commit, so the
manifest never comes to name removed data, even where the lock excludes nobody.
"""

import contextlib
import fcntl
import os
import re
from collections.abc import Iterator
from pathlib import Path

from .files import read_small_file, sync
from .manifest import DATA_FOLDER, MANIFEST, MAX_JSON_BYTES, is_data_file, read_manifest

_TICKET = re.compile(rf"\.deepcompile-({DATA_FOLDER})-(\d+)\.(saving|unused)")
_locks: set[int] = set()


def _close_inherited_locks() -> None:
    """Drops the locks in a forked child, or a DataLoader worker that outlives a killed job would keep them."""
    while _locks:
        os.close(_locks.pop())


os.register_at_fork(after_in_child=_close_inherited_locks)


@contextlib.contextmanager
def locked(path: Path, *, shared: bool) -> Iterator[None]:
    """Holds a lock on the folder, on file systems that have one. Readers share it."""
    descriptor = None
    try:
        with contextlib.suppress(OSError):
            descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
            _locks.add(descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_SH if shared else fcntl.LOCK_EX)
        yield
    finally:
        if descriptor in _locks:
            _locks.remove(descriptor)
            os.close(descriptor)


@contextlib.contextmanager
def new_data_folder(data: Path, world: int) -> Iterator[None]:
    """Makes the folder `data`, and removes it again unless the block calls `commit`."""
    path, ticket = data.parent, _ticket(data, world, "saving")
    path.mkdir(parents=True, exist_ok=True)
    with locked(path, shared=False):
        _current_data(path)
        ticket.touch()
        try:
            for other, *_ in _tickets(path, "saving"):
                if other != ticket:
                    with contextlib.suppress(FileNotFoundError):
                        other.replace(other.with_suffix(".unused"))
            _remove_unused(path)
            data.mkdir()
            yield
        except BaseException:
            with contextlib.suppress(OSError):
                ticket.touch()  # another save may have taken it, and removed only what was there by then
                ticket.replace(ticket.with_suffix(".unused"))
            _remove_unused(path)
            raise


def commit(data: Path, world: int, manifest: str) -> None:
    path, ticket = data.parent, _ticket(data, world, "saving")
    with ticket.open("r+") as stream:  # "w" would bring back a lost ticket
        stream.write(manifest)
    sync(ticket)
    sync(data)
    with contextlib.suppress(RuntimeError):  # a damaged manifest can't say what was its own, so its data stays
        old = read_manifest(path)
        _ticket(path / old["data"], old["world_size"], "unused").touch()
    ticket.replace(path / MANIFEST)
    sync(path)
    _remove_unused(path)


def _ticket(data: Path, world: int, kind: str) -> Path:
    return data.with_name(f".deepcompile-{data.name}-{world}.{kind}")


def _tickets(path: Path, kind: str) -> list[tuple[Path, Path, int]]:
    """The tickets of one kind, each with its data folder and number of ranks."""
    matches = map(_TICKET.fullmatch, os.listdir(path))
    return [(path / match[0], path / match[1], int(match[2])) for match in matches if match and match[3] == kind]


def _current_data(path: Path) -> str | None:
    """The data folder that the manifest names, even a damaged one. Refuses a file that no save wrote."""
    file = path / MANIFEST
    if not os.path.lexists(file):
        return None
    if match := re.search(rf'"data":\s*"({DATA_FOLDER})"', read_small_file(file, MAX_JSON_BYTES).decode("latin-1")):
        return match[1]
    raise RuntimeError(f"{file} is not a manifest, and would be replaced. Move it away, or save to another folder.")


def _remove_unused(path: Path) -> None:
    """Removes the unused data folders: only the files that a save writes, and following no link."""
    with contextlib.suppress(RuntimeError, OSError):
        unused = _tickets(path, "unused")
        current = _current_data(path)  # read second: no folder listed above can become current after this
        for ticket, data, world in unused:
            if data.name == current:
                continue
            if data.is_dir() and not data.is_symlink():
                for file in list(data.iterdir()):
                    if (file.name == ".metadata.tmp" or is_data_file(file.name, world)) and not file.is_symlink():
                        file.unlink(missing_ok=True)
                with contextlib.suppress(OSError):  # the user's files keep it
                    data.rmdir()
            ticket.unlink(missing_ok=True)
