"""Where an optimizer's state lives. optimizer.state[param] holds this rank's part, or the whole at stage 0."""

import functools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._base import compat
from .._model.state import ModelState
from .anatomy import states_of
from .offload import Flats, Offload
from .probe import made_state

MASTER = "master weights"
Work = list[tuple[int, int]]  # the slots of one bucket that have gradients, each with its parameter group


class OptimizerState:
    def __init__(self, optimizer: Optimizer, state: ModelState, offload: Offload) -> None:
        self._optimizer, self.state, self.offload = weakref.ref(optimizer), state, offload
        # By bucket: the state tensors of its slots, joined. Only the kernel and the offload need them so.
        self.flats: dict[int, Flats] = {}
        # By slot and key: the state tensor that was put into a joined one, and its address there.
        self._members: dict[tuple[int, str], tuple[Tensor, int]] = {}
        self.take_whole_state()

    def take_whole_state(self) -> None:
        """Keeps this rank's parts of state that has the parameters' own shapes."""
        for param, entry in [item for entries in states_of(self.optimizer) for item in entries.items()]:
            if (slot := self.state.slot_of.get(id(param))) is not None:
                entry.update({key: self._shard_state(slot, key, entry[key]) for key in entry if key != "step"})

    @property
    def optimizer(self) -> Optimizer:
        optimizer = self._optimizer()
        assert optimizer is not None  # it owns this object
        return optimizer

    def dtype_for(self, slot: int, key: str, value: Tensor) -> torch.dtype:
        """State that was made for other weights follows the masters, unless its dtype is the optimizer's choice."""
        master = self.state.layout.buckets[self.state.layout.slots[slot].bucket].master_dtype
        if not value.is_floating_point() or value.dtype == master:
            return value.dtype
        is_chosen = value.dtype != torch.float32 and any(each[:2] == (key, value.dtype) for each in self._made_state)
        return value.dtype if is_chosen else master

    def is_counter(self, key: str) -> bool:
        """Whether the optimizer keeps one number under this key, which the shape can't tell beside a single weight."""
        return key == "step" or any(each[::2] == (key, True) for each in self._made_state)

    @functools.cached_property
    def _made_state(self) -> set[tuple[str, torch.dtype, bool]]:
        return made_state(self.optimizer, self.state.device)

    def _shard_state(self, slot: int, key: str, value: Any) -> Any:
        state, place = self.state, self.state.layout.slots[slot]
        if not isinstance(value, Tensor) or value.shape != place.spec.size:
            return value
        if value.numel() == 1 and self.is_counter(key):
            return value
        if value.is_meta:  # Adagrad fills its sums when it is built
            value = torch.full_like(
                value, self.optimizer.defaults.get("initial_accumulator_value", 0), device=state.device
            )
        value = value if not state.config.shards_state else state.shard.of_param(slot, value)
        return value.to(state.device, self.dtype_for(slot, key, value), copy=True)

    def piece(self, slot: int, shard: Tensor) -> Tensor:
        """What the optimizer sees of a slot: this rank's part, or the true shape at stage 0."""
        return (
            self.state.layout.slots[slot].view(shard)
            if not self.state.config.shards_state
            else shard[self.state.shard.parts[slot]]
        )

    def relocate(self, bucket: int) -> None:
        """Moves the bucket's state to where the plan now has it."""
        self.rebind(bucket, {key: self.offload.place(flat, bucket) for key, flat in self.joined(bucket).items()})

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
                        flats[key] = flat.to(device) if device else self.offload.place(flat, bucket)
                    entry[key] = self.join(slot, key, value, self.piece(slot, flats[key]))
        return flats | ({MASTER: self.state.weights.masters[bucket]} if bucket in self.state.weights.masters else {})

    def is_joined(self, slot: int, key: str, value: Any) -> bool:
        """False once the user has put another tensor in its place, or assigned to its .data."""
        member, address = self._members.get((slot, key), (None, 0))
        return member is not None and value is member and member.data_ptr() == address

    def join(self, slot: int, key: str, value: Tensor, target: Tensor) -> Tensor:
        """Moves a state tensor into `target`. The one that was there keeps its values, for whoever still holds it."""
        earlier, _ = self._members.get((slot, key), (target, 0))
        if self.is_joined(slot, key, earlier):
            earlier.data = earlier.clone()
        return self._point(slot, key, value, target.copy_(value))

    def _point(self, slot: int, key: str, value: Tensor, target: Tensor) -> Tensor:
        """The same object over the new memory where that can be, so that references to it follow."""
        is_plain = type(value) is Tensor and value.dtype == target.dtype and not value.is_inference()
        if is_plain and compat.view_base(value) is None:  # a view would keep its old memory alive
            value.data = target
        else:
            value = target.data
        self._members[slot, key] = value, value.data_ptr()
        return value

    def is_per_weight(self, slot: int, key: str, value: Tensor) -> bool:
        """As opposed to a counter, which is the same on all ranks."""
        part = self.state.shard.parts[slot]
        shape = (
            self.state.layout.slots[slot].spec.size if not self.state.config.shards_state else (part.stop - part.start,)
        )
        return value.shape == shape and key != "step"

    def rebind(self, bucket: int, flats: Flats) -> None:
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
