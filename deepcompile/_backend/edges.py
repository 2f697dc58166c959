"""Reads AOTAutograd's descriptions of a graph: which input is a parameter, and which result is whose gradient.

A compiled graph runs as one autograd node. That has an *edge* for each tensor input, and an output for each result.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from .._torch import compat
from .._torch.compat import descriptors as aot
from .passes.graphs import Gradient

Names = dict[int, str]  # of the parameters, by their place among Dynamo's inputs
_INPUTS = aot.PlainAOTInput, aot.ParamAOTInput, aot.BufferAOTInput, aot.ViewBaseAOTInput, aot.SyntheticBaseAOTInput
_OUTPUTS = aot.PlainAOTOutput, aot.InputMutationAOTOutput, aot.MetadataMutationAOTOutput, aot.IntermediateBaseAOTOutput


def find_gradients(backward: GraphModule, edges: dict[Any, int], names: Names) -> Iterator[Gradient]:
    """The parameters' gradients among backward's results."""
    for place, description in _results(backward).items():
        # The gradient of a tensor subclass has another description, and takes the eager path.
        if isinstance(description, aot.GradAOTOutput) and (name := _name_of(description.grad_of, names)):
            yield Gradient(name, place, edges[description.grad_of])


def name_placeholders(module: GraphModule, names: Names) -> dict[str, str]:
    """The parameters' names, by those of their placeholders."""
    return {node.name: name for node, each in _inputs(module).items() if (name := _name_of(each, names))}


def _name_of(description: Any, names: Names) -> str | None:
    return names.get(description.idx) if isinstance(description, aot.PlainAOTInput) else None


def _outermost(description: Any) -> Any:
    """The input or output itself, or the tensor subclass that it is an inner tensor of."""
    while isinstance(description, aot.SubclassGetAttrAOTInput | aot.SubclassGetAttrAOTOutput):
        description = description.base
    return description


def number_edges(joint: GraphModule) -> dict[Any, int]:
    """Each tensor input's edge, by its description. Dynamo's inputs would miscount aliases that are merged."""
    tensors = [each for node, each in _inputs(joint).items() if isinstance(node.meta.get("val"), torch.Tensor)]
    return {each: edge for edge, each in enumerate(dict.fromkeys(t for t in tensors if isinstance(t, _INPUTS)))}


def edges_of_results(backward: GraphModule, edges: dict[Any, int]) -> dict[int, int]:
    """The edges, by the place of each gradient among backward's results."""
    results = {place: _outermost(each) for place, each in _results(backward).items()}
    return {place: edges[each.grad_of] for place, each in results.items() if isinstance(each, aot.GradAOTOutput)}


def number_outputs(joint: GraphModule) -> dict[str, int]:
    """For each tangent, by name, the place of its output among those of the autograd node."""
    results = map(_outermost, compat.tree_leaves(joint.graph.output_node().meta.get("desc")))
    outputs: list[Any] = list(dict.fromkeys(each for each in results if isinstance(each, _OUTPUTS)))
    tangents = {node: each for node, each in _inputs(joint).items() if isinstance(each, aot.TangentAOTInput)}
    return {node.name: outputs.index(each.output) for node, each in tangents.items()}


def _inputs(module: GraphModule) -> dict[Node, Any]:
    return {node: _outermost(node.meta.get("desc")) for node in module.graph.find_nodes(op="placeholder")}


def _results(backward: GraphModule) -> dict[int, Any]:
    """The descriptions of the results that are not None, by their place."""
    output: Any = backward.graph.output_node()
    described = zip(output.args[0], output.meta.get("desc") or (), strict=False)
    return {place: each for place, (node, each) in enumerate(described) if isinstance(node, Node)}
