"""A tensor of the true shape whose elements are spread over the ranks.

Views of it stay sharded. Any other operator gathers it, runs on the whole, and writes an edit back.
Subclasses say how to read and write, and which operators need no gather.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from ..._torch import compat
from .storage import UNCOPYABLE, AbsentStorage, forbid_memory_access, refuse_memory_access

aten = torch.ops.aten
_OVERWRITES = (aten.copy_, aten.fill_, aten.zero_, aten.normal_, aten.uniform_)
_UNDECLARED_VIEWS = (aten.unsafe_split, aten.unsafe_split_with_sizes)
# Views that change what the elements mean, each as a function of the whole slot, flat.
_REINTERPRETATIONS: dict[Any, Callable[[Tensor], Tensor]] = {
    aten._conj.default: torch.conj_physical,
    aten._neg_view.default: torch.neg,
    aten.view_as_real.default: lambda flat: torch.view_as_real(flat).flatten(),
    aten.view_as_complex.default: lambda flat: torch.view_as_complex(flat[: len(flat) // 2 * 2].view(-1, 2)),
}


class Geometry(NamedTuple):
    size: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    def of(self, whole: Tensor) -> Tensor:
        return whole.as_strided(self.size, self.stride, whole.storage_offset() + self.offset)

    def empty(self, device: torch.device | str, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty_strided(self.size, self.stride, dtype=dtype or self.dtype, device=device)


class ShardedTensor(Tensor):
    handle: Tensor  # names the slot
    form: Geometry  # of the whole slot
    geometry: Geometry  # of this view of it
    token: Any  # what the subclass needs to tell whether the view is out of date
    is_guarded: bool  # whether asking for its address raises
    _uncopyable: AbsentStorage

    __torch_function__ = compat.no_torch_function

    @classmethod
    def wrap(cls, handle: Tensor, form: Geometry, geometry: Geometry, token: Any = None, guard: bool = True) -> Self:
        size, stride, offset, dtype = geometry
        tensor = compat.make_wrapper_subclass(cls, size, stride, offset, dtype=dtype, device=handle.device)
        tensor.__dict__ = {"handle": handle, "form": form, "geometry": geometry, "token": token, "is_guarded": guard}
        tensor._uncopyable = UNCOPYABLE
        if guard and type(handle) is Tensor:  # the compiler's fake ones need their storage
            forbid_memory_access(tensor)
        return tensor

    def reading(self) -> contextlib.AbstractContextManager[Tensor]:
        """The whole slot, valid inside the context."""
        raise NotImplementedError

    def editing(self, overwrite: bool, rounded: bool) -> contextlib.AbstractContextManager[Tensor]:
        """The whole slot, which is written back.

        With `overwrite`, its values are not needed. With `rounded`, the new ones come from tensors of its own dtype.
        """
        raise NotImplementedError

    def view_of_slot(self, geometry: Geometry) -> Self:
        # nn.Parameter() takes a view, which must stay unguarded. Views of the parameter need not.
        guard = self.is_guarded or isinstance(self, torch.nn.Parameter)
        # A view shares its base's version counter, which a tensor made under inference_mode couldn't.
        with (
            torch.inference_mode(self.is_inference()) if torch.is_inference_mode_enabled() else contextlib.nullcontext()
        ):
            return self.wrap(self.handle, self.form, geometry, self.token, guard)

    def run_without_gather(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = op.overloadpacket.__name__
        if name.endswith("_like") or name.startswith("new_"):
            return op(self.geometry.empty(self.device), *args[1:], **kwargs)
        if op in (aten.detach.default, aten.alias.default):
            return self.view_of_slot(self.geometry)
        if not (op.is_view or op.overloadpacket in _UNDECLARED_VIEWS) or compat.is_fake(self.handle):
            return NotImplemented
        if op is aten.view.dtype:
            raise RuntimeError("a sharded tensor can't be viewed as another dtype. View a clone() of it.")
        views = op(self.geometry.of(self.form.empty("meta", self.dtype)), *args[1:], **kwargs)

        def sharded(view: Tensor) -> Tensor:
            geometry = Geometry(tuple(view.shape), view.stride(), int(view.storage_offset()), view.dtype)
            if op in _REINTERPRETATIONS:
                return Reinterpreted.of(self, _REINTERPRETATIONS[op], geometry)
            return self.view_of_slot(geometry)

        return compat.tree_map_only(Tensor, sharded, views)

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if op.namespace == "c10d":  # their schemas don't say what they write
            raise RuntimeError(
                f"{op} got a sharded tensor. Gradients are already averaged and weights already agree, so remove "
                "the call, or pass it a clone()."
            )
        if op.overloadpacket is aten.set_:
            raise RuntimeError("set_() can't share a sharded tensor's memory, nor replace it. Use copy_() or clone().")
        if op is aten.detach_.default:  # only inference_mode lets it through
            return args[0]
        if torch.Tag.inplace_view in op.tags and isinstance(args[0], ShardedTensor):
            raise RuntimeError(f"{op} would reshape a sharded tensor in place. Use the form without the underscore.")
        # Under inference_mode, operators such as reshape and linear arrive undecomposed.
        if torch.is_inference_mode_enabled() and (result := op.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        first = args[0][0] if args and isinstance(args[0], list) and args[0] else args[0] if args else None
        result = first.run_without_gather(op, args, kwargs) if isinstance(first, ShardedTensor) else NotImplemented
        return _run_on_wholes(op, args, kwargs) if result is NotImplemented else result

    def gathered_copy(self) -> Tensor:
        with self.reading() as whole:
            return self.geometry.of(whole).clone()

    def assign(self, value: Tensor) -> None:
        """What setting .data does."""
        if (value.shape, value.device) != (self.shape, self.device) or value.dtype != self.dtype:
            raise RuntimeError("a sharded tensor can't change shape, dtype or device. Do that before prepare().")
        self.data.copy_(value.detach())

    data = property(Tensor.data.__get__, lambda self, value: self.assign(value))  # type: ignore[assignment, attr-defined]

    def tolist(self) -> Any:
        return self.gathered_copy().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self.gathered_copy().numpy(force=force)
        array.flags.writeable = False  # an edit would reach only this copy
        return array

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        copy = self.gathered_copy()
        return torch.nn.Parameter(copy, self.requires_grad) if isinstance(self, torch.nn.Parameter) else copy

    def __reduce_ex__(self, protocol: Any) -> Any:
        refuse_memory_access()

    # torch.distributed.checkpoint calls this while it plans, before it overwrites any file.
    __create_write_items__ = refuse_memory_access
    __dlpack__ = refuse_memory_access

    def untyped_storage(self) -> torch.UntypedStorage:
        return self._absent_storage if type(self.handle) is Tensor else super().untyped_storage()

    @functools.cached_property
    def _absent_storage(self) -> AbsentStorage:
        return AbsentStorage.of(self)

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec and self.dim() == 0 else super().__format__(spec)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        # Printing never communicates.
        return f"{type(self).__name__}(size={tuple(self.shape)}, dtype={self.dtype}, device={self.device})"


class Reinterpreted(ShardedTensor):
    """A view such as conj() or view_as_real(). Its token holds the tensor that it views, and the conversion."""

    @classmethod
    def of(cls, base: ShardedTensor, convert: Callable[[Tensor], Tensor], geometry: Geometry) -> Self:
        flat = convert(_flat(base.form.empty("meta", base.dtype)))
        source = base.view_of_slot(base.geometry), convert
        return cls.wrap(base.handle, Geometry((len(flat),), (1,), 0, flat.dtype), geometry, source)

    @contextlib.contextmanager
    def reading(self) -> Iterator[Tensor]:
        base, convert = self.token
        with base.reading() as whole:
            yield convert(_flat(whole))

    @contextlib.contextmanager
    def editing(self, overwrite: bool, rounded: bool) -> Iterator[Tensor]:
        base, convert = self.token
        with base.editing(overwrite=False, rounded=rounded) as whole:
            yield (converted := convert(_flat(whole)))
            if converted.dtype == whole.dtype:  # conjugating and negating make a copy, and undo themselves
                _flat(whole).copy_(convert(converted))


def _flat(whole: Tensor) -> Tensor:
    return whole.as_strided((whole.numel(),), (1,))


def _run_on_wholes(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    written = set(map(id, compat.written_arguments(op, args, kwargs)))
    overwrite = op.overloadpacket in _OVERWRITES and not any(other is args[0] for other in args[1:])
    operands = [each for each in compat.tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
    sharded = {id(each): each for each in operands if isinstance(each, ShardedTensor)}
    read_dtypes = {each.dtype for each in operands if id(each) not in written}
    edited_slots = [(type(each), id(each.handle)) for key, each in sharded.items() if key in written]
    if len(set(edited_slots)) < len(edited_slots):
        raise RuntimeError(f"{op} edits two views of one sharded tensor at once. Edit them one by one.")
    with contextlib.ExitStack() as stack:
        wholes = {}
        for key, tensor in sharded.items():
            is_whole = tensor.geometry[:3] == tensor.form[:3]
            edit = tensor.editing(overwrite and is_whole, tensor.dtype in read_dtypes) if key in written else None
            whole = stack.enter_context(edit or tensor.reading())
            whole = whole.clone() if op.namespace == "_c10d_functional" and not edit else whole  # it reads later
            wholes[key] = whole if is_whole else tensor.geometry.of(whole)
        # An edit runs at master precision, and some operators insist on equal dtypes.
        widened = {sharded[key].dtype: wholes[key].dtype for key in written & wholes.keys()}

        def argument(tensor: Tensor) -> Tensor:
            whole = wholes.get(id(tensor), tensor)
            keep = id(tensor) in written or whole.dtype not in widened
            return whole if keep else whole.to(widened[whole.dtype])

        args, kwargs = compat.tree_map_only(Tensor, argument, (args, kwargs))
        result = op(*args, **kwargs)
    edited = {id(wholes[key]): sharded[key] for key in written & wholes.keys()}
    return compat.tree_map_only(Tensor, lambda tensor: edited.get(id(tensor), tensor), result)
