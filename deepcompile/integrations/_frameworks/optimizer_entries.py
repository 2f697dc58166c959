"""What a Lightning checkpoint says of each optimizer: its groups, and None for each parameter's state in the shards.

Hooks may edit the groups, and drop or replace an optimizer's state as a whole.
"""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from torch.optim import Optimizer

_REMEDY = (
    "deepcompile's Strategy keeps the optimizer's state in shards, so on_save_checkpoint() and on_load_checkpoint() "
    'can drop or replace an entry\'s whole "state", but not read or edit a part of it. Edit optimizer.state in '
    "on_train_start() instead."
)
_OF_THIS_RUN = {"params", "param_names", "fused", "foreach", "capturable"}


class _InShards:
    """What hooks see in place of a parameter's state."""

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise RuntimeError(_REMEDY)

    __getitem__ = __setitem__ = __delitem__ = __contains__ = __iter__ = _refuse
    items = keys = values = get = pop = clear = update = setdefault = _refuse


def entry_of(optimizer: Optimizer) -> dict[str, Any]:
    groups, count = [], 0
    for group in optimizer.param_groups:
        groups.append(group | {"params": list(range(count, count := count + len(group["params"])))})
    return {"state": {index: _InShards() for index in range(count)}, "param_groups": groups}


def for_file(entries: Sequence[dict[str, Any]]) -> None:
    _replace_states(entries, lambda state: None if isinstance(state, _InShards) else state)


def for_hooks(entries: Sequence[dict[str, Any]]) -> None:
    _replace_states(entries, lambda state: _InShards() if state is None else state)


def _replace_states(entries: Sequence[dict[str, Any]], replace: Callable[[Any], Any]) -> None:
    for entry in entries:
        if "state" in entry:
            entry["state"] = {index: replace(state) for index, state in entry["state"].items()}


def is_in_shards(entry: dict[str, Any]) -> bool:
    if not entry:  # as the first release wrote it
        return True
    count = sum(isinstance(state, _InShards) for state in entry.get("state", {}).values())
    if count and count != sum(len(group["params"]) for group in entry["param_groups"]):
        raise RuntimeError(_REMEDY)
    return bool(count)


def restore(
    optimizers: Sequence[Optimizer], entries: Sequence[dict[str, Any]], load_shards: Callable[[], None]
) -> None:
    """Loads each optimizer from its entry or the shards. Those beyond the entries start afresh, as under DDP."""
    fresh: list[dict[str, Any]] = [entry_of(optimizer) | {"state": {}} for optimizer in optimizers[len(entries) :]]
    pairs = list(zip(optimizers, [*entries, *fresh], strict=False))
    if any([is_in_shards(entry) for _, entry in pairs]):
        load_shards()
    elif fresh:
        del pairs[len(entries) :]
    for optimizer, entry in pairs:
        if not is_in_shards(entry):
            optimizer.load_state_dict(entry)
            continue
        for group, given in zip(optimizer.param_groups, entry.get("param_groups", ()), strict=False):
            group.update({name: value for name, value in given.items() if name not in _OF_THIS_RUN})
