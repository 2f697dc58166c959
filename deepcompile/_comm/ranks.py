"""The ranks of a model's process group, with the C++ objects through which its runtime reaches them."""

import weakref
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from .._base import compat, forks, ops
from .._base.limits import brief
from . import launch_order, launcher
from .control import coordinator_of
from .peers import Peers


class Ranks(Peers):
    """Call meet() before any other collective, since another rank may be in the middle of a plan."""

    def __init__(self, group: dist.ProcessGroup | None, device: torch.device) -> None:
        super().__init__(group, device)
        core = ops.load()
        self._gloo = not self._alone and _backend_for(self.group, device) == "gloo"
        self.coordinator = core.Coordinator(core.Channel()) if self._alone else coordinator_of(self.group, device)
        self.collectives, self._nobody = self._collectives_of(group), self._collectives_of(None)
        self._meshes = {1: (self._nobody, self.collectives), self.size: (self.collectives, self._nobody)}
        forks.keep_in_children(self)

    def by_node(self) -> list[list[int]]:
        """These ranks, grouped by the node that they run on. Collective."""
        places = self.gather((launcher.node(), launcher.ranks_per_node()))
        members = dist.get_process_group_ranks(self.group) if self.size > 1 else [0]
        crowds = Counter(node for node, _ in places)
        nodes: dict[Any, list[int]] = {}
        for rank, (node, per_node) in enumerate(places):
            shares_name = per_node and crowds[node] > per_node  # with other nodes, as containers may
            nodes.setdefault((node, members[rank] // per_node if shares_name else 0), []).append(rank)
        return list(nodes.values())

    def mesh(self, shards: int) -> tuple[Any, Any]:
        """The collectives of this rank's replica, and of the ranks that own the same shard. Collective."""
        if shards not in self._meshes:
            members = dist.get_process_group_ranks(self.group)
            if members != sorted(members):  # a subgroup would number them otherwise
                raise ValueError("shard_size needs a process_group whose ranks are in ascending order.")
            replicas = [members[first : first + shards] for first in range(0, self.size, shards)]
            owners = [members[shard::shards] for shard in range(shards)]
            self._meshes[shards] = self._own_subgroup(replicas), self._own_subgroup(owners)
        return self._meshes[shards]

    def _own_subgroup(self, subgroups: list[list[int]]) -> Any:
        options: dict[str, Any] = {"backend": _backend_for(self.group, self.device)}
        if not self._alone:
            options["timeout"] = compat.group_timeout(self.group, self.device)
        if self.size == dist.get_world_size():
            group, _ = dist.new_subgroups_by_enumeration(subgroups, **options)
        else:  # the other ranks of the world are not here
            own = next(members for members in subgroups if dist.get_rank() in members)
            group = compat.new_group_alone(own, max(self.gather(compat.count_own_groups())), **options)
        forks.keep_in_children(group)
        return self._collectives_of(group)

    def _collectives_of(self, group: dist.ProcessGroup | None) -> Any:
        if group and self._has_nccl():
            launch_order.note_use(group)
        return ops.load().Collectives(group, self._gloo, self.rank)

    def _has_nccl(self) -> bool:
        return not self._alone and _backend_for(self.group, self.device) == "nccl"

    def meet(self, purpose: str) -> None:
        """Raises on all ranks unless all are here for this purpose."""
        self.coordinator.meet(purpose)

    def maximum(self, values: Sequence[int], purpose: str) -> list[int]:
        return self.coordinator.channel.maximum(values, purpose)

    def broadcast(self, tensor: torch.Tensor) -> None:
        """Gives every rank rank 0's values."""
        if self.size > 1 and tensor.numel():
            dense = tensor.contiguous()
            self.collectives.broadcast(dense.detach().view(-1).view(torch.uint8), "rank 0's values")
            if dense is not tensor:
                tensor.copy_(dense)


_known: weakref.WeakKeyDictionary[dist.ProcessGroup, dict[torch.device, Ranks]] = weakref.WeakKeyDictionary()


def ranks_of(group: dist.ProcessGroup | None, device: torch.device) -> Ranks:
    """Collective on its first call for a group."""
    if group is None and not dist.is_initialized():
        if evidence := launcher.company():
            raise RuntimeError(
                f"this process is one of several ({evidence}), but there is no process group, so gradients would "
                f"not be averaged. Call deepcompile.init_distributed() first. {launcher.TO_RUN_ALONE}"
            )
        return Ranks(None, device)
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, dist.ProcessGroup):
        raise ValueError(f"process_group must be a process group that this rank is in, not {brief(group)}.")
    by_device = _known.setdefault(group, {})
    if device not in by_device:
        by_device[device] = Ranks(group, device)
    return by_device[device]


def _backend_for(group: dist.ProcessGroup, device: torch.device) -> str:
    backends = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))
    if device.type not in backends:
        raise RuntimeError(
            f"the model is on {device}, which the process group ({dist.get_backend(group)}) can't reach. "
            "Move it to the device that init_distributed() returns, or pass that to prepare() as device=."
        )
    return backends[device.type]
