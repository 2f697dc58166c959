"""Feeds each parameter's gradient to reduce_grad, and the chain rule through sync_grad."""

from torch.fx import GraphModule, Node

from ..._base.ops import dc
from .graphs import PassContext, add_call


def reduce_grads(module: GraphModule, context: PassContext) -> None:
    if not context.gradients:
        return
    graph = module.graph
    output = graph.output_node()
    for gradient in context.gradients:
        outputs = list(output.args[0])  # type: ignore[arg-type]
        grad, outputs[gradient.output] = outputs[gradient.output], None
        assert isinstance(grad, Node)
        # Returning it would keep every whole gradient alive until the graph ends.
        output.args = (tuple(outputs),)
        readers = list(grad.users)
        reduced = add_call(graph, grad, dc.reduce_grad, grad, gradient.edge)
        if readers:
            local = add_call(graph, reduced, dc.sync_grad, reduced)
            for reader in readers:
                reader.replace_input_with(grad, local)
    if visible := output.meta.get("user_visible_output_idxs"):
        taken = {gradient.output for gradient in context.gradients}
        output.meta["user_visible_output_idxs"] = [index for index in visible if index not in taken]
