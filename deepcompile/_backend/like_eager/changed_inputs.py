"""Keeps backward from reading an input that forward has overwritten, such as a buffer that it updates.

Torch's partitioner takes inputs for constant. It would save one, or recompute from it, and give a wrong gradient.
"""

from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from ..._torch import compat
from ..passes.graphs import add_call, aten, base_of, calls, is_view, tangents_of, uses_of


def save_old_values(joint: Graph) -> None:
    copies = calls(joint, aten.copy_)
    descriptions = compat.tree_leaves(joint.output_node().meta.get("desc"))
    changed_afterwards = {each.mutated_input for each in descriptions if hasattr(each, "mutated_input")}
    if not copies and not changed_afterwards:
        return
    in_backward = tangents_of(joint)
    for node in joint.nodes:
        if compat.is_traced_in_backward(node) or not in_backward.isdisjoint(node.all_input_nodes):
            in_backward.add(node)
    for source in joint.find_nodes(op="placeholder"):
        writers = {copy for copy in copies if base_of(copy.all_input_nodes[0]) is source}
        if not (writers or source.meta.get("desc") in changed_afterwards) or writers & in_backward:
            continue
        readers = [use for use in uses_of(source) if use.op == "call_function" and use not in writers]
        if in_backward.intersection(readers):  # Inductor has dropped the user's own clone
            readers = [read_a_copy(joint, source, writers)]
        must_save(readers)


def must_save(nodes: list[Node]) -> None:
    for node in nodes:
        if not is_view(node):
            node.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)


def read_a_copy(joint: Graph, source: Node, writers: set[Node]) -> Node:
    """Has the input's readers read a clone of it. A view that the graph returns stays one of the input itself."""
    output = joint.output_node()
    others = {output, *writers, *(user for user in source.users if is_view(user) and output in uses_of(user))}
    readers = [user for user in source.users if user not in others]
    copy = add_call(joint, source, aten.clone, source)
    for reader in readers:
        reader.replace_input_with(source, copy)
    return copy
