"""Finds parameters that share memory with another tensor of the model. Separate slots would cut that tie."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from .._torch import compat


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
