"""Adam and AdamW in one pass: clip scale, update, and the cast into the all-gather's buffer."""

import math
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 2048


@triton.jit
def _adam(  # type: ignore[no-untyped-def]
    weights, masters, grads, means, squares, scale, start, stop,
    shrink, l2, mean_rate, square_rate, step_size, root_correction, eps,
    HAS_MASTER: tl.constexpr, FIND_EDITS: tl.constexpr, HAS_SCALE: tl.constexpr, HAS_L2: tl.constexpr,
    BLOCK: tl.constexpr,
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
    if HAS_L2:  # zero times an infinite weight would be NaN
        grad += l2 * weight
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


def step(
    weights: Tensor,
    masters: Tensor,
    grads: Tensor,
    means: Tensor,
    squares: Tensor,
    scale: Tensor | None,
    start: int,
    stop: int,
    group: dict[str, Any],
    count: int,
    find_edits: bool,
) -> None:
    """Step number `count` on a range of flat tensors. `masters` is `weights` when those are fp32."""
    lr, decay, (beta1, beta2) = float(group["lr"]), float(group["weight_decay"]), group["betas"]
    shrink, l2 = (1.0 - lr * decay, 0.0) if group["decoupled_weight_decay"] else (1.0, decay)
    step_size, root_correction = lr / (1.0 - beta1**count), math.sqrt(1.0 - beta2**count)
    _adam[(triton.cdiv(stop - start, _BLOCK),)](
        weights, masters, grads, means, squares, masters if scale is None else scale, start, stop,
        shrink, l2, 1.0 - beta1, 1.0 - beta2, step_size, root_correction, float(group["eps"]),
        HAS_MASTER=weights.dtype != masters.dtype, FIND_EDITS=find_edits, HAS_SCALE=scale is not None,
        HAS_L2=l2 != 0, BLOCK=_BLOCK, num_warps=8,
    )  # fmt: skip
