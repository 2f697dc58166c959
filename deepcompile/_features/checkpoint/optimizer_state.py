"""An optimizer's side of a checkpoint, keyed by the parameters' names."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import operator
import pickle
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..._torch import compat
from ..._zero.step.optimizers import family_of, tables_of
from ..optimizers.anatomy import add_hook_tables
from ..optimizers.entries import is_plain, map_tensors, tensors_in
from ..optimizers.whole import OwnerOptimizer
from .dcp.ranges import FlatRange, range_of
from .weights import Weights, listed, slot_of

if TYPE_CHECKING:
    from .reader import Checkpoint

# These choose an implementation, which is up to the run that loads.
_NOT_SAVED = ("params", "param_names", "foreach", "fused", "capturable")
_NARROW = torch.bfloat16, torch.float16  # weights that get masters in prepare()
_TO_LOAD = "Build the optimizer that was saved, or pass optimizer=None to load the weights alone."


class OptimizerEntries:
    """An optimizer and those that it wraps, each stored alike, and what its own state_dict() adds to theirs."""

    def __init__(self, optimizer: Optimizer, number: int, weights: Weights) -> None:
        self._optimizer, self._prepared = optimizer, getattr(optimizer, "_deepcompile", None)
        self._members: list[_Member] = []
        for place, member in enumerate(family := family_of(optimizer)):
            prefix = f"optimizer.{number}" + (f".wrapped{place}" if place else "")
            shares_state = any(member.state is each.state for each in family[:place])
            self._members.append(_Member(member, prefix, weights, self._prepared, {} if shares_state else member.state))

    def outline(self) -> bytes:
        """What the other ranks must know of the entries that this one owns."""
        return pickle.dumps([member.outline() for member in self._members])

    def describe(self) -> list[str]:
        """What must be the same on all ranks."""
        return [line for member in self._members for line in member.describe()]

    def collect(self, outlines: list[bytes]) -> tuple[dict[str, FlatRange], dict[str, Any]]:
        """This rank's shards by key, and a summary of the rest. `outlines` are those of all ranks."""
        shards: dict[str, FlatRange] = {}
        summaries, by_rank = [], list(map(pickle.loads, outlines))
        for place, member in enumerate(self._members):
            own, summary = member.collect([each[place] for each in by_rank if each[place:]])
            shards |= own
            summaries.append(summary)
        with self._without_entries():
            fields = _plain(dict(self._optimizer.state_dict()))
        fields = {key: value for key, value in fields.items() if key not in ("state", "param_groups")}
        self._members[0].refuse_partial(fields)
        return shards, summaries[0] | {"fields": fields, "wrapped": summaries[1:]}

    @contextlib.contextmanager
    def _without_entries(self) -> Iterator[None]:
        """Inside, state_dict() and load_state_dict() deal with all but the parameters' state.

        Loading makes new groups and a new state, so the optimizers get back the ones that they share.
        """
        family = family_of(self._optimizer)
        containers = [each for member in family for each in (member.state, member.param_groups)]
        held = [{key: each for key, each in vars(m).items() if id(each) in map(id, containers)} for m in family]
        groups = [(member.param_groups, list(member.param_groups)) for member in family]
        states = [(state, dict(state)) for state in tables_of(self._optimizer)]
        for state, entries in states:
            for param in (key for key in entries if isinstance(key, Tensor)):
                del state[param]
        for member in family:
            add_hook_tables(member)
            if (wrapped := family_of(member)[1:]) and all(member.state is not each.state for each in wrapped):
                # A wrapper may check that it loads an entry for each parameter.
                member.state.update({param: {} for group in member.param_groups for param in group["params"]})
        try:
            with _showing_settings(self._prepared) if self._prepared else contextlib.nullcontext():
                yield
        finally:
            for member, attributes in zip(family, held, strict=True):
                vars(member).update(attributes)
            for shared, original in groups:
                shared[:] = original
            for state, entries in states:
                state.clear()
                state.update(entries)

    def read(self, source: Checkpoint, summary: dict[str, Any]) -> None:
        """Checks the source against the optimizer, and keeps this rank's values for `restore`."""
        summaries = [summary, *summary.get("wrapped", ())]
        if "wrapped" in summary and len(summaries) != len(self._members):
            kinds = " around ".join(each["type"] for each in summaries)
            ours = " around ".join(type(each).__name__ for each in family_of(self._optimizer))
            raise RuntimeError(f"the file holds the state of {kinds}, not of {ours}. {_TO_LOAD}")
        self._fields, self._loading = summary.get("fields"), self._members[: len(summaries)]
        for member, own in zip(self._loading, summaries, strict=True):
            member.read(source, own)

    def make_masters(self) -> None:
        for member in self._loading:
            member.make_masters()

    def restore(self) -> None:
        if self._fields:
            with self._without_entries():
                self._optimizer.load_state_dict(self._optimizer.state_dict() | self._fields)
        for state in tables_of(self._optimizer):
            state.clear()
        for member in self._loading:
            member.restore()
        if isinstance(self._prepared, OwnerOptimizer):
            self._prepared.take_whole_state(casts=False)


