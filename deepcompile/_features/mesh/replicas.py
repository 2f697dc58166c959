"""Arranges the ranks as replicas of `shard_size` neighbours each, and makes the process groups for that."""

import itertools
import math
import socket
import weakref
from collections import Counter
from typing import Any, Literal

import torch.distributed as dist

from ..._hooks import Feature
from ..._torch import compat, extras, forks
from ..._zero.limits import MAX_RANKS, require
from ..._zero.prepare import Draft
from ..._zero.ranks import launcher
from ..._zero.ranks.ranks import Ranks

_groups: weakref.WeakKeyDictionary[Ranks, dict[int, tuple[Any, Any]]] = weakref.WeakKeyDictionary()  # by shards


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


def groups_of(ranks: Ranks, shards: int) -> tuple[Any, Any]:
    """The collectives of this rank's replica, and of the ranks that have the same shard. Collective."""
    known = _groups.setdefault(ranks, {1: (ranks.alone, ranks.collectives)})
    if shards not in known:
        members = dist.get_process_group_ranks(ranks.group)
        if members != sorted(members):  # a subgroup would number them otherwise
            raise ValueError("shard_size needs a process_group whose ranks are in ascending order.")
        replicas = [members[first : first + shards] for first in range(0, ranks.size, shards)]
        known[shards] = _own_group(ranks, replicas), _own_group(ranks, [members[n::shards] for n in range(shards)])
    return known[shards]


def _own_group(ranks: Ranks, subgroups: list[list[int]]) -> Any:
    options: dict[str, Any] = {"backend": ranks.backend}
    if not ranks.is_fake:
        options["timeout"] = compat.group_timeout(ranks.group, ranks.device)
    if ranks.size == dist.get_world_size():
        group, _ = dist.new_subgroups_by_enumeration(subgroups, **options)
    else:  # the other ranks of the world are not here
        own = next(members for members in subgroups if dist.get_rank() in members)
        group = extras.new_group_alone(own, max(ranks.gather(extras.count_own_groups())), **options)
    forks.keep_in_children(group)
    return ranks.collectives_of(group)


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
