"""The sum of squares of flat tensors."""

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
