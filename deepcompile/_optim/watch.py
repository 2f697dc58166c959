"""Watches an optimizer's code run on flat parts of parameters, and stops it where a whole would give another result.

A part carries a mark, which passes to every tensor computed from it. Marked tensors may meet only in elementwise
operators, and only those of one parameter. Asked for its shape, a marked tensor gives the whole parameter's, so the
code takes the branches that it takes in eager.
"""

import contextlib
import functools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._base import compat

Mark = tuple[str, tuple[int, ...], int]  # the parameter's name and shape, and the length of this rank's part
_MARK = "_deepcompile_part"
_stance_lock = threading.RLock()  # the compiler has one stance for all threads

# Beside the operators that torch tags as pointwise. The last row only spares attributes the slow path.
_UNTAGGED_ELEMENTWISE = frozenset([
    "alias", "copy", "to_copy", "detach", "lift_fresh", "fill", "zero", "masked_fill", "floor_divide", "rsub",
    "zeros_like", "ones_like", "empty_like", "full_like", "resize_as", "real", "imag", "conj", "complex",
    "view_as_real", "view_as_complex", "fused_adam", "fused_adamw", "fused_sgd", "fused_adagrad", "deepcopy",
    "scalar_tensor",
    "data", "grad", "dtype", "device", "is_sparse", "is_complex", "is_floating_point", "is_cuda", "requires_grad",
])  # fmt: skip
_RANK_QUERIES = frozenset(["ndim", "dim", "ndimension"])
_SIZE_QUERIES = frozenset(["shape", "size", "numel", "nelement", "len"])
_RESHAPES = frozenset(["view", "reshape"])
_FACTORIES = frozenset(prefix + name for prefix in ("", "new_") for name in ("zeros", "ones", "empty", "full"))
_RAW_ACCESS = frozenset(["data_ptr", "numpy", "array", "dlpack", "cuda_array_interface", "tolist"])


class NotElementwise(Exception):
    def __init__(self, call: str, names: Sequence[str], raw: bool = False) -> None:
        super().__init__(f"it applies {call} to values of {' and '.join(names[:2])}")
        self.couples, self.raw = len(names) > 1, raw


def refusal(who: str, couples: bool, evidence: object) -> str:
    need = "couples parameters" if couples else "needs whole tensors, which prepare() could not foresee"
    return (
        f"{who} {need}: {evidence}. At stages 1 to 3 a rank has only some of them, so use zero_stage=0 "
        "(without offload_optimizer), or another optimizer."
    )


@contextlib.contextmanager
def uncompiled() -> Iterator[None]:
    """An optimizer may compile its own code, which then hides its operators."""
    with _stance_lock, torch.compiler.set_stance("force_eager"):
        yield


def mark(tensor: Tensor, name: str, shape: Sequence[int]) -> None:
    setattr(tensor, _MARK, (name, tuple(shape), tensor.numel()))


class Watch(TorchFunctionMode):
    """With `own_kernels`, the code may pass raw memory to kernels, so it must be told the parts' real sizes.

    With `uncut`, every part is a flattened whole, so a reduction is right unless it depends on the shape.
    """

    def __init__(self, own_kernels: bool = False, uncut: bool = False) -> None:
        super().__init__()
        self.own_kernels, self.uncut, self.paused = own_kernels, uncut, False
        self._last_measured: Mark | None = None
        self._found: NotElementwise | None = None

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        try:
            with uncompiled(), self:
                yield
        finally:
            if self._found:  # even if the optimizer has caught it
                raise self._found

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.paused:
            return func(*args, **kwargs)
        name, elementwise, on_lists = _classify(func)
        own = getattr(args[0], _MARK, None) if args else None
        if elementwise and len(args) == 1 and not (kwargs or on_lists):  # most calls, so worth a short cut
            return _marked(func(*args), own)
        if not elementwise:
            if own and (name in _RANK_QUERIES or (name in _SIZE_QUERIES and not self.own_kernels)):
                return self._measure(func, name, own, args, kwargs)
            if name in _FACTORIES or (own and name in _RESHAPES):
                measured = own if name in _RESHAPES else self._last_measured
                if measured and (resized := _with_part_size(measured, args, kwargs)):
                    return _marked(func(*resized[0], **resized[1]), measured)
            if name.startswith("new") or name in _SIZE_QUERIES or (name in ("to", "type_as") and not own):
                return func(*args, **kwargs)  # these take only a dtype, a device or a size from a part
        if self._last_measured and math.prod(self._last_measured[1]) == 1:
            self._last_measured = None  # or a counter made later would pass for a part
        operands = args[:1] if name in ("to", "type_as") else (*args, *kwargs.values())
        if on_lists:
            columns = zip(*(each for each in operands if isinstance(each, list | tuple) and each), strict=False)
            shared = [each for each in operands if isinstance(each, Tensor)]
            marks = [self._common_mark(name, (*column, *shared)) for column in columns]
            result = func(*args, **kwargs)
            for each, common in zip(result or args[0], marks, strict=False):
                _marked(each, common)
            return result
        common = self._common_mark(name, operands)
        if elementwise or not common:
            return _marked(func(*args, **kwargs), common)
        if name in _RAW_ACCESS and not self.own_kernels:
            self._refuse(name, [common[0]], raw=True)
        needs_shape = "dim" in kwargs or any(type(each) is int for each in args)
        with _Operators(functools.partial(self._judge, name, common, needs_shape)) as operators:
            result = func(*args, **kwargs)
        return _marked(result, common if operators.all_elementwise else None)

    def _measure(self, func: Any, name: str, own: Mark, args: Any, kwargs: Any) -> Any:
        self.uncut = False
        if name in _SIZE_QUERIES:
            if args[0].shape != (own[2],):  # such as a selection by a mask
                self._refuse(name, [own[0]])
            self._last_measured = own
        return func(_of_shape(own[1]), *args[1:], **kwargs)

    def _common_mark(self, name: str, operands: Sequence[Any]) -> Mark | None:
        common, others = None, []
        for operand in operands:
            for each in operand if isinstance(operand, list | tuple) else (operand,):
                if found := getattr(each, _MARK, None):
                    if common and found[0] != common[0] and not self.uncut:
                        self._refuse(name, [common[0], found[0]])
                    common = found
                elif isinstance(each, Tensor):
                    others.append(each)
        if common and not self.uncut and any(each.numel() > 1 and each.shape != (common[2],) for each in others):
            self._refuse(f"{name}, with a whole tensor,", [common[0]])
        return common

    def _judge(self, name: str, common: Mark, needs_shape: bool, op: Any) -> None:
        """An operator that is not known to be elementwise."""
        raw = op.namespace != "aten"
        if not (self.own_kernels if raw else self.uncut and not needs_shape):
            self._refuse(name, [common[0]], raw)

    def _refuse(self, call: str, names: list[str], raw: bool = False) -> None:
        self._found = self._found or NotElementwise(call, names, raw)
        raise self._found


