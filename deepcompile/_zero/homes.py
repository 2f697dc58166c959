"""Keeps plain parameters in their slots, at stages 0 to 2.

A parameter whose memory the user also holds, as through an earlier state_dict(), must not leave that memory. It stays
*away* from its slot: its values are copied in before an update, and out after it.
"""

import weakref
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from .._torch import compat, ops
from .layout import Layout
from .overlap import refuse_overlap


class Homes:
    def __init__(self, params: list[nn.Parameter], layout: Layout, flats: list[Tensor]) -> None:
        self._params, self._layout, self._flats = params, layout, flats
        self._away: set[int] = set()  # slots
        self._storages: weakref.WeakValueDictionary[int, torch.UntypedStorage] = weakref.WeakValueDictionary()
        self._last_places: list[Any] = []

    def is_home(self, slot: int) -> bool:
        """Whether the parameter's values are its slot's. Assigning to its .data takes it elsewhere."""
        param, spec = self._params[slot], self._layout.slots[slot].spec
        if param.data_ptr() == self._address(slot) and param.stride() == spec.stride:
            return True
        if not self._fits(slot):
            raise RuntimeError(
                f"{spec.name} changed its shape, dtype or device after prepare(). Make that change before it, "
                "or through its param_dtype= and device=."
            )
        return False

    def move_in(self, slots: Iterable[int]) -> None:
        """Gives the parameters their slots' values, and where nothing else holds their memory, their slots' too."""
        params = {slot: self._params[slot] for slot in slots}
        holders = Counter(param.untyped_storage() for param in params.values())
        held = {each for each, count in holders.items() if compat.tensors_on(each) > count or _is_shared(each)}
        away = {slot for slot, param in params.items() if param.untyped_storage() in held and self._fits(slot)}
        for slot in params.keys() - away:
            params[slot].data = self._view(slot)
            self._storages[slot] = params[slot].untyped_storage()
        self._away = self._away - params.keys() | away
        self.copy_out(away)

    def copy_in(self) -> None:
        """Makes the buckets hold the parameters' values. Call it before an update."""
        if not self._away and self._places() == self._last_places:
            return
        slots = [slot for slot in range(len(self._params)) if not self.is_home(slot)]
        if slots and self._places() != self._last_places:
            trained = [(place.name, p) for place, p in zip(self._layout.slots, self._params, strict=True)]
            refuse_overlap([each for each in trained if each[1].requires_grad], set(map(id, self._params)))
        for slot in slots:  # whoever still holds what the parameter has left keeps those values
            if (left := self._storages.pop(slot, None)) is not None and left.data_ptr() == self._address(slot):
                ops.load().move_to_copy(left)
        for slot in slots:
            self._view(slot).copy_(self._params[slot].detach())
        self._away = set()
        self.move_in(slots)
        self._last_places = self._places()

    def copy_out(self, slots: Iterable[int]) -> None:
        """Gives the parameters that are away their slots' values. Call it after an update of these slots."""
        for slot in self._away.intersection(slots) if self._away else ():
            self._params[slot].data.copy_(self._view(slot))

    def _view(self, slot: int) -> Tensor:
        place = self._layout.slots[slot]
        return place.view(self._flats[place.bucket])

    def _address(self, slot: int) -> int:
        """Torch gives zero for an empty tensor."""
        place = self._layout.slots[slot]
        flat = self._flats[place.bucket]
        return flat.data_ptr() + place.offset * flat.itemsize if place.spec.numel else 0

    def _fits(self, slot: int) -> bool:
        param, place = self._params[slot], self._layout.slots[slot]
        flat = self._flats[place.bucket]
        return (param.shape, param.dtype, param.device) == (place.spec.size, flat.dtype, flat.device)

    def _places(self) -> list[Any]:
        return [*map(Tensor.data_ptr, self._params), *map(Tensor.stride, self._params)]


def _is_shared(storage: torch.UntypedStorage) -> bool:
    """Whether other processes may hold it."""
    return storage.device.type == "cpu" and storage.is_shared()
