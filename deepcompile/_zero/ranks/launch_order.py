"""Has NCCL start the collectives of all communicators on a GPU in the order in which the host issued them.

Otherwise two GPUs may start two communicators' kernels in opposite orders, and wait for each other for good.
NCCL has the switch since 2.26, and reads it once, by the process's first collective.
"""

import os
import warnings
import weakref
from typing import Any

import torch
import torch.distributed as dist

_VARIABLE = "NCCL_LAUNCH_ORDER_IMPLICIT"
_HAS_SWITCH = not torch.version.hip  # AMD's port runs such collectives one after another
_group_names: weakref.WeakKeyDictionary[Any, set[str]] = weakref.WeakKeyDictionary()  # by the default group


def request() -> None:
    """Switches the order on, unless the user has chosen, or a process group exists and so it may be too late."""
    if not dist.is_initialized() and _HAS_SWITCH:
        os.environ.setdefault(_VARIABLE, "1")


def note_use(group: dist.ProcessGroup) -> None:
    """Notes that models communicate over this NCCL group. Warns if it is the second, and nothing orders them."""
    names = _group_names.setdefault(dist.group.WORLD, set())
    is_second = len(names) == 1 and group.group_name not in names
    names.add(group.group_name)
    if is_second and _HAS_SWITCH and _VARIABLE not in os.environ:
        warnings.warn(
            "shard_size, or models on several process groups, run NCCL communicators at the same time, which can "
            f"deadlock unless NCCL orders them. Export {_VARIABLE}=1 for the job, or let "
            "deepcompile.init_distributed() start the default process group.",
            stacklevel=1,
        )
