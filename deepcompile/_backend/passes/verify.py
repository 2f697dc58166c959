"""Rejects a graph that could give a wrong gradient. It runs after the last pass, always."""

from typing import Any, NoReturn

from torch.fx import GraphModule, Node

from ..._torch.ops import dc
from .graphs import PassContext, calls, uses_of

_BY_INDUCTOR = PassContext("Inductor-optimised")


def verify(module: GraphModule, context: PassContext) -> None:
    module.graph.lint()
    _verify_gradients(module, context)
    _verify_reduced_values(module, context)
    verify_gathers(module, context)


def _reject(context: PassContext, node: Node, problem: str) -> NoReturn:
    raise RuntimeError(f"in the {context.kind} graph, node {node.name} {problem}. Fix or remove the pass behind it.")


def _verify_gradients(module: GraphModule, context: PassContext) -> None:
    graph = module.graph
    subjects = {gradient.edge: f"gradient of {gradient.parameter}" for gradient in context.gradients}
    reduced: dict[int, Node] = {}
    for node in sorted([*calls(graph, dc.reduce_grad), *calls(graph, dc.reduce_grad_mm)]):
        edge = node.args[-1]
        if not isinstance(edge, int) or edge not in subjects:
            _reject(context, node, f"reduces edge {edge}, which is no parameter's")
        subject = subjects[edge]
        if reduced.setdefault(edge, node) is not node:
            _reject(context, node, f"counts the {subject} twice, after {reduced[edge].name}")
        if node.target is not dc.reduce_grad.default:
            continue
        for reader in [*node.users, *node.all_input_nodes[0].users]:
            if reader.target is dc.wait_grad.default:
                _reject(context, reader, f"feeds the reduced {subject} to the chain rule, in place of sync_grad's")
            if reader is not node and not (reader.target is dc.sync_grad.default and reader in node.users):
                _reject(context, reader, f"reads the {subject} without sync_grad")
    output = graph.output_node()
    for _, place, edge in context.gradients:
        if edge not in reduced:
            _reject(context, output, f"is reached with the {subjects[edge]} dropped: no reduce_grad takes it")
        if output.args[0][place] is not None:  # type: ignore[index]
            _reject(context, output, f"counts the {subjects[edge]} twice: it is reduced and returned")


def _verify_reduced_values(module: GraphModule, context: PassContext) -> None:
    graph = module.graph
    if context.kind != "reduced":
        for wait in calls(graph, dc.wait_grad):
            _reject(context, wait, "waits for a gradient that may be incomplete outside the graph of kind 'reduced'")
        return
    results: Any = graph.output_node().args[0]
    for position, handle in enumerate(graph.find_nodes(op="placeholder")):
        name = context.parameters[handle.name]
        for reader in handle.users:
            if reader.target is not dc.wait_grad.default:
                _reject(context, reader, f"reads the reduced gradient of {name} without wait_grad")
        if len(results) != len(context.parameters) or not isinstance(results[position], Node):
            _reject(context, graph.output_node(), f"drops the gradient of {name}")


def verify_gathers(module: GraphModule, context: PassContext = _BY_INDUCTOR) -> None:
    """Checks each gather's wait and release. It runs again on what Inductor's own passes have made of a graph."""
    for gather in calls(module.graph, dc.allgather_param):
        handle = gather.all_input_nodes[0].name
        name = context.parameters.get(handle, handle)
        for wait in gather.users:
            if wait.target is not dc.wait_allgather.default:
                _reject(context, wait, f"reads {name} without wait_allgather")
        uses = uses_of(gather)
        releases = [use for use in uses if use.target is dc.release_param.default]
        if not releases:
            _reject(context, gather, f"gathers {name}, which is never released")
        if uses[-1] is not releases[0]:
            _reject(context, uses[-1], f"uses {name} after its release at {releases[0].name}")
