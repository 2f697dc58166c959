"""Arranges the ranks as replicas of `shard_size` neighbours each, and makes the process groups for that."""

import itertools
import math
import socket
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from ..._hooks import Feature
from ..._torch import compat, extras, forks
from ..._zero.limits import MAX_RANKS, require
from ..._zero.prepare import Draft
from ..._zero.ranks import launcher
from ..._zero.ranks.peers import Peers
from ..._zero.ranks.ranks import Ranks, backend_for, ranks_of

_groups: weakref.WeakKeyDictionary[Ranks, dict[Any, tuple[Any, Any]]] = weakref.WeakKeyDictionary()  # see groups_of


class Replicas(Feature):
    def __init__(self, shard_size: int | Literal["node"]) -> None:
        is_count = type(shard_size) is int and 0 < shard_size <= MAX_RANKS
        expected = f'a number of ranks, "node" or None, and at most {MAX_RANKS:,}'
        require("shard_size", shard_size, is_count or shard_size == "node", expected)
        self._shard_size = shard_size

    def draft(self, draft: Draft) -> None:
        ranks, size = draft.ranks, self._shard_size
        draft.shards = _ranks_per_node(ranks) if size == "node" else checked_shard_size(size, ranks.size)
        if draft.config.shards_state and draft.shards < ranks.size:
            draft.groups = groups_of(ranks, draft.shards)


def checked_shard_size(size: int, ranks: int) -> int:
    if ranks % size:
        raise ValueError(f"shard_size={size} does not divide the {ranks} ranks. Use one of {divisors(ranks)}.")
    return size


def divisors(number: int) -> str:
    """All of them, as text."""
    small = [each for each in range(1, math.isqrt(number) + 1) if number % each == 0]
    return ", ".join(map(str, sorted({*small, *(number // each for each in small)})))


def ranks_in(mesh: Any, device: torch.device, has_others: bool) -> tuple[Ranks, int]:
    """The ranks of a DeviceMesh, and how many of them are a replica. That has the mesh's own groups. Collective."""
    is_mesh = isinstance(mesh, DeviceMesh) and mesh.ndim <= 2 and mesh.get_coordinate() is not None
    require("mesh", mesh, is_mesh, "a DeviceMesh of this rank, with the dimensions (shard) or (replicate, shard)")
    if has_others:
        raise ValueError("mesh= says all that process_group= and shard_size= would. Leave those out.")
    if mesh.size() in mesh.shape:
        return ranks_of(mesh.get_group(mesh.shape.index(mesh.size())), device), mesh.shape[-1]
    members, (across, within) = mesh.mesh.flatten().tolist(), mesh.get_all_groups()
    if members != sorted(members):
        raise ValueError(f"the ranks of mesh= must be in ascending order, row by row, not {mesh.mesh.tolist()}.")
    group = None if mesh.size() == dist.get_world_size() else _new_group(members, [across, within], device)
    ranks = ranks_of(group, device)
    forks.keep_in_children(mesh)
    _groups.setdefault(ranks, {})[mesh.size(1), 1] = ranks.collectives_of(within), ranks.collectives_of(across)
    return ranks, mesh.size(1)


def groups_of(ranks: Ranks, shards: int, spread: int = 1) -> tuple[Any, Any]:
    """The collectives of this rank's replica, and of the ranks that have the same shard. Collective.

    With a `spread`, so many neighbours hold different weights, and each group has only ranks that hold the same.
    """
    known = _groups.setdefault(ranks, {})
    if shards % spread and spread % shards:
        raise ValueError(f"replicas of {shards} ranks don't fit experts over {spread}. Let one divide the other.")
    if (shards, spread) not in known:
        within = _own_group(ranks, lambda rank: (rank // shards, rank % spread))
        known[shards, spread] = within, _own_group(ranks, lambda rank: (rank % shards, rank % spread))
    return known[shards, spread]


def _own_group(ranks: Ranks, key: Callable[[int], object]) -> Any:
    """The collectives of the ranks whose key is this one's."""
    own = [rank for rank in range(ranks.size) if key(rank) == key(ranks.rank)]
    if len(own) in (1, ranks.size):
        return ranks.collectives if len(own) == ranks.size else ranks.alone
    members = dist.get_process_group_ranks(ranks.group)
    if members != sorted(members):  # a subgroup would number them otherwise
        raise ValueError("shard_size needs a process_group whose ranks are in ascending order.")
    if ranks.size < dist.get_world_size():
        return ranks.collectives_of(_new_group([members[rank] for rank in own], [ranks.group], ranks.device))
    subgroups: dict[object, list[int]] = {}
    for rank in members:
        subgroups.setdefault(key(rank), []).append(rank)
    group, _ = dist.new_subgroups_by_enumeration(list(subgroups.values()), **_options_like(ranks.group, ranks.device))
    forks.keep_in_children(group)
    return ranks.collectives_of(group)


def _new_group(members: list[int], links: list[Any], device: torch.device) -> Any:
    """Makes a group without the rest of the world, which a DeviceMesh can't. The `links` join its members."""
    number = extras.count_own_groups()
    for link in links:
        number = max(Peers(link, device).gather(number))
    group = extras.new_group_alone(members, number, **_options_like(links[0], device))
    forks.keep_in_children(group)
    return group


def _options_like(group: Any, device: torch.device) -> dict[str, Any]:
    if dist.get_backend(group) == "fake":
        return {"backend": "fake"}
    return {"backend": backend_for(group, device), "timeout": compat.group_timeout(group, device)}


def _ranks_per_node(ranks: Ranks) -> int:
    """Their number, if all nodes have as many, and consecutive ones. Collective."""
    first, *_ = nodes = by_node(ranks)
    for node in nodes:
        if len(node) != len(first):
            raise ValueError(
                f"shard_size=\"node\" needs nodes of one size: rank 0's has {len(first)} ranks, but rank {node[0]}'s "
                f"has {len(node)}. Pass a number of ranks instead."
            )
        for rank, following in itertools.pairwise(node):
            if following != rank + 1:
                raise ValueError(
                    f'shard_size="node" needs consecutive ranks on each node: ranks {rank} and {following} share a '
                    f"node, but rank {rank + 1} is on another. Have the launcher fill one node after another, as "
                    "torchrun, srun --distribution=block and mpirun --map-by slot do."
                )
    return len(first)


def by_node(ranks: Ranks) -> list[list[int]]:
    """The ranks, grouped by the node that they run on. Collective."""
    places = ranks.gather((_node(), launcher.ranks_per_node()))
    members = dist.get_process_group_ranks(ranks.group) if ranks.size > 1 else [0]
    crowds = Counter(node for node, _ in places)
    nodes: dict[Any, list[int]] = {}
    for rank, (node, per_node) in enumerate(places):
        shares_name = per_node and crowds[node] > per_node  # with other nodes, as containers may
        nodes.setdefault((node, members[rank] // per_node if shares_name else 0), []).append(rank)
    return list(nodes.values())


def _node() -> tuple[str, int | None]:
    """This process's host, and the launcher's number for its node, since one host may play several nodes."""
    numbers = map(launcher.number, ("GROUP_RANK", "NODE_RANK", "SLURM_NODEID"))
    return socket.gethostname(), next((each for each in numbers if each is not None), None)