class _Member:
    """One optimizer's groups and `state`. State with one value for each weight is sharded like the weight.

    The rest goes into a summary. There, meta tensors stand for an owner's other tensors, which have keys of their own.
    """

    def __init__(self, optimizer: Optimizer, prefix: str, weights: Weights, prepared: Any, state: dict) -> None:
        self._optimizer, self._prefix, self._prepared, self._state = optimizer, prefix, prepared, state
        number = prefix.split(".")[1]
        groups = [group["params"] for group in optimizer.param_groups]
        weights.refuse_hidden({id(param) for params in groups for param in params}, "its optimizer state has no key")
        if any(id(param) not in weights.keys_of for params in groups for param in params):
            raise RuntimeError(f"optimizer {number} holds parameters that are not this model's.")
        self._groups = [[weights.keys_of[id(param)][0] for param in params] for params in groups]
        self._params = {name: weights.entries[name] for names in self._groups for name in names}
        if self._prepared is None and any(map(slot_of, self._params.values())):
            raise RuntimeError(f"optimizer {number} was not given to prepare() with this model.")
        self._owners = self._prepared if isinstance(self._prepared, OwnerOptimizer) else None
        self._sharded = bool(self._prepared and self._prepared.state.config.shards_state and not self._owners)

    def _is_here(self, name: str) -> bool:
        """Whether this rank keeps any of the parameter's state."""
        return not self._owners or self._owners.owns(self._owners.state.slot_of[id(self._params[name])])

    def _entries(self) -> dict[str, dict[str, Any]]:
        state = self._state
        return {name: entry for name, p in self._params.items() if self._is_here(name) and (entry := state.get(p))}

    def outline(self) -> dict[str, dict[str, Any]]:
        return map_tensors(_outline, self._entries()) if self._owners else {}

    def _map_stored(self, name: str, entry: dict[str, Any], function: Callable[[str, Tensor], Tensor]) -> Any:
        """Maps an entry's tensors, each with the key that it has if it is stored on its own."""

        def of_value(key: str, value: Any) -> Any:
            keys = (f"{self._prefix}.{name}.{key}.{number}" for number in itertools.count())
            return map_tensors(lambda tensor: function(next(keys), tensor), value)

        return {key: of_value(key, value) for key, value in entry.items()}

    def _shard(self, param: Tensor, values: Tensor | None = None) -> FlatRange:
        place = slot_of(param)
        assert place
        return range_of(*place, values)

    def describe(self) -> list[str]:
        kind = f"{self._prefix} ({type(self._optimizer).__name__})"
        return [f"{name} in group {number} of {kind}" for number, names in enumerate(self._groups) for name in names]

    def collect(self, outlines: list[dict[str, dict[str, Any]]]) -> tuple[dict[str, FlatRange], dict[str, Any]]:
        known = {name: entry for each in outlines for name, entry in each.items()} | self._entries()
        entries = {name: known[name] for name in self._params if name in known}
        counters = self._counters(entries)
        shards: dict[str, FlatRange] = {}
        rest: dict[str, dict] = {name: {} for name in entries}
        per_weight: dict[str, list] = {name: [] for name in entries}
        for name, entry in entries.items():
            param, shape = self._params[name], self._shape_here(name)
            for key, value in entry.items():
                is_tensor = type(value) is Tensor if self._owners else is_plain(value)
                if is_tensor and value.shape == shape and key not in counters:
                    shard = self._shard(param, value.contiguous()) if self._sharded else _whole(value)
                    shards[f"{self._prefix}.{name}.{key}"] = shard
                    per_weight[name].append(key)
                elif self._sharded and key not in counters and any(each.dim() for each in tensors_in(value)):
                    raise RuntimeError(f"the optimizer's {key!r} for {name} can't be resharded. Use zero_stage=0.")
                else:
                    rest[name][key] = value if self._owners else map_tensors(Tensor.clone, value)

        def store(key: str, tensor: Tensor) -> Tensor:
            if (outline := _outline(tensor)).is_meta:
                shards[key] = _whole(tensor)
            return outline

        if self._owners:
            rest = {name: self._map_stored(name, entry, store) for name, entry in rest.items()}
        groups = [
            {key: value for key, value in group.items() if key not in _NOT_SAVED} | {"params": names}
            for group, names in zip(self._optimizer.param_groups, self._groups, strict=True)
        ]
        common = {key: value for key, value in self._state.items() if not isinstance(key, Tensor)}
        self.refuse_partial(common)
        queues = {name: _unpack_queues(entry) for name, entry in rest.items()}
        summary = {"type": type(self._optimizer).__name__, "groups": groups, "state": rest, "per_weight": per_weight}
        return shards, summary | {"common_state": common, "queues": {name: q for name, q in queues.items() if q}}

    def refuse_partial(self, values: dict[Any, Any]) -> None:
        """Refuses tensors that belong to no parameter, if a rank may have only its own share of them."""
        for key, value in values.items() if self._sharded or self._owners else ():
            if any(isinstance(leaf, Tensor) and leaf.numel() > 1 for leaf in compat.tree_leaves(value)):
                raise RuntimeError(f"the optimizer's {key!r} can't be resharded. Use zero_stage=0.")

    def _shape_here(self, name: str) -> torch.Size:
        """The shape that this rank holds of state with one value for each weight."""
        return self._shard(self._params[name]).values.shape if self._sharded else self._params[name].shape

    def _counters(self, entries: dict[str, dict[str, Any]]) -> set[str]:
        """Keys of single numbers. For a single weight, the shape can't tell one from a moment."""
        counters = {"step"}
        for name, entry in entries.items():
            shape = self._shape_here(name)
            numbers = {key: value for key, value in entry.items() if isinstance(value, Tensor) and value.numel() == 1}
            counters |= {key for key, value in numbers.items() if value.shape != shape or self._is_counter(key)}
        return counters

    def _is_counter(self, key: str) -> bool:
        return self._sharded and self._prepared.is_counter(key)

    def read(self, source: Checkpoint, summary: dict[str, Any]) -> None:
        if summary["type"] != (kind := type(self._optimizer).__name__):
            raise RuntimeError(f"the file holds the state of {summary['type']}, not of {kind}. {_TO_LOAD}")
        saved = [group["params"] for group in summary["groups"]]
        if len(saved) != len(self._groups):
            raise RuntimeError(f"the file has {len(saved)} parameter groups, not {len(self._groups)}. {_TO_LOAD}")
        for theirs, ours in zip(saved, self._groups, strict=True):
            if moved := set(theirs) ^ set(ours):
                raise RuntimeError(f"the parameter groups differ from the file's in {listed(moved)}. {_TO_LOAD}")
        self._summary = summary
        self._values = {
            name: {key: self._read_per_weight(source, name, key) for key in keys if self._is_here(name)}
            for name, keys in summary["per_weight"].items()
        }

        def fill(key: str, tensor: Tensor) -> Tensor:
            return torch.empty_like(tensor, device="cpu").copy_(source.read(key)) if tensor.is_meta else tensor

        for name in filter(self._is_here, self._values):
            entry = summary["state"][name]
            if self._sharded and any(each.numel() > 1 for each in tensors_in(entry)):
                raise RuntimeError(f"the optimizer's state for {name} can't be cut into parts. Use zero_stage=0.")
            entry.update(self._map_stored(name, entry, fill))
            for key, length in summary.get("queues", {}).get(name, {}).items():
                entry[key] = collections.deque(entry[key], length)
            for key in entry.keys() - {"step"} if self._prepared and source.weight_dtype(name) in _NARROW else ():
                entry[key] = map_tensors(functools.partial(self._cast, source, name, key), entry[key])

    def _read_per_weight(self, source: Checkpoint, name: str, key: str) -> Tensor:
        param = self._params[name]
        is_counter = param.numel() == 1 and self._is_counter(key)  # a run that had it whole could not tell
        shard = self._shard(param) if self._sharded and not is_counter else None
        return self._cast(source, name, key, source.read(f"{self._prefix}.{name}.{key}", shard))

    def _cast(self, source: Checkpoint, name: str, key: str, value: Tensor) -> Tensor:
        """Casts state that had its weight's dtype to this run's. Any other was the optimizer's choice, and stays."""
        param = self._params[name]
        if not value.is_floating_point() or source.weight_dtype(name) not in (value.dtype, None):
            return value
        if self._prepared and (place := slot_of(param)):
            return value.to(self._prepared.dtype_for(place[1], key, value))
        return value.to(param.dtype)

    def make_masters(self) -> None:
        """Gives a master to each parameter with saved state: it was trained, though it may be frozen now."""
        for name in self._values:
            if place := slot_of(self._params[name]):
                place[0].weights.ensure_master(place[0].layout.slots[place[1]].bucket)

    def restore(self) -> None:
        optimizer, buckets = self._optimizer, set()
        self._state.update(self._summary.get("common_state", {}))
        for group, saved in zip(optimizer.param_groups, self._summary["groups"], strict=True):
            for key in saved.keys() - {"params"}:
                if isinstance(group.get(key), Tensor) and key == "lr":
                    group[key].fill_(saved[key])  # compiled code and schedulers hold this tensor
                else:
                    group[key] = saved[key]
            step_on_device = group.get("fused") or group.get("capturable")
            for name in filter(self._values.__contains__, saved["params"]):
                param, entry = self._params[name], self._summary["state"][name]
                if self._owners:  # take_whole_state() places it, and learns from any entry that there is one
                    optimizer.state[param] = entry | self._values[name] if self._is_here(name) else {"elsewhere": True}
                    continue
                for key, value in entry.items():
                    if key != "step" or step_on_device:
                        entry[key] = map_tensors(operator.methodcaller("to", param.device), value)
                if place := slot_of(param):
                    buckets.add(place[0].layout.slots[place[1]].bucket)
                for key, value in self._values[name].items():
                    entry[key] = value if self._sharded else torch.empty_like(param, dtype=value.dtype).copy_(value)
                optimizer.state[param] = entry
        for bucket in buckets if self._sharded else ():
            assert self._prepared
            self._prepared.relocate(bucket)  # from the host to where the plan keeps it


