"""The Triton kernels: Adam's one pass over flat tensors, and clipping's two. Importing this imports Triton."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_ADAM_BLOCK = 2048
_CLIP_BLOCK = 8192


@triton.jit
def _adam(  # type: ignore[no-untyped-def]
    weights, masters, grads, means, squares, scale, start, stop,
    shrink, l2, mean_rate, square_rate, step_size, root_correction, eps,
    HAS_MASTER: tl.constexpr, FIND_EDITS: tl.constexpr, HAS_SCALE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    index = start + tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = index < stop
    weight = tl.load(masters + index, mask=mask)
    if HAS_MASTER and FIND_EDITS:
        # A 16-bit weight that is no longer its master's rounding has been edited, and wins.
        rounded = tl.load(weights + index, mask=mask)
        kept = weight.to(rounded.dtype).to(tl.float32) == rounded.to(tl.float32)
        weight = tl.where(kept, weight, rounded.to(tl.float32))
    grad = tl.load(grads + index, mask=mask).to(tl.float32)
    if HAS_SCALE:
        grad *= tl.load(scale).to(tl.float32)
    grad = tl.where(l2 == 0, grad, grad + l2 * weight)  # zero times an infinite weight would be NaN
    mean = tl.load(means + index, mask=mask)
    # From the nearer end, as torch.lerp does, so that a large old mean can't swallow the gradient at beta1 = 0.
    mean = tl.where(mean_rate < 0.5, mean + mean_rate * (grad - mean), grad - (1.0 - mean_rate) * (grad - mean))
    square = tl.load(squares + index, mask=mask) * (1.0 - square_rate) + square_rate * grad * grad
    weight = weight * shrink - step_size * mean / (tl.sqrt_rn(square) / root_correction + eps)
    tl.store(means + index, mean, mask=mask)
    tl.store(squares + index, square, mask=mask)
    tl.store(masters + index, weight, mask=mask)
    if HAS_MASTER:
        tl.store(weights + index, weight.to(weights.dtype.element_ty), mask=mask)


@triton.jit
def _adam_from_row(  # type: ignore[no-untyped-def]
    weights, masters, grads, means, squares, scale, start, stop, row,
    HAS_MASTER: tl.constexpr, FIND_EDITS: tl.constexpr, HAS_SCALE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    _adam(
        weights, masters, grads, means, squares, scale, start, stop,
        tl.load(row), tl.load(row + 1), tl.load(row + 2), tl.load(row + 3), tl.load(row + 4), tl.load(row + 5),
        tl.load(row + 6), HAS_MASTER, FIND_EDITS, HAS_SCALE, BLOCK,
    )  # fmt: skip


def adam_step(
    weights: Tensor,
    masters: Tensor,
    grads: Tensor,
    means: Tensor,
    squares: Tensor,
    scale: Tensor | None,
    start: int,
    stop: int,
    numbers: tuple[float, ...] | Tensor,
    find_edits: bool,
) -> None:
    """Adam or AdamW on a range of flat tensors, in one pass with the clip scale and the cast into the weights.

    `masters` is `weights` when those are fp32. A CUDA graph would keep its first `numbers`, so it gives a tensor.
    """
    kernel, given = (_adam_from_row, (numbers,)) if isinstance(numbers, Tensor) else (_adam, numbers)
    kernel[(triton.cdiv(stop - start, _ADAM_BLOCK),)](
        weights, masters, grads, means, squares, masters if scale is None else scale, start, stop, *given,
        HAS_MASTER=weights.dtype != masters.dtype, FIND_EDITS=find_edits, HAS_SCALE=scale is not None,
        BLOCK=_ADAM_BLOCK, num_warps=8,
    )  # fmt: skip


@triton.jit
def _sum_of_squares(values: tl.tensor, sums: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    block = tl.program_id(0).to(tl.int64)
    index = block * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(values + index, mask=index < count, other=0.0).to(tl.float32)
    tl.store(sums + block, tl.sum(value * value))


def sum_of_squares(flats: list[Tensor]) -> Tensor:
    # One sum per block and no atomics, so that replicas get the same bits.
    blocks = [triton.cdiv(flat.numel(), _CLIP_BLOCK) for flat in flats]
    sums = flats[0].new_empty(sum(blocks), dtype=torch.float32)
    for flat, part in zip(flats, sums.split(blocks), strict=True):
        _sum_of_squares[(part.numel(),)](flat, part, flat.numel(), BLOCK=_CLIP_BLOCK, num_warps=8)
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
        _scale[(triton.cdiv(flat.numel(), _CLIP_BLOCK),)](flat, factor, flat.numel(), BLOCK=_CLIP_BLOCK, num_warps=8)
