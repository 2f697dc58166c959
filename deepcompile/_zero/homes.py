"""Who else holds a parameter's memory. Keeps plain parameters in their slots, and refuses those that overlap.

A parameter whose memory the user also holds, as through an earlier state_dict(), must not leave that memory. It stays
*away* from its slot: its values are copied in before an update, and out after it. Memory that it shares with another
tensor of the model is a tie, which separate slots would cut.
"""

import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from .._torch import compat, ops
from .layout import Layout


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
        held = {each for each, count in holders.items() if compat.tensors_on(each) > count}
        held |= {each for each in holders if each.device.type == "cpu" and each.is_shared()}  # by other processes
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


class _Span(NamedTuple):
    name: str
    tensor: Tensor
    begin: int  # addresses
    end: int


def check_no_overlap(model: nn.Module) -> None:
    refuse_overlap(_tensors(model), params=set(map(id, model.parameters())))


def refuse_overlap(tensors: Iterable[tuple[str, Tensor]], params: set[int]) -> None:
    """Raises if two of these named tensors share a byte, and one of them has its id in `params`."""
    by_memory: dict[object, list[_Span]] = {}
    for tensor, name in {tensor: name for name, tensor in tensors if tensor.numel()}.items():
        storage = tensor.untyped_storage()
        begin = storage.data_ptr() + int(tensor.storage_offset()) * tensor.itemsize
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        span = _Span(name, tensor, begin, begin + (last + 1) * tensor.itemsize)
        by_memory.setdefault(tensor.device if storage.data_ptr() else storage, []).append(span)  # meta has no address
    for spans in by_memory.values():
        open_spans: list[_Span] = []
        for span in sorted(spans, key=lambda span: span.begin):
            open_spans = [other for other in open_spans if other.end > span.begin]
            for other in open_spans:
                if params & {id(span.tensor), id(other.tensor)} and _share_a_byte(other, span):
                    raise ValueError(
                        f"{span.name} and {other.name} are on the same memory, and would be trained apart. To tie "
                        "them, keep one parameter and take any view of it in forward(). Otherwise clone() one of them."
                    )
            open_spans.append(span)


def _tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for prefix, module in model.named_modules():
        attributes = dict(vars(module))
        members = attributes.pop("_parameters") | attributes.pop("_buffers")
        # spectral_norm's hook makes `weight` afresh from `weight_orig` before each forward.
        for name, value in ({k: v for k, v in attributes.items() if f"{k}_orig" not in members} | members).items():
            for leaf in compat.tree_leaves(value):
                is_plain = isinstance(leaf, Tensor) and type(leaf).__torch_dispatch__ is Tensor.__torch_dispatch__
                if is_plain and leaf.layout == torch.strided and not (leaf.is_nested or is_lazy(leaf)):
                    yield f"{prefix}.{name}".lstrip("."), leaf


def _share_a_byte(first: _Span, second: _Span) -> bool:
    """Ranges may cross with no element in common, as those of a matrix's columns do."""
    if all(compat.is_non_overlapping_and_dense_or_false(span.tensor) for span in (first, second)):
        return True
    marks = torch.zeros(max(first.end, second.end) - first.begin, dtype=torch.bool, device="cpu")

    def bytes_of(span: _Span) -> Tensor:
        width = span.tensor.itemsize
        strides = [stride * width for stride in span.tensor.stride()]
        return marks.as_strided((*span.tensor.shape, width), (*strides, 1), span.begin - first.begin)

    bytes_of(first).fill_(True)
    return bool(bytes_of(second).any())
