"""Attaches a Planner to a model, and chooses its stage and buckets. Without one, checks the host's memory."""

from collections.abc import Collection
from dataclasses import replace

from torch.optim import Optimizer

from ... import _hooks
from ..._zero.prepare import Draft
from ..._zero.state import ModelState
from . import allocator, stages, variants
from .costs import Costs, measure_costs
from .host import host_of
from .memory import MemoryModel
from .optimizers import memory_model
from .options import BudgetOptions
from .planner import Planner, planners


class HostBudget(_hooks.Feature):
    """Refuses to offload more than the host can hold."""

    def __init__(self, options: BudgetOptions) -> None:
        self._options = options

    def review(self, state: ModelState, optimizers: list[Optimizer]) -> None:
        self._checked_model(state, optimizers)

    def _checked_model(self, state: ModelState, optimizers: list[Optimizer]) -> MemoryModel:
        options = self._options if state.config.shards_state else replace(self._options, offload_optimizer=False)
        options = options if state.config.shards_weights else replace(options, offload_params=False)
        model = memory_model(state, options, [*(each.optimizer for each in state.optimizers), *optimizers])
        model = replace(model, host=host_of(state))
        model.require_host()
        return model


class Budget(HostBudget):
    def __init__(self, options: BudgetOptions, stages: Collection[int]) -> None:
        """It takes the best of these stages."""
        self._options, self._stages = options, stages

    def draft(self, draft: Draft) -> None:
        uses_host = bool(self._options.offload_activations or self._options.offload_params)
        self._costs = measure_costs(draft, self._options.memory_budget or "auto", uses_host)
        # Buckets decide the order of a sum. At a given stage they follow from no timing, so that runs repeat exactly.
        costs = self._costs if self._options.keeps_local else Costs(self._costs.budget)
        draft.config = stages.choose(
            draft.config,
            self._stages,
            lambda config: replace(draft, config=config).layout(),
            costs,
            draft.ranks.device.type,
        )
        if not draft.config.shards_state:
            draft.groups = None

    def review(self, state: ModelState, optimizers: list[Optimizer]) -> None:
        model = self._checked_model(state, optimizers)
        if state.prepared:
            planners[state].count_optimizers(model)
        else:
            self._planner = Planner(state, model, self._costs)

    def start(self, state: ModelState) -> None:
        planners[state] = self._planner
        state.features.append(self._planner)
        allocator.reset_peak(state.device)
        _hooks.compile_graph = variants.compile_with_levels
