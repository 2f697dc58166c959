"""Carries tensors between the ranks that have their parts and the ranks that own them, by uneven all-to-all."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..._zero.state import ModelState
from .owners import Owners, pieces

BySlot = dict[int, Tensor]
Arrival = Callable[[], BySlot]  # waits for a transfer; on CUDA the stream does, not the host


class Route:
    """Carries some slots to their owners and back. The replica's ranks must start the same transfers in one order."""

    def __init__(self, state: ModelState, owners: Owners, slots: Sequence[int]) -> None:
        layout, here = state.layout, state.shard.index
        self._ranks, self._device, self._places = state.in_replica, state.device, layout.slots
        self._is_empty, self._is_fake = not slots, state.ranks.is_fake
        self._dtypes = {slot: layout.buckets[layout.slots[slot].bucket].master_dtype for slot in slots}
        self._dtype = functools.reduce(torch.promote_types, self._dtypes.values(), torch.float32)
        # Both buffers are ordered by the rank at the other end, and then by slot.
        cuts = [(shard, owners.of[slot], slot, size) for slot in slots for shard, size in pieces(layout, slot) if size]
        self._held = sorted((owner, slot, size) for shard, owner, slot, size in cuts if shard == here)
        self._owned = sorted((shard, slot, size) for shard, owner, slot, size in cuts if owner == here)
        self._held_sizes, self._owned_sizes = [0] * layout.shards, [0] * layout.shards
        for sizes, side in ((self._held_sizes, self._held), (self._owned_sizes, self._owned)):
            for rank, _, size in side:
                sizes[rank] += size
        self.held = [slot for _, slot, _ in self._held]  # this rank has a part of these
        self.owned = [slot for slot in slots if owners.of[slot] == here]

    def to_owners(self, part_of: Callable[[int], Tensor], name: str) -> Arrival:
        """Sends this rank's parts. What arrives are the tensors that it owns, laid out like their parameters."""
        arrival = self._send(self._joined(list(map(part_of, self.held))), self._held_sizes, self._owned_sizes, name)

        def wholes() -> BySlot:
            arrived = arrival()
            if len(self.owned) == 1:
                return {self.owned[0]: self._shaped(self.owned[0], arrived)}
            found: dict[int, list[Tensor]] = {slot: [] for slot in self.owned}
            for (_, slot, _), piece in zip(self._owned, _split(arrived, self._owned), strict=True):
                found[slot].append(piece)
            return {slot: self._shaped(slot, self._joined(found[slot])) for slot in self.owned}

        return wholes

    def from_owners(self, wholes: BySlot, name: str) -> Arrival:
        """Sends back the `wholes` that to_owners() brought. What arrives are this rank's parts."""
        rest = {slot: whole.as_strided((whole.numel(),), (1,)) for slot, whole in wholes.items()}
        if len(self.owned) == 1:
            sent = rest[self.owned[0]].to(self._dtype)
        else:
            cut = []
            for _, slot, size in self._owned:
                piece, rest[slot] = rest[slot].tensor_split([size])
                cut.append(piece)
            sent = self._joined(cut)
        arrival = self._send(sent, self._owned_sizes, self._held_sizes, name)
        return lambda: dict(zip(self.held, map(self._cast, self.held, _split(arrival(), self._held)), strict=True))

    def _send(self, sent: Tensor, sent_sizes: list[int], sizes: list[int], name: str) -> Callable[[], Tensor]:
        if self._is_empty or len(sizes) == 1:
            return lambda: sent
        arriving = sent.new_empty(sum(sizes))
        if self._is_fake:  # its all-to-all refuses an empty input, and repeats a short one with a kernel each time
            return lambda: arriving.normal_(std=0.01)
        transfer = self._ranks.all_to_all(arriving, sent, sizes, sent_sizes, name)

        def arrival() -> Tensor:
            transfer.wait()
            return arriving

        return arrival

    def _joined(self, parts: list[Tensor]) -> Tensor:
        joined = torch.empty(sum(map(len, parts)), dtype=self._dtype, device=self._device)
        return torch.cat(parts, out=joined) if parts else joined

    def _cast(self, slot: int, flat: Tensor) -> Tensor:
        dtype = self._dtypes[slot]
        return flat if flat.dtype == dtype else (flat if dtype.is_complex else flat.real).to(dtype, copy=True)

    def _shaped(self, slot: int, flat: Tensor) -> Tensor:
        spec = self._places[slot].spec
        return self._cast(slot, flat).as_strided(spec.size, spec.stride)


def _split(flat: Tensor, side: list[tuple[int, int, int]]) -> Sequence[Tensor]:
    return flat.split_with_sizes([size for _, _, size in side])
