"""The graph that ends a backward: wait_grad for each parameter, and the math on reduced gradients.

No backward graph can know that a gradient is complete, since eager code or another rank may add to it.
This graph runs when all collectives are launched, so its math overlaps with the later ones.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule

from ..._torch.ops import dc
from ..._zero.layout import Layout
from ..rewriter import run_passes
from .graphs import Pass, PassContext


class ReducedGraph:
    def __init__(self, layout: Layout, transform: Callable[[Tensor], Tensor] | None, passes: Sequence[Pass]) -> None:
        def grad_transform(grad: Tensor) -> Tensor:
            assert transform
            return transform(grad) if grad.numel() else grad

        self._names = {slot: layout.slots[slot].name for bucket in layout.buckets for slot in bucket.slots}
        graph, results = Graph(), []
        handles = {graph.placeholder(f"pending_{index}"): name for index, name in enumerate(self._names.values())}
        for handle, name in handles.items():
            grad = graph.call_function(dc.wait_grad.default, (handle,))
            grad.meta["parameter"] = name
            results.append(graph.call_function(grad_transform, (grad,)) if transform else grad)
        graph.output(tuple(results))
        self._module = GraphModule(torch.nn.Module(), graph)
        parameters = {handle.name: name for handle, name in handles.items()}
        self.listings = run_passes(self._module, PassContext("reduced", parameters=parameters), passes)

    def run(self, runtime: Any, handles: Sequence[Tensor]) -> None:
        results = self._module.forward(*(handles[slot] for slot in self._names))
        for (slot, name), result in zip(self._names.items(), results, strict=True):
            part = runtime.wait_grad(slot)
            if not isinstance(result, Tensor) or result.shape != part.shape:
                got = f"shape {tuple(result.shape)}" if isinstance(result, Tensor) else repr(result)
                raise RuntimeError(
                    f"grad_transform, or a pass, turned {part.numel()} elements of the gradient of {name} into {got}. "
                    "It must be elementwise, and return the result."
                )
            part.copy_(result)
