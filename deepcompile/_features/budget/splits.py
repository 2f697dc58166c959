"""Where to split a long forward, so that backward needn't recompute all of it at once."""

import itertools
from typing import NamedTuple

from torch.fx import Graph, Node

from ..._backend.passes.gather_params import is_from_weights
from ..._backend.passes.graphs import base_of, is_number, is_view, nbytes, tangents_of

_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)  # of segments


class _Place(NamedTuple):
    width: int  # the bytes of its tensors
    progress: float  # the share of forward's results that come before it
    tensors: frozenset[Node]  # those that later nodes still read


class Splits:
    """Forward is split about evenly, where it is narrowest. In a deep model that is between layers."""

    def __init__(self, joint: Graph) -> None:
        tangents = tangents_of(joint)
        calls = (node for node in joint.nodes if node.op == "call_function")
        nodes = list(itertools.takewhile(lambda node: tangents.isdisjoint(node.all_input_nodes), calls))
        last_reader = {base_of(source): node for node in nodes for source in node.all_input_nodes}
        sizes = {node: nbytes(node) for node in nodes if not is_view(node) and not is_from_weights(node)}
        alive: set[Node] = set()
        self._places, made, total = [], 0, sum(sizes.values()) or 1
        for node in nodes:
            alive -= {base for base in map(base_of, node.all_input_nodes) if last_reader[base] is node}
            if node in sizes and node in last_reader and not is_number(node):
                alive.add(node)
            made += sizes.get(node, 0)
            # A tuple of results can't be saved, nor what lies inside one of the user's checkpoints.
            if all(sizes[each] and "ac_graph_id" not in each.meta for each in alive):
                self._places.append(_Place(sum(sizes[each] for each in alive), made / total, frozenset(alive)))

    def boundaries(self, segments: int) -> set[Node]:
        near: dict[int, list[_Place]] = {}
        for place in self._places:
            near.setdefault(round(segments * place.progress), []).append(place)
        chosen = (
            min(places, key=lambda place: (place.width, abs(segments * place.progress - number)))
            for number, places in near.items()
            if 0 < number < segments
        )
        return {node for place in chosen for node in place.tensors}

    def best_count(self, activations: int, repeats: int) -> int:
        """Boundaries take memory in each repeat of the graph, and a segment's share of its `activations` just once."""
        return min(_COUNTS, key=lambda count: repeats * sum(map(nbytes, self.boundaries(count))) + activations / count)
