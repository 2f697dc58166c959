"""The ways to cut a joint graph that keep fewer activations. Torch's partitioner makes each of them."""

import itertools
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import torch
from torch.fx import Graph, GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

from ..._backend.like_eager.changed_inputs import must_save, read_a_copy
from ..._backend.passes.gather_params import is_from_weights
from ..._backend.passes.graphs import (
    aten,
    base_of,
    calls,
    is_number,
    is_random,
    is_unpacking,
    is_view,
    nbytes,
    packet_of,
    tangents_of,
    uses_of,
)
from ..._backend.rewriter import Graphs
from ..._torch import compat, extras
from ..._torch.ops import dc
from .calls import Activations
from .footprint import FlopsEstimator, Footprint, flops, kind_of
from .tiles import run_in_tiles

_STEP = 1 / 8  # between two shares
_LEAST_GAIN = 1 / 50  # of all that is saved, to be worth another compile
_TILED_PEAK = 3 / 4  # of the usual one, at most, for tiles to be worth their time
_LEAST_SHARE = 1e-4  # at zero, torch ignores what must be saved
_CHOICES = (aten.topk, aten.sort, aten.argmax, aten.argmin)  # other rounding in backward could choose otherwise
_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)  # of segments


class Cut(NamedTuple):
    share: float = 1.0  # torch's activation_memory_budget; 1 leaves the partitioner as it is
    segments: int = 1  # backward recomputes one at a time, from what is saved between them
    loose_inputs: str = ""  # names of those that the usual cut doesn't save, so that other code may change them
    keeps_attention: bool = False  # torch's partitioner takes cuDNN's for free, and would recompute it first
    in_tiles: bool = False  # see tiles.py; that saves the same, and lowers the peak


class Leanest(NamedTuple):
    """Stands for the first cut that survey() finds, tiles aside."""

    repeats: int  # how often a forward is thought to run the graph
    sizes: tuple[int, ...] = ()  # symbolic ones, as traced: with others, a share gives another cut

    @classmethod
    def of(cls, inputs: Sequence[Any], weights_in_model: int) -> Self:
        weights = sum(each.numel() for each in inputs if isinstance(each, torch.nn.Parameter))
        sizes = tuple(each.node.hint for each in inputs if extras.is_symbolic_size(each))
        return cls(max(round(weights_in_model / max(weights, 1)), 1), sizes)


class Option(NamedTuple):
    cut: Cut
    footprint: Footprint


def activations_at(levels: Sequence[Option], sizes: Mapping[str, int] | None = None) -> list[Activations]:
    """Each level's activations. On a batch so short that tiles gain little, the next level stands in for theirs."""
    found = [each.footprint.at(sizes) for each in levels]
    return [found[1], *found[1:]] if levels[0].cut.in_tiles and found[0].peak > _TILED_PEAK * found[1].peak else found


def apply(cut: Cut, joint: GraphModule, partition: Callable[[GraphModule], Graphs]) -> Graphs:
    if cut.in_tiles:
        graphs = apply(cut._replace(in_tiles=False), joint, partition)
        _tile(graphs)
        return graphs
    if cut.share == 1:
        return partition(joint)
    kept = [*filter(_cannot_be_repeated, joint.graph.nodes), *Splits(joint.graph).boundaries(cut.segments)]
    for node in [*kept, *_costly_attention(joint.graph)] if cut.keeps_attention else kept:
        node.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)  # the user's checkpoints have their own say
    for source in joint.graph.find_nodes(op="placeholder"):
        if source.name in cut.loose_inputs.split():
            _keep_out_of_backward(joint.graph, source)
    settings = {"activation_memory_budget": cut.share, "activation_memory_budget_runtime_estimator": FlopsEstimator()}
    if hasattr(compat.functorch_config, key := "unsafe_treat_script_objects_as_zero_size"):
        settings[key] = True  # such as a DTensor's mesh
    with compat.functorch_config.patch(settings), extras.forgetting_new_symbols():
        return partition(joint)


def survey(
    joint: GraphModule, partition: Callable[[GraphModule], Graphs], estimate: Callable[..., Footprint], repeats: int
) -> list[Option]:
    """Finds the cuts that are worth compiling, from the leanest to the fastest. But for tiles, no two save the same."""
    usual = partition(_copy(joint))
    options, graphs_of = [Option(Cut(), estimate(*usual))], {Cut(): usual}
    most = options[0].footprint.at().saved

    def least() -> int:
        return options[0].footprint.at().saved

    def consider(cut: Cut) -> None:
        trial = _copy(joint)
        graphs = apply(cut, trial, partition)
        footprint = estimate(*graphs)
        if _is_sound(trial.graph, *graphs) and footprint.at().saved < least() - _LEAST_GAIN * most:
            options.insert(0, Option(cut, footprint))
            graphs_of[cut] = graphs

    segments, loose_inputs = Splits(joint.graph).best_count(most, repeats), _loose_inputs(joint.graph, usual[0].graph)
    cut = Cut(1.0, segments, loose_inputs, keeps_attention=bool(_costly_attention(joint.graph)))
    while least() > _LEAST_GAIN * most and cut.share > _LEAST_SHARE:
        consider(cut := cut._replace(share=max(min(cut.share, least() / most) - _STEP, _LEAST_SHARE)))
    if cut.keeps_attention:
        consider(cut._replace(share=_LEAST_SHARE, keeps_attention=False))
    # Saving less can raise the peak, and such a cut has no use.
    peaks = [(repeats - 1) * each.footprint.at().saved + each.footprint.at().peak for each in options]
    options = options[max(index for index, peak in enumerate(peaks) if peak == min(peaks)) :]
    cut, footprint = options[0]
    with extras.without_guards():  # these graphs never run
        if _tile(graphs_of[cut]):
            tiled = replace(estimate(*graphs_of[cut]), recomputed=footprint.recomputed)
            options.insert(0, Option(cut._replace(in_tiles=True), tiled))
    return options


