"""Feeds each parameter's gradient to reduce_grad, so that it can leave while the rest of backward still runs.

    grad = mm(...)                         grad = mm(...)
    more = sum(grad)            ──►        alias = reduce_grad(grad, edge)
    return grad, more                      own = sync_grad(alias)
                                           more = sum(own)
                                           return None, more

Whatever else reads the gradient is the chain rule, which needs this rank's own value and not the average. sync_grad
says so in the graph. The verifier lets nothing else read what reduce_grad takes or returns.
"""

from torch.fx import GraphModule, Node

from ..._torch.ops import dc
from .graphs import PassContext, add_call


def reduce_grads(module: GraphModule, context: PassContext) -> None:
    graph, output = module.graph, module.graph.output_node()
    for gradient in context.gradients:  # only a backward graph has any
        results = list(output.args[0])  # type: ignore[arg-type]
        grad, results[gradient.output] = results[gradient.output], None
        assert isinstance(grad, Node)
        output.args = (tuple(results),)  # returning it would keep every whole gradient alive until the graph ends

        readers = list(grad.users)
        alias = add_call(graph, grad, dc.reduce_grad, grad, gradient.edge)  # right after `grad`
        if readers:
            own = add_call(graph, alias, dc.sync_grad, alias)
            for reader in readers:
                reader.replace_input_with(grad, own)

    if visible := output.meta.get("user_visible_output_idxs"):  # Inductor looks up the strides of these results
        taken = {gradient.output for gradient in context.gradients}
        output.meta["user_visible_output_idxs"] = [index for index in visible if index not in taken]
