"""A rank holds a flat range of a tensor; files hold rectangular blocks. This maps one to the other."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ...._zero.state import ModelState

Block = tuple[torch.Size, torch.Tensor]  # its offsets in the whole tensor, and its values
Runs = tuple[tuple[tuple[int, int], ...], ...]  # by dimension, the start and length of each stretch that a rank holds


@dataclasses.dataclass
class FlatRange:
    """The elements that one rank holds of a tensor."""

    values: torch.Tensor  # flat and contiguous
    start: int  # where `values` begin in the whole tensor's memory
    shape: torch.Size  # of the whole tensor
    order: Sequence[int]  # its dimensions, from the largest stride to the smallest
    # Of a DTensor, the range lies in the local tensor, and this says where that lies. See mesh/split.py.
    split: Any = dataclasses.field(default=None, kw_only=True)

    @staticmethod
    def whole(tensor: torch.Tensor) -> "FlatRange":
        return FlatRange(tensor.detach().contiguous().view(-1), 0, tensor.shape, range(tensor.dim()))

    def holding(self, values: torch.Tensor) -> "FlatRange":
        return FlatRange(values, self.start, self.shape, self.order, split=self.split)

    @property
    def is_saved(self) -> bool:
        """Whether it has values, and no earlier data-parallel group has them too."""
        return len(self.values) > 0 and (not self.split or self.split.is_first)

    def current(self) -> "FlatRange":
        """What a save reads."""
        return self

    def targets(self) -> list[Block]:
        """What a load fills."""
        return list(self.blocks())

    def is_view_of(self, tensor: torch.Tensor) -> bool:
        """Whether it follows this parameter, so that a copy into that would change nothing."""
        return False

    @property
    def place(self) -> tuple[Any, ...]:
        return self.start, len(self.values), self.shape, list(self.order)

    def is_range(self, part: slice, stride: Sequence[int]) -> bool:
        return self.place == (part.start, part.stop - part.start, self.shape, _order_of(stride))

    def describe(self) -> str:
        return f"{self.values.dtype} of shape {tuple(self.shape)} with its dimensions in the order {tuple(self.order)}"

    def blocks(self) -> Iterator[Block]:
        """Views that cover `values`."""
        back, done = [self.order.index(dim) for dim in range(len(self.shape))], 0
        runs = self.split.runs if self.split else whole_runs(self.shape)
        for offsets, sizes in block_places(shape_of(runs), self.order, self.start, self.start + len(self.values)):
            block = self.values[done : done + math.prod(sizes)].view([sizes[dim] for dim in self.order]).permute(back)
            yield from ((torch.Size(at), block[cut]) for at, _, cut in in_whole(runs, offsets, sizes))
            done += block.numel()


def whole_runs(shape: Sequence[int]) -> Runs:
    return tuple(((0, length),) for length in shape)


def shape_of(runs: Runs) -> list[int]:
    return [sum(length for _, length in dim) for dim in runs]


def in_whole(runs: Runs, offsets: list[int], sizes: list[int]) -> Iterator[tuple[list[int], list[int], Any]]:
    """Where a block of a local tensor lies in the true one: offsets and sizes, each with its slices of the block."""

    def along(dim: tuple[tuple[int, int], ...], offset: int, size: int) -> Iterator[tuple[int, slice]]:
        for start, length in dim:
            if (first := max(-offset, 0)) < (last := min(length - offset, size)):
                yield start + offset + first, slice(first, last)
            offset -= length

    for each in itertools.product(*map(along, runs, offsets, sizes)):
        yield [at for at, _ in each], [cut.stop - cut.start for _, cut in each], tuple(cut for _, cut in each)


def block_places(
    shape: Sequence[int], order: Sequence[int], start: int, stop: int
) -> Iterator[tuple[list[int], list[int]]]:
    """The offsets and sizes of the blocks that make up a range of a tensor's memory."""
    back = [order.index(dim) for dim in range(len(shape))]
    for offsets, sizes in _rectangles([shape[dim] for dim in order], start, stop):
        yield [offsets[dim] for dim in back], [sizes[dim] for dim in back]


def range_of(state: ModelState, slot: int, values: torch.Tensor | None = None, dtype: Any = None) -> FlatRange:
    """This rank's range of a slot's weight or state. Without `values`, it holds a meta tensor of their length."""
    spec, part = state.layout.slots[slot].spec, state.shard.in_params[slot]
    values = torch.empty(part.stop - part.start, dtype=dtype, device="meta") if values is None else values
    shape = spec.split.shape if spec.split else torch.Size(spec.size)
    return FlatRange(values, part.start, shape, _order_of(spec.stride), split=spec.split)


def _order_of(stride: Sequence[int]) -> list[int]:
    return sorted(range(len(stride)), key=lambda dim: -stride[dim])


def _rectangles(shape: list[int], start: int, stop: int) -> Iterator[tuple[list[int], list[int]]]:
    """Offsets and sizes for a row-major range: the end of one row, whole rows, the start of another."""
    if start < stop and not shape:
        yield [], []
    while start < stop and shape:
        width = math.prod(shape[1:])
        row, column = divmod(start, width)
        if column == 0 and (rows := (stop - start) // width):
            yield [row] + [0] * len(shape[1:]), [rows, *shape[1:]]
            start += rows * width
        else:
            for offsets, sizes in _rectangles(shape[1:], column, min(width, stop - row * width)):
                yield [row, *offsets], [1, *sizes]
            start = (row + 1) * width
