"""Graph passes: one a file, one signature, one order, and the verifier last.

A pass changes a graph in place and creates no runtime state, because a cache hit skips it.
"""

from collections.abc import Collection, Sequence

from torch.fx import Graph, GraphModule

from .gather_params import gather_params
from .graphs import Gradient, Pass, PassContext, listing
from .matmul_into_slot import matmul_into_slot
from .reduce_grads import reduce_grads
from .verify import verify

__all__ = ["OPTIONAL_PASSES", "Gradient", "Pass", "PassContext", "run_passes"]

OPTIONAL_PASSES = ("matmul_into_slot",)


def run_passes(
    module: GraphModule, context: PassContext, user_passes: Sequence[Pass] = (), disabled: Collection[str] = ()
) -> dict[str, str]:
    """Returns the graph as text: as traced, and after each pass that changed it."""
    listings = {"as traced": listing(module.graph)}
    latest = listings["as traced"]
    # Users' passes see every gradient as a tensor, before matmuls are folded into their slots.
    for number, each in enumerate([reduce_grads, *user_passes, matmul_into_slot, gather_params], start=1):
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
