"""Offloads the state that an owner keeps."""

import itertools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..._zero.step.state import Flats
from ..offload.optimizer_state import Offload
from .entries import replace_tensors, tensors_in


class Parking:
    """Offloads entries of optimizer.state tensor by tensor, whatever their shapes, and wherever they lie in those."""

    def __init__(self, offload: Offload) -> None:
        self._offload = offload
        self._on_host: dict[int, list[Tensor]] = {}  # by slot; reused from step to step

    def fetch(self, entries: dict[int, list[dict[str, Any]]]) -> Callable[[], None]:
        """Starts the copies to the device. The function that it returns puts them into the entries."""
        parked = {id(each) for slot in entries for each in self._on_host.get(slot, ())}
        on_host = {str(id(each)): each for each in tensors_in(entries) if id(each) in parked}
        fetched = self._offload.fetch(on_host)
        return lambda: _replace(entries, self._offload.arrive(fetched))

    def leave(self, entries: dict[int, list[dict[str, Any]]]) -> None:
        """Starts the copies to the host."""
        staged, on_host = {}, {}
        for slot, entry in entries.items():
            spare, self._on_host[slot] = self._on_host.get(slot, []), []
            for tensor in tensors_in(entry):
                is_bulk = type(tensor) is Tensor and tensor.dim() and tensor.device.type == self._offload.device.type
                if is_bulk and (key := str(id(tensor))) not in staged:
                    fits = spare and _form(spare[0]) == _form(tensor)
                    staged[key], on_host[key] = tensor, spare.pop(0) if fits else self._offload.empty_on_host(tensor)
                    self._on_host[slot].append(on_host[key])
        self._offload.send_back(staged, on_host)
        _replace(entries, on_host)

    def forget(self, slot: int) -> None:
        self._on_host.pop(slot, None)


def _form(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype


def _replace(entries: dict[int, list[dict[str, Any]]], by_id: Flats) -> None:
    for entry in itertools.chain(*entries.values()):
        replace_tensors(lambda each: by_id.get(str(id(each)), each), entry)
