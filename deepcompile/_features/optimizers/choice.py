"""Chooses how each optimizer runs: on flat parts, or whole on owners."""

import weakref
from collections.abc import Sequence

from torch import Tensor
from torch.optim import Optimizer

from ..._hooks import Feature
from ..._zero.layout import Layout
from ..._zero.limits import require
from ..._zero.state import ModelState
from ..._zero.step.optimizers import is_elementwise, parameters_of
from ..._zero.step.update import ShardOptimizer
from .custom import CustomOptimizer
from .owners import Owners
from .probe import Needs, probe, refuse_unsupported
from .whole import OwnerOptimizer

needs_of: weakref.WeakKeyDictionary[Optimizer, Needs] = weakref.WeakKeyDictionary()  # above stage 0


class OtherOptimizers(Feature):
    """Takes over every optimizer that is not one of torch's elementwise classes."""

    def __init__(self, elementwise: bool) -> None:
        require("elementwise", elementwise, isinstance(elementwise, bool), "True or False")
        self._elementwise = elementwise

    def review(self, state: ModelState, optimizers: list[Optimizer]) -> None:
        offloads = state.weights.placement.offloads_state
        for each in (each for each in optimizers if not is_elementwise(each)):
            refuse_unsupported(each)
            if state.config.shards_state:
                needs_of[each] = probe(each, state.config, state.device, state.ranks.size, self._elementwise, offloads)

    def take_optimizer(self, optimizer: Optimizer, state: ModelState) -> ShardOptimizer | None:
        needs = needs_of.get(optimizer) if state.config.shards_state else None
        if needs and needs.whole:
            return OwnerOptimizer(optimizer, state, needs, owners_for(optimizer, needs, state.layout, state.params))
        return None if is_elementwise(optimizer) else CustomOptimizer(optimizer, state, needs)


def owners_for(optimizer: Optimizer, needs: Needs, layout: Layout, params: Sequence[Tensor]) -> Owners:
    """Deals the optimizer's trained tensors out to the shards. `params` are by slot."""
    held = set(map(id, parameters_of(optimizer)))
    slots = [slot for slot, param in enumerate(params) if id(param) in held and param.requires_grad]
    return Owners(layout, slots, needs.state_size, needs.at_once)
