"""What both the full report and its summary say of a model."""

from collections.abc import Sequence
from dataclasses import replace

from ...._backend.records import GraphRecord
from ...._zero.state import ModelState
from ...budget.calls import Activations, Call
from ...budget.ledger import recomputation
from ...budget.memory import MemoryModel, MemoryPlan
from ...budget.optimizers import memory_model
from ...budget.options import BudgetOptions
from ...budget.planner import planners

NO_STATE = "This model is not prepared, and either has run no compiled backward or is left to DDP or FSDP."


def setup(state: ModelState) -> str:
    mode = f"stage {state.config.zero_stage}" if state.prepared else "stage 0, without prepare()"
    text = f"{mode}, rank {state.ranks.rank} of {state.ranks.size}, on {state.device}, after {state.steps} steps"
    if state.is_mesh:
        text += f", in {state.layout.replicas} replicas of {state.layout.shards} shards"
    if state.is_split:
        text += f", of a model that DTensor splits over {state.job.size} ranks (sizes are those of local tensors)"
    return text + (", in debug mode" if state.config.debug else "")


def eager_slots(state: ModelState) -> list[int]:
    """Those that have had a gradient from outside every compiled graph."""
    return [slot for slot, is_eager in enumerate(state.runtime.took_eager_path) if is_eager]


def memory_plan(state: ModelState) -> tuple[MemoryModel, MemoryPlan]:
    """A prepared model's memory model and plan. Without a budget, that is the leanest.

    `parked` is what the last forward did send to the host, which may be far less than the plan allows.
    """
    if planner := planners.get(state):
        parked = max((entry.gone for entry in planner.ledger.latest), default=0)
        return planner.model, replace(planner.plan, parked=parked)
    placement = state.weights.placement
    options = BudgetOptions(None, bool(placement.away), offload_params=bool(getattr(placement, "hosted", ())))
    model = memory_model(state, options, [each.optimizer for each in state.optimizers])
    return model, model.leanest()


def memory_usage(state: ModelState, records: Sequence[GraphRecord]) -> dict[str, int]:
    """Bytes by kind, at the peak. Only a planner watches which graphs are alive together."""
    model, plan = memory_plan(state)
    if (planner := planners.get(state)) and planner.ledger.latest:
        return planner.ledger.peak_of(planner.ledger.latest, model, planner.latest_plan)
    saved = max((record.notes.get("saved bytes", 0) for record in records), default=0)
    return model.least([Call([Activations(saved, saved, [(0, saved)])])], plan)


def budget_of(state: ModelState) -> int:
    return planners[state].budget if state in planners else 0


def choice(state: ModelState) -> str | None:
    """What recompute="auto" made of the last forward."""
    if (planner := planners.get(state)) and planner.model.options.recompute and planner.ledger.latest:
        return str(recomputation(planner.ledger.latest))
    return None
