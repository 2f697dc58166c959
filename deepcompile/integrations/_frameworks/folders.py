"""Puts a finished folder in its place, so that a kill leaves the old files or the new ones. One rank does this.

A new folder takes one rename. One that exists may hold the user's files too, so there the rename that commits is to
a hidden name inside it. Its entries then move up, which `finish` takes up again after a kill.
"""

import contextlib
import os
import re
import shutil
import zlib
from collections.abc import Iterator
from pathlib import Path

from ..._features.checkpoint.files import sync
from ..._features.checkpoint.manifest import DATA_FOLDER, MANIFEST

SHARDS = "deepcompile"  # the folder of shards inside a framework's checkpoint
SHARD_FILES = rf"{SHARDS}(_\d+)?/({MANIFEST}|{DATA_FOLDER})"
PARTIAL = ".deepcompile.partial"  # a folder that is still being written
_COMMITTED = ".deepcompile.committed"
_OBSOLETE = ".obsolete"  # in a committed folder: the old entries that must go before the first new one comes
_NUMBERED = r"-\d{5}-of-\d{5}"


def hidden_beside(path: Path) -> Path:
    """A hidden path beside this one. It holds nothing of the name, for which scripts look when they resume."""
    return path.with_name(f".deepcompile-{zlib.crc32(os.fsencode(path.name)):08x}.partial")


def hidden_for(folder: Path) -> Path:
    """Where to write what will be committed to `folder`, on the same disk."""
    return folder / PARTIAL if folder.is_dir() else hidden_beside(folder)


def make_empty(hidden: Path) -> None:
    shutil.rmtree(hidden, ignore_errors=True)  # left by a killed job
    hidden.mkdir(parents=True)


def commit(staged: Path, folder: Path, own: str) -> None:
    """Makes the files of `staged` those of `folder`. Of its other files, only those that match `own` are removed."""
    flush(staged)
    if not folder.exists():
        staged.rename(folder)
        sync(folder.parent)
        return
    finish(folder)
    # Numbered files of weights go first, or a reader that doesn't finish the move could mix old and new ones.
    names = [name for name in _names(folder) if re.fullmatch(own, name)]
    obsolete = [name for name in names if re.search(_NUMBERED, name) or not (staged / name).exists()]
    (staged / _OBSOLETE).write_text("\n".join(obsolete))
    sync(staged / _OBSOLETE)
    staged.rename(folder / _COMMITTED)
    sync(folder)
    finish(folder)


def finish(folder: Path) -> None:
    """Completes a commit to `folder`, if one is under way. Call it before reading there."""
    if not (committed := folder / _COMMITTED).is_dir():
        return
    if (listing := committed / _OBSOLETE).exists():
        for name in set(listing.read_text().splitlines()).intersection(_names(folder)):
            _remove(folder / name)
        for shards in folder.glob(f"{SHARDS}*"):
            with contextlib.suppress(OSError):  # it holds more
                shards.rmdir()
        listing.unlink()
    move_entries(committed, folder)


def move_entries(source: Path, folder: Path) -> None:
    """Moves all of `source` into `folder`. Folders go first, since a file may name one."""
    for entry in sorted(source.iterdir(), key=Path.is_file):
        if entry.is_dir() and (folder / entry.name).is_dir():
            move_entries(entry, folder / entry.name)
        else:
            entry.replace(folder / entry.name)
    sync(folder)
    source.rmdir()


def flush(staged: Path) -> None:
    for path in (*staged.rglob("*"), staged):
        if not path.is_symlink():
            sync(path)


def discard(folder: Path) -> None:
    """Removes a checkpoint, which has lost its name before it lacks a file."""
    hidden = folder.with_name(".deepcompile.discarded")
    _remove(hidden)
    with contextlib.suppress(FileNotFoundError):
        folder.rename(hidden)
    _remove(hidden)


@contextlib.contextmanager
def exporting(folder: Path) -> Iterator[Path]:
    """Yields a hidden folder to write a model's files into, and commits them in place of an older export's."""
    hidden = hidden_for(folder := folder.absolute())
    make_empty(hidden)
    try:
        yield hidden
        files = (re.fullmatch(rf"(.+?)({_NUMBERED})?\.(safetensors|bin)", name) for name in os.listdir(hidden))
        forms = {rf"{re.escape(file[1])}({_NUMBERED})?\.{file[3]}(\.index\.json)?" for file in files if file}
        commit(hidden, folder, "|".join(forms))
    finally:
        shutil.rmtree(hidden, ignore_errors=True)


def _names(folder: Path) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in (*folder.iterdir(), *folder.glob(f"{SHARDS}*/*"))]


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)  # NFS keeps a file that is open
    else:
        path.unlink(missing_ok=True)
