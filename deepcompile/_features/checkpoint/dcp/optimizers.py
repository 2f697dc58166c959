"""An optimizer's side of torch's get_state_dict() and set_state_dict()."""

import functools
from typing import Any

import torch
from torch import Tensor

from ...._torch import compat, dcp_callers
from ...._zero.step.lending import stand_in
from ...._zero.step.optimizers import is_elementwise, tables_of
from ...._zero.step.update import Method, ShardOptimizer
from .ranges import range_of
from .tensor import RangeTensor
from .weights import as_asked, as_tensor


@torch.no_grad()
def start_state(held: ShardOptimizer, own_step: Method) -> bool:
    """Stands in for the step with zero gradients by which torch has a new optimizer make its state, if this is that.

    It runs on copies of this rank's parts, so it changes no weight, sends nothing, and counts as no step of the model.
    """
    if "_init_optim_state" not in dcp_callers.dcp_calls():
        return False
    state = held.state
    work = held.find_work([param.requires_grad for param in state.params]) if held.holds_parts else {}
    for bucket in work:
        state.weights.ensure_master(bucket)
    for batch in held.placement.batches(held, work, by_bucket=is_elementwise(held.optimizer)) if work else ():
        stand_ins = {}
        for bucket, slots in batch.items():
            for slot, _ in slots:
                param, part = state.params[slot], held.piece(slot, state.weights.master(bucket)).clone()
                stand_ins[slot] = stand_in(param, part, torch.zeros_like(part) if param.requires_grad else None)
        ShardOptimizer.call(held, own_step, stand_ins)  # a subclass's would look for the real gradients
    return True


def state_dict(held: ShardOptimizer) -> dict[str, Any]:
    """The optimizer's state_dict(), with tensors of the parameters' shapes in place of this rank's flat parts."""
    optimizer = held.optimizer
    if not held.holds_parts:
        raise _refusal(held, "updates whole tensors, each on one rank", "declare it with elementwise=True if it is, ")
    tables = [(table, dict(table)) for table in tables_of(optimizer)]
    held.shows_settings = True
    try:
        for table, entries in tables:
            for param, entry in entries.items():
                if (slot := held.state.slot_of.get(id(param))) is not None:
                    table[param] = {key: _shown(held, slot, key, value) for key, value in entry.items()}
        shown = type(optimizer).state_dict(optimizer)
    finally:
        held.shows_settings = False
        for table, entries in tables:
            table.update(entries)
    if any(type(leaf) is Tensor and leaf.numel() > 1 for leaf in compat.tree_leaves(shown)):
        raise _refusal(held, "keeps tensors that belong to no parameter")
    return compat.tree_map_only(Tensor, functools.partial(as_asked, held.state), shown)


def _shown(held: ShardOptimizer, slot: int, key: str, value: Any) -> Any:
    if isinstance(value, int | float | str | None):
        return value
    if type(value) is Tensor and (value.dim() == 0 or held.is_counter(key)):
        return value
    if type(value) is Tensor and held.is_per_weight(slot, key, value):
        return as_tensor(held.state, slot, range_of(held.state, slot, value))
    raise _refusal(held, f"keeps a {key!r} that is neither a number nor a tensor like its parameter")


def _refusal(held: ShardOptimizer, cause: str, remedy: str = "") -> RuntimeError:
    return RuntimeError(
        f"{type(held.optimizer).__name__} {cause}, so at stages 1 to 3 torch.distributed.checkpoint can't take its "
        f"state. Use deepcompile.save() and deepcompile.load(), {remedy}or use zero_stage=0."
    )


def keep_memory(held: ShardOptimizer, earlier: list[dict[Any, Any]]) -> None:
    """Moves freshly loaded parts into the tensors of the `earlier` tables, or the device would hold both."""
    for table, before in zip(tables_of(held.optimizer), earlier, strict=False):
        for param, entry in table.items():
            for key, target in before.get(param, {}).items() if id(param) in held.state.slot_of else ():
                if isinstance(entry.get(key), RangeTensor) and type(target) is Tensor:
                    entry[key] = target.copy_(held.state.shard.of_param(held.state.slot_of[id(param)], entry[key]))
