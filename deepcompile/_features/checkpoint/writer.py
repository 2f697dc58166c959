"""Writes a checkpoint folder. docs/checkpoints.md describes the format.

Each save fills a new data folder, then replaces the manifest that points to it. That rename is the commit.
"""

import contextlib
import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.storage import WriteResult

from ..._zero.ranks.peers import Peers
from .dcp.ranges import FlatRange
from .dcp.tensor import RangeTensor
from .files import sync
from .folder import commit, new_data_folder
from .manifest import VERSION, checksum_of, fingerprint, rank_files


class _Files(dcp.FileSystemWriter):
    def storage_meta(self) -> None:
        """Leaves out the absolute path, whose pickled form depends on the version of Python."""

    def write_shards(self, shards: dict[str, FlatRange], rank: int, world: int) -> list[WriteResult]:
        """Writes this rank's file of blocks, and returns where each is in it."""
        planner = dcp.DefaultSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        planner.set_up_planner({key: RangeTensor.of(shard) for key, shard in shards.items()})
        self.set_up_storage_writer(rank == 0)
        plan = self.prepare_global_plan([planner.create_local_plan()] * world)[rank]  # names the file after the rank
        try:
            return self.write_data(plan, planner).wait()
        except RuntimeError as error:  # torch.save hides the system's error
            raise RuntimeError(f"{error} (is the disk full?)") from error


@dataclasses.dataclass
class Snapshot:
    """All that a rank's writer needs. It shares no memory with the model."""

    data: Path  # the new data folder
    index: dcp.Metadata
    shards: dict[str, FlatRange]  # those that this rank writes, on the host
    local: bytes  # this rank's own file
    facts: dict[str, Any]  # for the manifest


@contextlib.contextmanager
def explaining_failure(path: Path) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RuntimeError(f"Saving to {path} failed, and any earlier checkpoint is intact. {error}") from error


def write_checkpoint(snapshot: Snapshot, peers: Peers) -> None:
    rank, data, store = peers.rank, snapshot.data, _Files(snapshot.data, per_thread_copy_ahead=0)  # 0: use no CUDA

    @contextlib.contextmanager
    def step() -> Iterator[None]:
        with peers.together():
            try:
                yield
            except FileNotFoundError as error:
                raise RuntimeError(f"{error}. If another job saves there, give each a folder of its own.") from error

    with explaining_failure(data.parent), contextlib.ExitStack() as turn:
        with peers.together():
            if rank == 0:
                turn.enter_context(new_data_folder(data, peers.size))
        with step():
            if not data.is_dir():
                raise RuntimeError(
                    f"{data.parent} is not the folder that rank 0 saves to. Use one path, on a shared disk, that "
                    "no other job saves to."
                )
            (data / f"rank{rank}.pt").write_bytes(snapshot.local)
            sync(data / f"rank{rank}.pt")
            written = store.write_shards(snapshot.shards, rank, peers.size)
        results = peers.gather(written, rank0_only=True)
        with step():
            if rank == 0:
                store.finish(snapshot.index, results)
            mine = {name: fingerprint(data / name) for name in rank_files(rank) + [".metadata"] * (rank == 0)}
        files = {name: value for part in peers.gather(mine) for name, value in part.items()}
        manifest = {"version": VERSION, "data": data.name, "world_size": peers.size, "files": files, **snapshot.facts}
        with step():
            if rank == 0:
                commit(data, peers.size, json.dumps(manifest | {"crc32": checksum_of(manifest)}, indent=1))
