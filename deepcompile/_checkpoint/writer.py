"""Writes a checkpoint folder. docs/checkpoints.md describes the format.

Each save fills a new data folder, then replaces the manifest that points to it. That rename is the commit.
"""

import contextlib
import json
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

from .files import sync
from .folder import commit, new_data_folder
from .manifest import VERSION, checksum_of, fingerprint, rank_files
from .peers import Peers
from .shard import Shard, covers


class _Planner(dcp.DefaultSavePlanner):
    """Offers this rank's blocks. The base class drops replicas."""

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

    def create_global_plan(self, all_plans: list[dcp.SavePlan]) -> Any:
        plans, index = super().create_global_plan(all_plans)
        for key, stored in index.state_dict_metadata.items():
            assert isinstance(stored, dcp.TensorStorageMetadata)
            if not covers(stored.size, ((chunk.offsets, chunk.sizes) for chunk in stored.chunks)):
                raise RuntimeError(f"the ranks that save hold only part of {key}.")
        return plans, index

    def resolve_data(self, write_item: WriteItem) -> torch.Tensor:
        return self._blocks[write_item.index]


class _Files(dcp.FileSystemWriter):
    def storage_meta(self) -> None:
        """Leaves out the absolute path, whose pickled form depends on the version of Python."""


def write_checkpoint(path: Path, shards: dict[str, Shard], local: bytes, facts: dict[str, Any], peers: Peers) -> None:
    """`local` becomes this rank's own file, and `facts` go into the manifest."""
    rank = peers.rank
    data = path / peers.gather(f"data-{secrets.token_hex(8)}")[0]

    @contextlib.contextmanager
    def step() -> Iterator[None]:
        with peers.together():
            try:
                yield
            except FileNotFoundError as error:
                raise RuntimeError(f"{error}. If another job saves there, give each a folder of its own.") from error

    try:
        with contextlib.ExitStack() as turn:
            with peers.together():
                if rank == 0:
                    turn.enter_context(new_data_folder(data, peers.size))
            with step():
                if not data.is_dir():
                    raise RuntimeError(
                        f"{path} is not the folder that rank 0 saves to. Use one path, on a shared disk, that "
                        "no other job saves to."
                    )
                (data / f"rank{rank}.pt").write_bytes(local)
                sync(data / f"rank{rank}.pt")
            try:
                dcp.save({}, storage_writer=_Files(data), planner=_Planner(shards), process_group=peers.group)
            except dcp.CheckpointException as error:
                failed, (cause, _) = next(iter(error.failures.items()))
                raise RuntimeError(f"rank {failed}: {cause} (is the disk full, or another job saving?)") from error
            with step():
                mine = {name: fingerprint(data / name) for name in rank_files(rank) + [".metadata"] * (rank == 0)}
            files = {name: value for part in peers.gather(mine) for name, value in part.items()}
            manifest = {"version": VERSION, "data": data.name, "world_size": peers.size, "files": files, **facts}
            with step():
                if rank == 0:
                    commit(data, peers.size, json.dumps(manifest | {"crc32": checksum_of(manifest)}, indent=1))
    except RuntimeError as error:
        raise RuntimeError(f"Saving to {path} failed, and any earlier checkpoint is intact. {error}") from error
