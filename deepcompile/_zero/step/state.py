"""Where an optimizer's state lives. optimizer.state[param] holds this rank's part, or the whole at stage 0."""

import weakref
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..._torch import compat
from ..state import ModelState
from .optimizers import tables_of

MASTER = "master weights"
_COUNTERS = ("step", "eta", "mu", "mu_product")  # the keys under which torch's optimizers keep one number
Flats = dict[str, Tensor]  # by key in optimizer.state
Work = dict[int, list[tuple[int, int]]]  # by bucket: the slots to update, each with its parameter group


class OptimizerState:
    holds_parts = True  # whether the state of each parameter is cut as its weight is

    def __init__(self, optimizer: Optimizer, state: ModelState) -> None:
        self._optimizer, self.state, self.placement = weakref.ref(optimizer), state, state.weights.placement
        self.shows_settings = False  # whether state_dict() may run, because the caller has put the state aside
        # By bucket: the state tensors of its slots, joined. A kernel or a move needs them so.
        self.flats: dict[int, Flats] = {}
        # By slot and key: the state tensor that was put into a joined one, and its address there.
        self._members: dict[tuple[int, str], tuple[Tensor, int]] = {}
        self.take_whole_state()
        state.optimizers.add(self)

    def has_state(self) -> bool:
        return any(any(table.values()) for table in tables_of(self.optimizer))

    def check_closure(self) -> None:
        """Raises if step(closure) would do more than call the closure first."""

    def more_methods(self) -> dict[str, Callable[..., Any]]:
        """Those to put on the optimizer, besides the ones in methods.py."""
        return {}

    def take_whole_state(self) -> None:
        """Keeps this rank's parts of state that has the parameters' own shapes."""
        for param, entry in [item for entries in tables_of(self.optimizer) for item in entries.items()]:
            if (slot := self.state.slot_of.get(id(param))) is not None:
                entry.update({key: self._shard_state(slot, key, entry[key]) for key in entry if key != "step"})

    @property
    def optimizer(self) -> Optimizer:
        return cast(Optimizer, self._optimizer())  # it owns this object, so it is alive

    def dtype_for(self, slot: int, key: str, value: Tensor) -> torch.dtype:
        """The dtype for a state tensor that was made for other weights: that of the masters."""
        bucket = self.state.layout.buckets[self.state.layout.slots[slot].bucket]
        return bucket.master_dtype if value.is_floating_point() else value.dtype

    def is_counter(self, key: str) -> bool:
        """Whether the optimizer keeps one number under this key, which the shape can't tell beside a single weight."""
        return key in _COUNTERS

    def move_step_counts(self, optimizer: Optimizer) -> None:
        """Puts the counts on the device for the groups whose kernels want them there."""
        for group in (group for group in optimizer.param_groups if group.get("fused") or group.get("capturable")):
            for entry in filter(None, map(optimizer.state.get, group["params"])):
                if isinstance(entry.get("step"), Tensor) and entry["step"].device != self.state.device:
                    entry["step"] = entry["step"].to(self.state.device)

    def _shard_state(self, slot: int, key: str, value: Any) -> Any:
        state, place = self.state, self.state.layout.slots[slot]
        if not isinstance(value, Tensor) or value.shape != place.spec.size:
            return value
        if value.numel() == 1 and self.is_counter(key):
            return value
        if value.is_meta:  # Adagrad fills its sums when it is built
            initial = self.optimizer.defaults.get("initial_accumulator_value", 0)
            value = torch.full_like(value, initial, device=state.device)
        value = state.shard.of_param(slot, value) if state.config.shards_state else value
        return value.to(state.device, self.dtype_for(slot, key, value), copy=True)

    def piece(self, slot: int, shard: Tensor) -> Tensor:
        """What the optimizer sees of a slot: this rank's part, or the true shape at stage 0."""
        state = self.state
        return shard[state.shard.parts[slot]] if state.config.shards_state else state.layout.slots[slot].view(shard)

    def relocate(self, bucket: int) -> None:
        """Moves the bucket's state to where the plan now has it."""
        self.rebind(bucket, {key: self.placement.place(flat, bucket) for key, flat in self.joined(bucket).items()})

    def _entries(self, bucket: int) -> Iterator[tuple[int, dict[str, Any]]]:
        for slot in self.state.layout.buckets[bucket].slots:
            if entry := self.optimizer.state.get(self.state.params[slot]):
                yield slot, entry

    def joined(self, bucket: int, device: torch.device | None = None) -> Flats:
        """The bucket's master and state as flat tensors, taking in whatever the optimizer has made anew."""
        flats = self.flats.setdefault(bucket, {})
        for slot, entry in self._entries(bucket):
            for key, value in entry.items():
                if key == "step" or self.is_joined(slot, key, value):
                    continue
                if isinstance(value, Tensor) and self.is_per_weight(slot, key, value):
                    if key not in flats:
                        flat = value.new_zeros(self.state.layout.shard_numel(bucket))
                        flats[key] = flat.to(device) if device else self.placement.place(flat, bucket)
                    entry[key] = self.join(slot, key, value, self.piece(slot, flats[key]))
        return flats | ({MASTER: self.state.weights.masters[bucket]} if bucket in self.state.weights.masters else {})

    def is_joined(self, slot: int, key: str, value: Any) -> bool:
        """Whether the tensor still lies in a joined one. The user may have replaced it, or assigned to its .data."""
        member, address = self._members.get((slot, key), (None, 0))
        return member is not None and value is member and member.data_ptr() == address

    def join(self, slot: int, key: str, value: Tensor, target: Tensor) -> Tensor:
        """Moves a state tensor into `target`. The one that was there keeps its values, for whoever still holds it."""
        earlier, _ = self._members.get((slot, key), (target, 0))
        if self.is_joined(slot, key, earlier):
            earlier.data = earlier.clone()
        return self._point(slot, key, value, target.copy_(value))

    def _point(self, slot: int, key: str, value: Tensor, target: Tensor) -> Tensor:
        """A state tensor over `target`'s memory: the same object where that can be, so that references follow."""
        is_plain = type(value) is Tensor and value.dtype == target.dtype and not value.is_inference()
        if is_plain and compat.view_base(value) is None:  # a view would keep its old memory alive
            value.data = target
        else:
            value = target.data
        self._members[slot, key] = value, value.data_ptr()
        return value

    def is_per_weight(self, slot: int, key: str, value: Tensor) -> bool:
        """Whether a state tensor has an element for each weight, unlike a counter."""
        state, part = self.state, self.state.shard.parts[slot]
        shape = (part.stop - part.start,) if state.config.shards_state else state.layout.slots[slot].spec.size
        return value.shape == shape and key != "step"

    def rebind(self, bucket: int, flats: Flats) -> None:
        """Makes these tensors the bucket's master and joined state."""
        self.flats[bucket] = {key: flat for key, flat in flats.items() if key != MASTER}
        if MASTER in flats:
            self.state.weights.masters[bucket] = flats[MASTER]
        for slot, entry in self._entries(bucket):
            for key in entry.keys() & flats.keys():
                if self.is_joined(slot, key, entry[key]):
                    entry[key] = self._point(slot, key, entry[key], self.piece(slot, flats[key]))

    def start_at_zero(self, slot: int, key: str) -> Tensor:
        """A new fp32 state tensor, made in the joined one at once."""
        bucket = self.state.layout.slots[slot].bucket
        flats = self.flats.setdefault(bucket, {})
        if key not in flats:
            flats[key] = torch.zeros_like(self.state.weights.shard(bucket), dtype=torch.float32)
        return self.join(slot, key, flats[key].new_zeros(()), self.piece(slot, flats[key]))
