"""Lets a graph with stage-3 parameters return several views of one tensor, such as x[:, 0] and x[:, 1:].

AOTAutograd adds that tensor as an output of its own, and refuses to do so beside tensor subclasses. It has
no need to if the graph returns the tensor already.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.fx import GraphModule, Node

from ..._torch import compat


def return_shared_bases(module: GraphModule) -> int:
    """Appends the tensors that several outputs view to the graph's outputs, and tells how many there are."""
    output: Any = module.graph.output_node()
    views: dict[int, list[Node]] = defaultdict(list)
    for node in output.all_input_nodes:
        value = node.meta.get("example_value")
        if isinstance(value, Tensor) and value.requires_grad and (base := compat.view_base(value)) is not None:
            views[id(base)].append(node)
    known = {id(node.meta.get("example_value")) for node in module.graph.find_nodes(op="placeholder")}
    known |= {id(node.meta.get("example_value")) for node in output.all_input_nodes}
    with module.graph.inserting_before(output):
        bases = [
            module.graph.call_function(getattr, (nodes[0], compat.VIEW_BASE))
            for base, nodes in views.items()
            if len(nodes) > 1 and base not in known
        ]
    if bases:
        output.args = ((*output.args[0], *bases),)
        module.recompile()
    return len(bases)


def without_last(compiled: Callable[..., Any], count: int) -> Callable[..., Any]:
    return (lambda *args: compiled(*args)[:-count]) if count else compiled
