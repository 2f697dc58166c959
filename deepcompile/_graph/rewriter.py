"""Takes one Dynamo graph through AOTAutograd, the passes and the verifier."""

import functools
import hashlib
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.fx import GraphModule, Node

from .._base import compat
from . import recompute
from .changed_inputs import save_old_values
from .footprint import Footprint, estimate
from .passes import Gradient, Pass, PassContext, run_passes
from .passes.gather_params import gather_again_in_backward
from .records import GraphRecord
from .unused_outputs import mind_unused_outputs

_descriptors = compat.descriptors


class Rewriter(compat.CustomPartitionerFn):
    """Stands in as the partitioner, which sees both graphs and whose uuid() is part of every cache key."""

    def __init__(
        self,
        names: dict[int, str],
        identity: str,
        record: GraphRecord,
        passes: Sequence[Pass],
        disabled: Collection[str],
        cut: recompute.Cut | recompute.Leanest,
        partitioner: Any = None,
    ) -> None:
        self._names = names  # of the parameters, by their place among Dynamo's inputs
        self._identity, self._record, self._passes, self._disabled = identity, record, passes, disabled
        self._cut = cut
        self._partitioner = partitioner  # the user's own
        self._gradients: tuple[Gradient, ...] = ()
        self._placeholders: dict[str, str] = {}

    def uuid(self) -> str | None:
        inner = self._partitioner.uuid() if self._partitioner else ""
        return None if inner is None else f"deepcompile {source_digest()} {self._identity} {self._cut} {inner}"

    def __reduce__(self) -> Any:
        return str, (self.uuid(),)  # caches pickle Inductor's settings

    def __deepcopy__(self, memo: Any) -> "Rewriter":
        return self

    def __call__(
        self, gm: GraphModule, joint_inputs: Sequence[object], **kwargs: Any
    ) -> tuple[GraphModule, GraphModule]:
        gather_again_in_backward(gm)
        save_old_values(gm.graph)
        edges, outputs = _number_edges(gm), _number_outputs(gm)
        self._placeholders = self._name_placeholders(gm)
        partitioner = self._partitioner or compat.min_cut_rematerialization_partition

        def partition(joint: GraphModule) -> recompute.Graphs:
            return partitioner(joint, joint_inputs, **kwargs)

        def footprint(forward: GraphModule, backward: GraphModule) -> Footprint:
            return estimate(forward, backward, {each.output for each in self._find_gradients(backward, edges)})

        if isinstance(cut := self._cut, recompute.Leanest):
            self._record.options = recompute.survey(gm, partition, footprint, cut.repeats)
            cut = self._record.options[0].cut
        forward, backward = recompute.apply(cut, gm, partition)
        self._gradients = tuple(self._find_gradients(backward, edges))
        self._record.footprint = footprint(forward, backward)
        mind_unused_outputs(backward.graph, outputs, _edges_of_results(backward, edges))
        backward.recompile()
        return forward, backward

    def _find_gradients(self, backward: GraphModule, edges: dict[Any, int]) -> Iterator[Gradient]:
        output: Any = backward.graph.output_node()
        for index, (node, description) in enumerate(zip(output.args[0], output.meta.get("desc") or (), strict=False)):
            # The gradient of a tensor subclass has another description, and takes the eager path.
            is_plain = isinstance(node, Node) and isinstance(description, _descriptors.GradAOTOutput)
            if is_plain and (name := self._name_of(description.grad_of)):
                yield Gradient(name, index, edges[description.grad_of])

    def rewrite(self, module: GraphModule, kind: str) -> None:
        if kind == "forward":
            compat.keep_saved_tensors_intact()
        elif kind == "inference":
            self._placeholders = self._name_placeholders(module)
            self._record.footprint = estimate(module, None)
        context = PassContext(kind, self._gradients if kind == "backward" else (), self._placeholders)
        self._record.listings[kind] = run_passes(module, context, self._passes, self._disabled)
        self._record.save()

    def _name_of(self, description: Any) -> str | None:
        return self._names.get(description.idx) if isinstance(description, _descriptors.PlainAOTInput) else None

    def _name_placeholders(self, module: GraphModule) -> dict[str, str]:
        named = {
            node.name: self._name_of(_outermost(node.meta.get("desc")))
            for node in module.graph.find_nodes(op="placeholder")
        }
        return {placeholder: name for placeholder, name in named.items() if name}


def _outermost(description: Any) -> Any:
    """The input or output itself, or the tensor subclass that it is an inner tensor of."""
    while isinstance(description, _descriptors.SubclassGetAttrAOTInput | _descriptors.SubclassGetAttrAOTOutput):
        description = description.base
    return description


def _number_edges(joint: GraphModule) -> dict[Any, int]:
    """The autograd node has one edge per tensor input. Dynamo's inputs would miscount merged aliases."""
    edges: dict[Any, int] = {}
    kinds = (
        _descriptors.PlainAOTInput,
        _descriptors.ParamAOTInput,
        _descriptors.BufferAOTInput,
        _descriptors.ViewBaseAOTInput,
        _descriptors.SyntheticBaseAOTInput,
    )
    for node in joint.graph.find_nodes(op="placeholder"):
        if isinstance(node.meta.get("val"), torch.Tensor) and isinstance(
            description := _outermost(node.meta.get("desc")), kinds
        ):
            edges.setdefault(description, len(edges))
    return edges


def _edges_of_results(backward: GraphModule, edges: dict[Any, int]) -> dict[int, int]:
    """By the place of each gradient among backward's results."""
    output: Any = backward.graph.output_node()
    results = enumerate(zip(output.args[0], map(_outermost, output.meta.get("desc") or ()), strict=False))
    return {
        place: edges[description.grad_of]
        for place, (node, description) in results
        if isinstance(node, Node) and isinstance(description, _descriptors.GradAOTOutput)
    }


def _number_outputs(joint: GraphModule) -> dict[str, int]:
    """For each tangent, by name, the place of its output among those of the autograd node."""
    kinds = (
        _descriptors.InputMutationAOTOutput,
        _descriptors.PlainAOTOutput,
        _descriptors.MetadataMutationAOTOutput,
        _descriptors.IntermediateBaseAOTOutput,
    )
    results = map(_outermost, compat.tree_leaves(joint.graph.output_node().meta.get("desc")))
    outputs: list[Any] = list(dict.fromkeys(each for each in results if isinstance(each, kinds)))
    inputs = {node.name: _outermost(node.meta.get("desc")) for node in joint.graph.find_nodes(op="placeholder")}
    return {
        name: outputs.index(each.output)
        for name, each in inputs.items()
        if isinstance(each, _descriptors.TangentAOTInput)
    }


@functools.cache
def source_digest() -> str:
    """Of the whole package, so that no file that shapes a compiled graph can be missed."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:16]
