"""A rank holds a flat range of a tensor; files hold rectangular blocks. This maps one to the other."""

import collections
import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence

import torch


@dataclasses.dataclass
class FlatRange:
    values: torch.Tensor  # flat and contiguous
    start: int  # where `values` begin in the whole tensor's memory
    shape: torch.Size  # of the whole tensor
    order: Sequence[int]  # its dimensions, from the largest stride to the smallest

    @staticmethod
    def whole(tensor: torch.Tensor) -> "FlatRange":
        return FlatRange(tensor.detach().contiguous().view(-1), 0, tensor.shape, range(tensor.dim()))

    def holding(self, values: torch.Tensor) -> "FlatRange":
        return dataclasses.replace(self, values=values)

    def describe(self) -> str:
        return f"{self.values.dtype} of shape {tuple(self.shape)} with its dimensions in the order {tuple(self.order)}"

    def blocks(self) -> Iterator[tuple[torch.Size, torch.Tensor]]:
        """Views that cover `values`, each with its offsets in the whole tensor."""
        back, done = [self.order.index(dim) for dim in range(len(self.shape))], 0
        for offsets, sizes in block_places(self.shape, self.order, self.start, self.start + len(self.values)):
            block = self.values[done : done + math.prod(sizes)].view([sizes[dim] for dim in self.order])
            yield torch.Size(offsets), block.permute(back)
            done += block.numel()


def block_places(
    shape: Sequence[int], order: Sequence[int], start: int, stop: int
) -> Iterator[tuple[list[int], list[int]]]:
    """The offsets and sizes of the blocks that make up a range of a tensor's memory."""
    back = [order.index(dim) for dim in range(len(shape))]
    for offsets, sizes in _rectangles([shape[dim] for dim in order], start, stop):
        yield [offsets[dim] for dim in back], [sizes[dim] for dim in back]


def covers(shape: Sequence[int], blocks: Iterable[tuple[Sequence[int], Sequence[int]]]) -> bool:
    """Whether the blocks, as offsets and sizes, hold each element exactly once. Linear in their number.

    In one dimension, count +1 where a block starts and -1 where it stops short of the end. All that remains of blocks
    with no gap or overlap is the +1 at the origin. In more dimensions, each corner counts the product of those signs.
    """
    counts: dict[tuple[int, ...], int] = collections.defaultdict(int)
    for offsets, sizes in blocks:
        corners: list[tuple[tuple[int, ...], int]] = [((), 1)]
        for start, size, length in zip(offsets, sizes, shape, strict=True):
            if not 0 <= start <= start + size <= length:
                return False
            edges = [(at, sign) for at, sign in ((start, 1), (start + size, -1)) if at < length]
            corners = [((*corner, at), product * sign) for corner, product in corners for at, sign in edges]
        for corner, sign in corners:
            counts[corner] += sign
    return 0 in shape or {corner: count for corner, count in counts.items() if count} == {(0,) * len(shape): 1}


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
