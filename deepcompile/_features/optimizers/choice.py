"""Chooses how each optimizer runs: on flat parts, or whole on owners."""

import weakref
from collections.abc import Sequence

from torch import Tensor
from torch.optim import Optimizer

from ..._hooks import Feature, Placement
from ..._zero.layout import Layout
from ..._zero.limits import require
from ..._zero.state import ModelState
from ..._zero.step.optimizers import is_elementwise, parameters_of
from ..._zero.step.update import ShardOptimizer
from .custom import CustomOptimizer
from .owners import Owners
from .probe import Needs, probe
from .whole import OwnerOptimizer

needs_of: weakref.WeakKeyDictionary[Optimizer, Needs] = weakref.WeakKeyDictionary()  # those that this has reviewed


class OtherOptimizers(Feature):
    def __init__(self, elementwise: bool) -> None:
        require("elementwise", elementwise, isinstance(elementwise, bool), "True or False")
        self._elementwise = elementwise

    def review(self, state: ModelState, optimizers: list[Optimizer]) -> None:
        offloads = type(state.weights.placement) is not Placement
        for each in (each for each in optimizers if not is_elementwise(each)):
            needs_of[each] = probe(each, state.config, state.device, state.ranks.size, self._elementwise, offloads)

    def take_optimizer(self, optimizer: Optimizer, state: ModelState) -> ShardOptimizer | None:
        if not (needs := needs_of.get(optimizer)):
            return None
        if not needs.whole:
            return CustomOptimizer(optimizer, state)
        return OwnerOptimizer(
            optimizer, state, owners_for(optimizer, needs, state.layout, state.params), needs.keeps_places
        )


def owners_for(optimizer: Optimizer, needs: Needs, layout: Layout, params: Sequence[Tensor]) -> Owners:
    """Deals the optimizer's trained tensors out to the shards. `params` are by slot."""
    held = set(map(id, parameters_of(optimizer)))
    slots = [slot for slot, param in enumerate(params) if id(param) in held and param.requires_grad]
    return Owners(layout, slots, needs.state_size, needs.at_once)
