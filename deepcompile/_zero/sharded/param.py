"""A stage-3 parameter. Its inner tensor is only a handle, so that every layer compiles to the same graph."""

import contextlib
import functools
import re
from collections.abc import Iterator
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ... import _hooks
from ..._torch import compat
from ..._torch.ops import dc
from ..registry import locate
from ..state import ModelState
from .tensor import Geometry, ShardedTensor, aten

_RNN_WEIGHT = re.compile(r"(.*\.)?(weight|bias)_(ih|hh|hr)_l\d+(_reverse)?")
_edits_since_first_cast: Any = WeakIdKeyDictionary()  # by handle; counts those that changed this rank's part


class ShardedParam(ShardedTensor):
    @classmethod
    def for_slot(cls, state: ModelState, slot: int) -> "ShardedParam":
        spec = state.layout.slots[slot].spec
        form = Geometry(spec.size, spec.stride, 0, spec.dtype)
        # nn.LSTM and cuDNN look at their weights' addresses, to see whether they can skip a copy. They read none.
        is_for_cudnn = state.device.type == "cuda" and _RNN_WEIGHT.fullmatch(spec.name)
        return cls.wrap(state.handles[slot], form, form, guard=not is_for_cudnn)

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        if self.token is not None:
            self._check_current()  # a compiled graph sees only the handle
        return ["handle"], self._context

    @functools.cached_property
    def _context(self) -> tuple[Any, ...]:
        """What tells this tensor from others to the compiler, which asks for it at each call of a graph."""
        return tuple(self.form), tuple(self.geometry)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], context: Any, size: Any, stride: Any) -> "ShardedParam":
        return ShardedParam.wrap(inner["handle"], Geometry(*context[0]), Geometry(*context[1]))

    def _stable_hash_for_caching(self) -> str:
        return repr((self.form, self.geometry, self.device, self.requires_grad))

    def __reduce_ex__(self, protocol: Any) -> Any:
        if compat.is_fake(self.handle):  # torch 2.11 pickles a graph's inputs for its cache key
            return str, (self._stable_hash_for_caching(),)
        return super().__reduce_ex__(protocol)

    def _held(self) -> Tensor | None:
        """The whole parameter, inside gathered()."""
        state, slot = locate(self.handle)
        place = state.layout.slots[slot]
        bucket = state.runtime.bucket(place.bucket)
        return place.view(bucket.whole) if bucket.holds else None

    def view_of_slot(self, geometry: Geometry) -> Self:
        view = super().view_of_slot(geometry)
        if self.token is None and isinstance(self, torch.nn.Parameter) and not compat.is_fake(self.handle):
            state, slot = locate(self.handle)
            view.token = "assignments", state.weights.assignments[slot]
        return view

    def assign(self, value: Tensor) -> None:
        state, slot = locate(self.handle)
        if self is not state.params[slot]:
            raise RuntimeError(
                f"this tensor is a view of {state.layout.slots[slot].name}, so at stage 3 its .data can't be set. "
                "Use copy_() to edit the parameter, or take a clone() to leave it alone."
            )
        if isinstance(value, ShardedParam) and value.handle is self.handle and value.geometry == self.geometry:
            return value._check_current()  # the same memory, as in `p.data = p.data.clamp_(0)`
        if not state.prepared and (value.shape, value.device) == (self.shape, self.device):
            self.data.copy_(value.detach())  # an initialiser can't know param_dtype
        else:
            super().assign(value)
        state.weights.assignments[slot] += 1

    def _cast_token(self) -> tuple[str, int, int]:
        return "cast", locate(self.handle)[0].steps, _edits_since_first_cast.get(self.handle, 0)

    def _check_current(self) -> None:
        """Refuses a cast or view from before the parameter changed. In eager that would have kept the old values."""
        if self.token is not None:
            state, slot = locate(self.handle)
            if self.token not in (self._cast_token(), ("assignments", state.weights.assignments[slot])):
                raise RuntimeError(
                    f"this tensor stands for values of {state.layout.slots[slot].name} that have been "
                    "replaced since. To keep a stage-3 parameter's values, clone() it."
                )

    @contextlib.contextmanager
    def reading(self) -> Iterator[Tensor]:
        size, stride, _, dtype = self.form
        if compat.is_fake(self.handle):
            whole = dc.read_param(self.handle, size, stride, dtype)
            yield whole if dtype == self.dtype else whole.to(self.dtype)  # even an idle cast is slow to trace
            return
        self._check_current()
        whole = dc.allgather_param(self.handle, size, stride, dtype)
        try:
            yield dc.wait_allgather(whole, self.handle).to(self.dtype)
        finally:
            dc.release_param(whole, self.handle)

    @contextlib.contextmanager
    def editing(self, overwrite: bool, rounded: bool) -> Iterator[Tensor]:
        if compat.is_fake(self.handle) or self.dtype != self.form.dtype:
            raise RuntimeError(
                "compiled code can't change a stage-3 parameter in place, and no code can change a cast "
                "of one. Make the edit outside torch.compile, on the parameter or on a clone()."
            )
        self._check_current()
        if (held := self._held()) is not None:
            yield held
            return
        state, slot = locate(self.handle)
        place = state.layout.slots[slot]
        precise = state.weights.precise_shard(place.bucket)
        keeps_master = rounded and precise.dtype != self.dtype
        has_casts = self.handle in _edits_since_first_cast
        before = precise[state.shard.parts[slot]].clone() if keeps_master or has_casts else precise
        if overwrite:
            whole = self.form.empty(self.device, precise.dtype)
        else:
            whole = place.view(state.gather(precise, place.bucket, f"an edit of {place.name}"))
        yield whole
        part = state.shard.of_param(slot, whole)
        if keeps_master:  # a value that was only read and written back keeps its master
            part = torch.where(before.to(self.dtype) == part, before, part)
        if has_casts and not torch.equal(before, part):
            _edits_since_first_cast[self.handle] += 1
        state.weights.write_part(slot, part)
        state.runtime.wait_allgather(place.bucket)
        if (gathered := state.runtime.bucket(place.bucket).whole) is not None:
            place.view(gathered).copy_(whole)

    def run_without_gather(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if args[0] is not self:
            return NotImplemented
        if not compat.is_fake(self.handle):
            if op is aten.detach.default and self.dtype == self.form.dtype and (held := self._held()) is not None:
                return self.geometry.of(held)  # so that state_dict() and .data give plain tensors
            if op in (aten.copy_.default, aten.zeros_like.default) and (saver := _hooks.saver()):
                return saver.run_without_whole(self, op, args, kwargs)
            if op is aten._to_copy.default and self._is_autocast(kwargs):
                # Autograd saves this cast for backward. Left lazy, it is gathered again there.
                cast = self.geometry._replace(dtype=kwargs["dtype"])
                _edits_since_first_cast.setdefault(self.handle, 0)
                return self.wrap(self.handle, self.form, cast, self._cast_token())
        return super().run_without_gather(op, args, kwargs)

    def _is_autocast(self, kwargs: dict[str, Any]) -> bool:
        to_low_precision = kwargs == {"dtype": torch.get_autocast_dtype(self.device.type)}
        is_weight = isinstance(self, torch.nn.Parameter) and self.dtype != kwargs.get("dtype")
        return to_low_precision and is_weight and torch.is_grad_enabled()
