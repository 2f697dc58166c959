"""The doctor's measurement of the link between a job's ranks, inside a node and across nodes."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ...._zero.ranks.ranks import Ranks
from ...budget.link import Link, measure
from ...mesh.replicas import by_node


class _Reversed:
    """Collectives whose all-gather runs the other way, as a reduce-scatter, so that measure() times that."""

    def __init__(self, group: Any) -> None:
        self._group = group

    def all_gather(self, whole: Tensor, shard: Tensor, name: str) -> None:
        reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor  # its older name
        reduce_scatter(shard.view(torch.float32), whole.view(torch.float32), group=self._group)


def link_rows(ranks: Ranks) -> Iterator[tuple[str, str, str]]:
    """A row for each collective at each level, and one with the bandwidth to plan with. Collective."""
    if ranks.size == 1:
        yield "link", "note", "none, with one rank."
        return
    nodes = by_node(ranks)
    levels = [("across nodes" if nodes[1:] else "inside a node", ranks.group)]
    if len(set(map(len, nodes))) > 1:
        yield "link", "note", "nodes differ in their number of ranks, so it is measured only across them."
    elif nodes[1:] and nodes[0][1:]:
        levels.insert(0, ("inside a node", dist.new_subgroups_by_enumeration(nodes)[0]))
    for where, group in levels:
        gathers = measure(ranks.collectives_of(group), ranks, group.size())
        reduces = measure(_Reversed(group), ranks, group.size())
        yield "all-gather", "ok", f"{where}: {_in_words(gathers)}"
        yield "reduce-scatter", "ok", f"{where}: {_in_words(reduces)}"
    # Over all ranks, and for as many bytes of each kind.
    gb_per_s = 2 / (1 / gathers.bytes_per_second + 1 / reduces.bytes_per_second) / 1e9
    yield "link", "ok", f"to predict a job on these ranks: deepcompile plan --link {gb_per_s:.3g}"


def _in_words(link: Link) -> str:
    return f"{link.bytes_per_second / 1e9:.3g} GB/s of bus bandwidth, {link.latency * 1e6:,.0f} us of latency"
