"""Clipping's two passes over flat tensors: the sum of squares, and the scaling."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 8192


@triton.jit
def _sum_of_squares(values: tl.tensor, sums: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    block = tl.program_id(0).to(tl.int64)
    index = block * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(values + index, mask=index < count, other=0.0).to(tl.float32)
    tl.store(sums + block, tl.sum(value * value))


def sum_of_squares(flats: list[Tensor]) -> Tensor:
    # One sum per block and no atomics, so that replicas get the same bits.
    blocks = [triton.cdiv(flat.numel(), _BLOCK) for flat in flats]
    sums = flats[0].new_empty(sum(blocks), dtype=torch.float32)
    for flat, part in zip(flats, sums.split(blocks), strict=True):
        _sum_of_squares[(part.numel(),)](flat, part, flat.numel(), BLOCK=_BLOCK, num_warps=8)
    return sums.sum()


@triton.jit
def _scale(values: tl.tensor, factor: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    by = tl.load(factor)
    if by != 1.0:  # the host can't look without waiting for the device
        index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
        value = tl.load(values + index, mask=index < count)
        tl.store(values + index, (value.to(tl.float32) * by).to(value.dtype), mask=index < count)


def scale(flats: list[Tensor], factor: Tensor) -> None:
    for flat in flats:
        _scale[(triton.cdiv(flat.numel(), _BLOCK),)](flat, factor, flat.numel(), BLOCK=_BLOCK, num_warps=8)