class _Operators(compat.TorchDispatchMode):
    """Sees what a call consists of. It is slow, so only for calls that can't be judged by their name."""

    def __init__(self, judge: Callable[[Any], None]) -> None:
        super().__init__()
        self._judge, self.all_elementwise = judge, True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not (torch.Tag.pointwise in op.tags or _keeps_positions(op.overloadpacket.__name__.strip("_"), args)):
            self._judge(op)
            self.all_elementwise = False
            if _can_change_nothing(op, args, kwargs or {}):  # bitsandbytes' kernels end the process on an empty part
                return None
        return op(*args, **(kwargs or {}))


def _can_change_nothing(op: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """It returns nothing, and every tensor that it may write to is empty."""
    sizes = [each.numel() for each in compat.written_arguments(op, args, kwargs) if each is not None]
    return not compat.schema_of(op).returns and bool(sizes) and not any(sizes)


def _keeps_positions(name: str, args: Any) -> bool:
    if name in ("view", "unsafe_view", "expand"):
        return isinstance(args[1], torch.dtype) or len(args[1]) == 1
    if name in ("index", "index_put"):
        return all(index is not None and index.dtype == torch.bool for index in args[1])
    if name == "slice":
        return len(args) <= 4 and (len(args) < 4 or (not args[2] and args[3] == torch.iinfo(torch.int64).max))
    return name in _UNTAGGED_ELEMENTWISE


@functools.lru_cache(maxsize=1024)
def _classify(func: Any) -> tuple[str, bool, bool]:
    """Its plain name, whether it is always elementwise, and whether it is so on each position of its lists."""
    full_name = func.__self__.__name__ if func.__name__ in ("__get__", "__set__") else func.__name__
    name = full_name.removeprefix("_foreach_").strip("_")
    packet = getattr(torch.ops.aten, name, None)
    overloads = [getattr(packet, each) for each in getattr(packet, "overloads", list)()]
    tagged = name not in ("max", "min", "where", "equal") and any(torch.Tag.pointwise in op.tags for op in overloads)
    elementwise = tagged or name in _UNTAGGED_ELEMENTWISE
    on_lists = full_name.startswith(("_foreach_", "_fused_"))
    return (full_name, False, False) if on_lists and not elementwise else (name, elementwise, on_lists)


@functools.cache
def _of_shape(shape: tuple[int, ...]) -> Tensor:
    return torch.empty(shape, device="meta")


def _with_part_size(measured: Mark, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
    """The arguments of a call such as zeros(p.shape), with the part's length in place of the whole's size."""
    _, shape, length = measured
    wholes = shape, (math.prod(shape),)
    if "size" in kwargs:
        return (args, kwargs | {"size": (length,)}) if tuple(kwargs["size"]) in wholes else None
    tensor, rest = (args[:1], args[1:]) if args and isinstance(args[0], Tensor) else ((), args)
    size, rest = (rest[0], rest[1:]) if rest and isinstance(rest[0], list | tuple) else (rest, ())
    return ((*tensor, (length,), *rest), kwargs) if tuple(size) in wholes else None


def _marked(result: Any, common: Mark | None) -> Any:
    if common and isinstance(result, Tensor):
        setattr(result, _MARK, common)
    return result
