"""Writes a checkpoint folder. docs/checkpoints.md describes the format.

Each save fills a new data folder, then replaces the manifest that points to it. That rename is the commit.
"""

import contextlib
import json
import re
import secrets
import shutil
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

from .files import sync, write_atomically
from .manifest import DATA_FOLDER, MANIFEST, VERSION, fingerprint, read_manifest
from .peers import Peers
from .shard import Shard


class _Planner(dcp.DefaultSavePlanner):
    """Offers this rank's blocks. The base class drops replicas, and checks that nothing is missing."""

    def __init__(self, shards: dict[str, Shard]) -> None:
        super().__init__()
        self._items, self._blocks = [], {}
        for key, shard in shards.items():
            blocks = shard.blocks()
            if shard.shape.numel() == 0:  # it has no blocks, but its key and shape must be recorded
                blocks = iter([(torch.Size([0] * len(shard.shape)), shard.values.view(shard.shape))])
            for offsets, block in blocks:
                index, chunk = MetadataIndex(key, offsets), ChunkStorageMetadata(offsets, block.shape)
                data = TensorWriteData(chunk, TensorProperties(block.dtype), shard.shape)
                self._items.append(WriteItem(index, WriteItemType.SHARD, tensor_data=data))
                self._blocks[index] = block

    def create_local_plan(self) -> dcp.SavePlan:
        return dcp.SavePlan(self._items, planner_data={})

    def resolve_data(self, write_item: WriteItem) -> torch.Tensor:
        return self._blocks[write_item.index]


class _Files(dcp.FileSystemWriter):
    def storage_meta(self) -> None:
        """Leaves out the absolute path, whose pickled form depends on the version of Python."""


def write_checkpoint(path: Path, shards: dict[str, Shard], local: bytes, facts: dict[str, Any], peers: Peers) -> None:
    """`local` becomes this rank's own file, and `facts` go into the manifest."""
    rank = peers.rank
    data = path / peers.gather(f"data-{secrets.token_hex(8)}")[0]
    try:
        with peers.together():
            if rank == 0:
                _remove_unused_data(path)
                data.mkdir(parents=True)
        with peers.together():
            if not data.is_dir():
                raise RuntimeError(f"{path} is not the folder that rank 0 saves to. Use one path, on a shared disk.")
            write_atomically(data / f"rank{rank}.pt", lambda file: file.write_bytes(local))
        try:
            dcp.save({}, storage_writer=_Files(data), planner=_Planner(shards), process_group=peers.group)
        except dcp.CheckpointException as error:
            failed, (cause, _) = next(iter(error.failures.items()))
            raise RuntimeError(f"rank {failed}: {cause} (is the disk full?)") from error
        with peers.together():
            mine = [data / f"rank{rank}.pt", *data.glob(f"__{rank}_*")] + [data / ".metadata"] * (rank == 0)
            fingerprints = {file.name: fingerprint(file) for file in mine}
        files = {name: value for part in peers.gather(fingerprints) for name, value in part.items()}
        manifest = {"version": VERSION, "data": data.name, "world_size": peers.size, "files": files, **facts}
        with peers.together():
            if rank == 0:
                # Written among the data, so that a kill leaves nothing that the next save won't remove.
                write_atomically(data / MANIFEST, lambda file: file.write_text(json.dumps(manifest, indent=1)))
                (data / MANIFEST).replace(path / MANIFEST)
                sync(path)
                _remove_unused_data(path)
    except RuntimeError as error:
        if rank == 0:
            _remove_unused_data(path)
        raise RuntimeError(f"Saving to {path} failed, and any earlier checkpoint is intact. {error}") from error


def _remove_unused_data(path: Path) -> None:
    """Removes what replaced or interrupted saves left. With a manifest that can't be read, it all stays."""
    with contextlib.suppress(RuntimeError, OSError):
        used = read_manifest(path)["data"] if (path / MANIFEST).exists() else None
        for folder in path.iterdir():
            if folder.name != used and re.fullmatch(DATA_FOLDER, folder.name):
                shutil.rmtree(folder, ignore_errors=True)
