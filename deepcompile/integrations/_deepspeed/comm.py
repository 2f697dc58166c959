"""`deepcompile.comm`: torch.distributed, and the few names that DeepSpeed adds to it."""

from typing import Any

import torch.distributed as dist

from ... import init_distributed as init_distributed
from ..._zero.ranks import launcher

_TORCH_NAMES = {"allgather_fn": "all_gather_into_tensor", "reduce_scatter_fn": "reduce_scatter_tensor"}


def get_local_rank() -> int:
    return launcher.place().local_rank or 0


def get_world_group() -> dist.ProcessGroup | None:
    return dist.group.WORLD


def get_global_rank(group: dist.ProcessGroup | None = None, group_rank: int = 0) -> int:
    return group_rank if group is None else dist.get_global_rank(group, group_rank)


def __getattr__(name: str) -> Any:
    if name.startswith("_"):  # with torch's __path__, this would pass for a package
        raise AttributeError(name)
    return getattr(dist, _TORCH_NAMES.get(name, name))
