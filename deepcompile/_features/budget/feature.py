"""Attaches a Planner to a model."""

from torch.optim import Optimizer

from ... import _hooks
from ..._zero.state import ModelState
from . import allocator, variants
from .optimizers import memory_model
from .options import BudgetOptions
from .planner import Planner, planners


class Budget(_hooks.Feature):
    def __init__(self, options: BudgetOptions) -> None:
        self._options = options

    def review(self, state: ModelState, optimizers: list[Optimizer]) -> None:
        model = memory_model(state, self._options, [*(each.optimizer for each in state.optimizers), *optimizers])
        if state.prepared:
            planners[state].count_optimizers(model)
        else:
            self._planner = Planner(state, model)

    def start(self, state: ModelState) -> None:
        planners[state] = self._planner
        state.features.append(self._planner)
        allocator.reset_peak(state.device)
        _hooks.compile_graph = variants.compile_with_levels
