"""Rewrites the graphs that AOTAutograd makes: runs the passes on each, and then the verifier."""

from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any

from torch.fx import Graph, GraphModule

from .._torch import compat
from . import edges
from .like_eager.changed_inputs import save_old_values
from .passes.gather_params import gather_again_in_backward, gather_params
from .passes.graphs import Gradient, Pass, PassContext, listing, tangents_of
from .passes.matmul_into_slot import matmul_into_slot
from .passes.reduce_grads import reduce_grads
from .passes.verify import verify
from .records import GraphRecord

if TYPE_CHECKING:
    from .compilers import Options

Graphs = tuple[GraphModule, GraphModule]  # forward and backward


def run_passes(
    module: GraphModule, context: PassContext, user_passes: Sequence[Pass] = (), disabled: Collection[str] = ()
) -> dict[str, str]:
    """Runs the passes, in order. Returns the graph as text: as traced, and after each pass that changed it.

    A pass is a function of the module and the context that changes module.graph in place. It creates no state for
    the runtime, because a cache hit skips it. Users add theirs with deepcompile.experimental.register_pass().
    """
    passes = [
        reduce_grads,  # each parameter's gradient feeds reduce_grad
        *user_passes,
        matmul_into_slot,  # a matmul that only feeds reduce_grad becomes reduce_grad_mm
        gather_params,  # stage 3: a gather before a parameter's first use, and a release after its last
    ]
    listings = {"as traced": (latest := listing(module.graph))}
    for number, each in enumerate(passes, start=1):
        name = getattr(each, "__name__", type(each).__name__)
        if name not in disabled:
            result: object = each(module, context)  # type: ignore[func-returns-value]
            if isinstance(result, GraphModule | Graph) and result not in (module, module.graph):
                raise RuntimeError(f"the pass {name} returned a new graph. Change module.graph in place instead.")
            if (text := listing(module.graph)) != latest:
                latest = listings[f"after pass {number}, {name}"] = text
    verify(module, context)
    module.recompile()
    return listings


class Rewriter(compat.CustomPartitionerFn):
    """Rewrites the graphs that come of one of Dynamo's. Torch calls it twice over:

    1. As the partitioner, on the joint graph of forward and backward. Here it learns which of backward's results
       are the gradients of parameters.
    2. Through rewrite(), on each of the two graphs, just before that is compiled.
    """

    def __init__(
        self, names: edges.Names, passes: Sequence[Pass], options: "Options", identity: str, record: GraphRecord
    ) -> None:
        self.names, self.passes, self.options, self.identity, self.record = names, passes, options, identity, record
        self._gradients: tuple[Gradient, ...] = ()
        self._placeholders: dict[str, str] = {}

    def __call__(self, gm: GraphModule, joint_inputs: Sequence[object], **kwargs: Any) -> Graphs:
        gather_again_in_backward(gm)
        save_old_values(gm.graph)
        numbers, outputs = edges.number_edges(gm), edges.number_outputs(gm)
        self._placeholders = edges.name_placeholders(gm, self.names)

        partitioner = self.options.partitioner or compat.min_cut_rematerialization_partition
        forward, backward = self.partition(gm, lambda joint: partitioner(joint, joint_inputs, **kwargs))

        self._gradients = tuple(edges.find_gradients(backward, numbers, self.names))
        if len(tangents_of(backward.graph)) > 1:  # a backward may then start from only some of the outputs
            from .like_eager.idle_edges import mind_unused_outputs

            mind_unused_outputs(backward, outputs, edges.edges_of_results(backward, numbers))
        return forward, backward

    def partition(self, joint: GraphModule, usual: Callable[[GraphModule], Graphs]) -> Graphs:
        """Cuts the joint graph in two. What crosses the cut is saved for backward."""
        return usual(joint)

    def rewrite(self, module: GraphModule, kind: str) -> None:
        """Runs the passes on a "forward" or "backward" graph, or on an "inference" graph, which has no backward."""
        if kind == "forward":
            compat.keep_saved_tensors_intact()
        elif kind == "inference":
            self._placeholders = edges.name_placeholders(module, self.names)
        context = PassContext(kind, self._gradients if kind == "backward" else (), self._placeholders)
        self.record.add(kind, module, run_passes(module, context, self.passes, self.options.disabled))

    # Torch copies and pickles the partitioner with Inductor's settings, and makes its uuid() part of every cache key.

    def uuid(self) -> str | None:
        inner = self.options.partitioner.uuid() if self.options.partitioner else ""
        return None if inner is None else f"deepcompile {self.identity} {inner}"

    def __reduce__(self) -> Any:
        return str, (self.uuid(),)

    def __deepcopy__(self, memo: Any) -> "Rewriter":
        return self