def _tile(graphs: Graphs) -> int:
    """Tiles both graphs, and tells how many have changed."""
    return sum(
        run_in_tiles(each, lambda node: node.op != "output" and not _cannot_be_repeated(node)) for each in graphs
    )


def _costly_attention(joint: Graph) -> list[Node]:
    """Finds attention that takes more arithmetic for a byte saved than the typical matmul, as on long sequences."""
    forward = (node for node in joint.nodes if node.meta.get("partitioner_tag") != "is_backward")
    worth = {node: flops(node) / (nbytes(node) or sum(map(nbytes, node.users)) or 1) for node in filter(flops, forward)}
    typical = statistics.median([each for node, each in worth.items() if kind_of(node) != "attention"] or [0])
    return [node for node, each in worth.items() if kind_of(node) == "attention" and each >= typical]


def _loose_inputs(joint: Graph, forward: Graph) -> str:
    """Names untrained inputs that the usual cut doesn't save. The model may edit them, as it does a running mean."""
    output: Any = joint.output_node()
    results = zip(compat.tree_leaves(output.args), output.meta.get("desc") or (), strict=False)
    trained = {description.grad_of for result, description in results if result and hasattr(description, "grad_of")}
    saved = {base_of(node).name for node in forward.output_node().all_input_nodes}
    inputs = {node for node in joint.find_nodes(op="placeholder") if nbytes(node) and node.name not in saved}
    inputs -= {*tangents_of(joint), *(read.all_input_nodes[0] for read in calls(joint, dc.read_param))}
    return " ".join(sorted(node.name for node in inputs if node.meta.get("desc") not in trained))


def _keep_out_of_backward(joint: Graph, source: Node) -> None:
    """Saves a copy of the input, or what is made from it, whichever is smaller."""
    readers = [use for use in uses_of(source) if use.op == "call_function" and not is_view(use)]
    if not any(packet_of(reader) is aten.copy_ for reader in readers):  # or save_old_values() has seen to it
        must_save([read_a_copy(joint, source, set())] if nbytes(source) < sum(map(nbytes, readers)) else readers)


def _copy(module: GraphModule) -> GraphModule:
    graph = Graph()
    results: Any = graph.graph_copy(module.graph, {})
    graph.output(results).meta |= module.graph.output_node().meta
    copied = GraphModule(module, graph)
    copied.meta |= module.meta
    return copied


def _cannot_be_repeated(node: Node) -> bool:
    """Whether a second run might give another result, or do something twice."""
    if node.op != "call_function" or _is_free(node):
        return False
    if not isinstance(op := node.target, compat.OpOverload):
        return True
    if op.namespace not in ("aten", "prims"):
        return op is not dc.read_param.default
    if is_random(node):
        return _arguments(node).get("dropout_p") != 0
    is_sized_by_values = torch.Tag.dynamic_output_shape in op.tags and compat.data_dependent_sizes([node])
    return bool(is_sized_by_values) or packet_of(node) in _CHOICES


def _arguments(node: Node) -> dict[str, Any]:
    schema = compat.schema_of(node.target).arguments  # type: ignore[arg-type]
    given = dict(zip((each.name for each in schema), node.args, strict=False)) | node.kwargs
    return {each.name: given.get(each.name, each.default_value) for each in schema}


def _is_sound(joint: Graph, forward: GraphModule, backward: GraphModule) -> bool:
    """Whether a cut saves all that it must, and no tuple of results. Some of the partitioner's shortcuts don't."""
    marked = {node.name for node in joint.nodes if node.meta.get("recompute") == CheckpointPolicy.MUST_SAVE}
    first, second = (
        {node.name for node in each.graph.nodes if node.op == "call_function" and not _is_free(node)}
        for each in (forward, backward)
    )
    results = [node.meta.get("val") for node in forward.graph.output_node().all_input_nodes]
    return not marked & first & second and not any(isinstance(result, tuple | list) for result in results)


def _is_free(node: Node) -> bool:
    """Whether it only names a tensor anew, or computes with sizes."""
    return is_view(node) or is_unpacking(node) or is_number(node)


class _Place(NamedTuple):
    width: int  # the bytes of its tensors
    progress: float  # the share of forward's results that come before it
    tensors: frozenset[Node]  # those that later nodes still read


class Splits:
    """Splits a long forward into even segments, at its narrowest places, for backward to recompute one at a time."""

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
        """The number of segments with the least memory. Boundaries count in each repeat, and one segment just once."""
        return min(_COUNTS, key=lambda count: repeats * sum(map(nbytes, self.boundaries(count))) + activations / count)