def _unpack_queues(entry: dict[str, Any]) -> dict[str, int | None]:
    """Makes lists of an entry's deques, which torch doesn't load safely. Returns their greatest lengths."""
    lengths = {key: value.maxlen for key, value in entry.items() if isinstance(value, collections.deque)}
    entry.update({key: list(entry[key]) for key in lengths})
    return lengths


def _plain(value: Any) -> Any:
    """Copies nested dicts. A wrapper's state_dict() may hold its emptied state, which can't be saved as it is."""
    if type(value) not in (dict, collections.defaultdict):
        return value
    return {key: _plain(each) for key, each in value.items() if not isinstance(key, Tensor) or each != {}}


def _outline(tensor: Tensor) -> Tensor:
    """A meta tensor like it, for the summary. A scalar, an empty tensor or an opaque subclass goes there itself."""
    is_stored = type(tensor) is Tensor and tensor.dim() and tensor.numel()
    return torch.empty_like(tensor, device="meta") if is_stored else tensor.detach().to("cpu", copy=True)


def _whole(tensor: Tensor) -> FlatRange:
    """The range that this rank holds: all of its own tensor, and nothing of another rank's, which is on meta."""
    if tensor.is_meta:
        return FlatRange(torch.empty(0, dtype=tensor.dtype, device="cpu"), 0, tensor.shape, range(tensor.dim()))
    return FlatRange.whole(tensor)


@contextlib.contextmanager
def _showing_settings(prepared: Any) -> Iterator[None]:
    """Inside, state_dict() and load_state_dict() are not refused. The caller has put the state aside."""
    prepared.shows_settings = True
    try:
        yield
    finally:
        prepared.shows_settings = False
