"""Reads AOTAutograd's descriptions of a graph: which input is a parameter, and which result is whose gradient.

A compiled graph runs as one autograd node. That has an *edge* for each tensor input, and an output for each result.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from .._torch import compat
from .passes.graphs import Gradient

_descriptors = compat.descriptors
Names = dict[int, str]  # of the parameters, by their place among Dynamo's inputs


def find_gradients(backward: GraphModule, edges: dict[Any, int], names: Names) -> Iterator[Gradient]:
    """The parameters' gradients among backward's results."""
    output: Any = backward.graph.output_node()
    for index, (node, description) in enumerate(zip(output.args[0], output.meta.get("desc") or (), strict=False)):
        # The gradient of a tensor subclass has another description, and takes the eager path.
        is_plain = isinstance(node, Node) and isinstance(description, _descriptors.GradAOTOutput)
        if is_plain and (name := _name_of(description.grad_of, names)):
            yield Gradient(name, index, edges[description.grad_of])


def name_placeholders(module: GraphModule, names: Names) -> dict[str, str]:
    """The parameters' names, by those of their placeholders."""
    inputs = {node.name: _outermost(node.meta.get("desc")) for node in module.graph.find_nodes(op="placeholder")}
    return {placeholder: name for placeholder, each in inputs.items() if (name := _name_of(each, names))}


def _name_of(description: Any, names: Names) -> str | None:
    return names.get(description.idx) if isinstance(description, _descriptors.PlainAOTInput) else None


def _outermost(description: Any) -> Any:
    """The input or output itself, or the tensor subclass that it is an inner tensor of."""
    while isinstance(description, _descriptors.SubclassGetAttrAOTInput | _descriptors.SubclassGetAttrAOTOutput):
        description = description.base
    return description


def number_edges(joint: GraphModule) -> dict[Any, int]:
    """Each tensor input's edge, by its description. Dynamo's inputs would miscount aliases that are merged."""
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


def edges_of_results(backward: GraphModule, edges: dict[Any, int]) -> dict[int, int]:
    """The edges, by the place of each gradient among backward's results."""
    output: Any = backward.graph.output_node()
    results = enumerate(zip(output.args[0], map(_outermost, output.meta.get("desc") or ()), strict=False))
    return {
        place: edges[description.grad_of]
        for place, (node, description) in results
        if isinstance(node, Node) and isinstance(description, _descriptors.GradAOTOutput)
    }


def number_outputs(joint: GraphModule) -> dict[str, int]:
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
