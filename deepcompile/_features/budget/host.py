"""How much host memory a rank may take. Beyond that the kernel would kill it, with no error."""

import os
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

from ..._zero.ranks.launcher import ranks_per_node
from ..._zero.state import ModelState

_OWN_GROUPS, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_LIMITS = {"": "memory.max", "memory": "memory.limit_in_bytes"}  # by controller, in cgroup 2 and 1


class Host(NamedTuple):
    budget: int = 2**62
    pins: bool = False
    frozen_masters: int = 0  # bytes that are there whatever the plan

    def block(self, nbytes: int) -> int:
        """What a tensor takes there. Torch rounds a pinned one up to a power of two."""
        return 1 << (nbytes - 1).bit_length() if self.pins and nbytes else nbytes


def host_of(state: ModelState) -> Host:
    """The budget of the rank that has least: its share, less a tenth for the process itself. Collective."""
    (least,) = state.ranks.maximum([-share()], "the host's memory")
    narrowed = [
        state.layout.shard_numel(index) * bucket.master_dtype.itemsize
        for index, bucket in enumerate(state.layout.buckets)
        if index in state.weights.frozen_masters
        or (not bucket.trainable and any(state.params[slot].itemsize > bucket.dtype.itemsize for slot in bucket.slots))
    ]
    return Host(int(0.9 * -least), state.device.type == "cuda", sum(narrowed))


def share() -> int:
    """This rank's share of the node's memory, or of the container's. If no launcher tells, each GPU has a rank."""
    ranks = ranks_per_node() or min(dist.get_world_size() if dist.is_initialized() else 1, torch.cuda.device_count())
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *_limits()]) // max(ranks, 1)


def _limits() -> list[int]:
    """Those of this process's control group and of the groups above it, where Slurm puts a job's."""
    files: list[Path] = []
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else ():
        _, controller, group = line.split(":", 2)
        if controller in _LIMITS:
            own = Path(group.lstrip("/"))
            files += (_CGROUPS / controller / each / _LIMITS[controller] for each in (own, *own.parents))
    return [int(text) for file in files if os.access(file, os.R_OK) and (text := file.read_text().strip()) != "max"]
