"""Which shard updates each tensor of an optimizer that gets them whole, and when. Pure arithmetic on a layout.

A tensor's *owner* keeps its optimizer state. The updates go in *rounds*: in each, every owner gets a few tensors.
"""

import functools
import heapq
import statistics
from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator

from ..._zero.layout import Layout, Spec

_PASSES = 512  # an update's passes over memory, as the side of a matrix whose products would take as long
_TEMPORARIES = 3  # tensors that a step is assumed to make, for each that it updates


def cost(spec: Spec) -> int:
    """Estimates an update's work, as if it multiplied the matrix by its transpose, as Muon's and Shampoo's do."""
    side = min(spec.size[0], spec.numel // spec.size[0]) if spec.size and spec.numel else 0
    return spec.numel * (side + _PASSES)


def pieces(layout: Layout, slot: int) -> Iterator[tuple[int, int]]:
    """The shards that have a part of the slot, each with its length."""
    place = layout.slots[slot]
    length, start, stop = layout.shard_numel(place.bucket), place.offset, place.offset + place.spec.numel
    for shard in range(start // length, -(-stop // length)):
        yield shard, min(stop, (shard + 1) * length) - max(start, shard * length)


class Owners:
    """Deals out the `slots` that one optimizer trains. It keeps `state_size` elements of state for each weight."""

    def __init__(self, layout: Layout, slots: Collection[int], state_size: float, at_once: bool = False) -> None:
        self.layout, self.slots, self.state_size, self.at_once = layout, sorted(slots), state_size, at_once
        self._costs = [cost(slot.spec) for slot in layout.slots]
        loads = [(0, shard) for shard in range(layout.shards)]
        chosen = self._assign(self.slots, loads)
        # Shard n is the busiest owner of optimizer n, so that several optimizers don't burden the same one.
        number = max((layout.slots[slot].spec.optimizer for slot in slots), default=0)
        shift = max(number, 0) - max(loads)[1]
        chosen |= self._assign(set(range(len(layout.slots))) - set(slots), loads)  # they may be trained later
        self.of = [(chosen[slot] + shift) % layout.shards for slot in range(len(layout.slots))]

    def _costliest_first(self, slots: Iterable[int]) -> list[int]:
        return sorted(slots, key=lambda slot: (-self._costs[slot], slot))

    def _assign(self, slots: Iterable[int], loads: list[tuple[int, int]]) -> dict[int, int]:
        chosen = {}
        for slot in self._costliest_first(slots):
            load, chosen[slot] = loads[0]
            heapq.heapreplace(loads, (load + self._costs[slot], chosen[slot]))
        return chosen

    def rounds(self, slots: Collection[int]) -> list[list[int]]:
        """Cuts the slots into rounds. Each owner starts with its costliest, and gets about as much as the others."""
        if self.at_once or not slots:
            return [sorted(slots)]
        numel = {slot: self.layout.slots[slot].spec.numel for slot in slots}
        bucket = statistics.median_high(self.layout.buckets[self.layout.slots[slot].bucket].numel for slot in slots)
        queues: dict[int, deque[int]] = {}
        for slot in self._costliest_first(slots):
            queues.setdefault(self.of[slot], deque()).append(slot)
        rounds: list[list[int]] = []
        while waiting := [queue for queue in queues.values() if queue]:
            # Small rounds cost host time, and large ones memory. A larger tensor goes alone.
            share = min(max(bucket // 4, *(numel[queue[0]] for queue in waiting)), bucket)
            rounds.append([])
            for queue in waiting:
                filled = 0
                while queue and (not filled or filled + numel[queue[0]] <= share):
                    filled += numel[queue[0]]
                    rounds[-1].append(queue.popleft())
        return rounds

    def state_bytes(self, offloaded: Collection[int] = ()) -> int:
        """The state on the device of the owner that has most."""
        resident = (slot for slot in self.slots if self.layout.slots[slot].bucket not in offloaded)
        return int(self.state_size * max(self._owned_bytes(resident).values(), default=0))

    def workspace_bytes(self, offloaded: Collection[int] = ()) -> int:
        in_transit, staged = self._workspace
        is_staged = any(self.layout.slots[slot].bucket in offloaded for slot in self.slots)
        return in_transit + is_staged * staged

    def sent_bytes(self) -> int:
        """What the average rank sends in a step: gradients and weights go to the owner, and weights come back."""
        away = (
            length * self._itemsize(slot)
            for slot in self.slots
            for shard, length in pieces(self.layout, slot)
            if shard != self.of[slot]
        )
        return 3 * sum(away) // self.layout.shards

    @functools.cached_property
    def _workspace(self) -> tuple[int, int]:
        """The bytes in transit, and staged for offload, while a round is updated between its two neighbours."""
        rounds = [[], *self.rounds(self.slots), []]
        owned, held = list(map(self._owned_bytes, rounds)), list(map(self._held_bytes, rounds))
        in_transit = staged = 0
        for now in range(1, len(rounds) - 1):
            for shard in range(self.layout.shards):
                wholes, parts = (sum(each[shard] for each in sizes[now - 1 : now + 2]) for sizes in (owned, held))
                in_transit = max(in_transit, 2 * (wholes + parts) + _TEMPORARIES * owned[now][shard])
                staged = max(staged, int(self.state_size * wholes) + parts)
        return in_transit, staged

    def _itemsize(self, slot: int) -> int:
        return self.layout.buckets[self.layout.slots[slot].bucket].master_dtype.itemsize

    def _owned_bytes(self, slots: Iterable[int]) -> Counter[int]:
        sizes = Counter[int]()
        for slot in slots:
            sizes[self.of[slot]] += self.layout.slots[slot].spec.numel * self._itemsize(slot)
        return sizes

    def _held_bytes(self, slots: Iterable[int]) -> Counter[int]:
        sizes = Counter[int]()
        for slot in slots:
            sizes.update({shard: length * self._itemsize(slot) for shard, length in pieces(self.layout, slot)})
        return sizes
