"""What part of a parameter this rank holds, in a model that DTensor has split."""

import functools
import itertools
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor

Runs = tuple[tuple[tuple[int, int], ...], ...]  # by dimension, the start and length of each stretch that a rank holds


@dataclass(eq=False)
class Split:
    shape: torch.Size  # the true one, like the strides
    stride: tuple[int, ...]
    mesh: Any = None  # a plain parameter has none
    placements: tuple[Any, ...] = ()
    is_summed: bool = False  # the model takes it for a plain tensor, whose gradient is this rank's term of a sum
    # prepare() finds these out from the other ranks:
    largest: tuple[int, ...] = field(init=False)  # the shape of the largest part
    is_first: bool = field(init=False)  # whether no earlier data-parallel group holds the same part

    def wrap(self, local: Tensor) -> DTensor:
        """The DTensor that has this local tensor. Its backward settles a partial gradient."""
        if not torch.compiler.is_compiling() and torch.is_inference_mode_enabled():
            local = local.detach()  # or torch 2.11 calls detach_() on the DTensor, which lacks that
        return DTensor.from_local(local, self.mesh, self.placements, shape=self.shape, stride=self.stride)

    def whole(self, local: Tensor) -> Tensor:
        """The true tensor, from each rank's part. Collective."""
        return self.wrap(local).full_tensor() if self.mesh else local

    def cut(self, value: Any) -> Any:
        """This rank's part of a DTensor or of a whole tensor. Anything else stays as it is."""
        if not isinstance(value, Tensor) or value.shape != self.shape:
            return value
        if isinstance(value, DTensor):
            if (value.device_mesh, value.placements) == (self.mesh, self.placements):
                return value.to_local()
            value = value.full_tensor()
        if self.mesh is None:
            return value
        return distribute_tensor(value.detach(), self.mesh, self.placements, src_data_rank=None).to_local()

    @functools.cached_property
    def runs(self) -> Runs:
        return tuple(map(self._runs_along, range(len(self.shape))))

    def _runs_along(self, dim: int) -> tuple[tuple[int, int], ...]:
        """Lets torch cut the indices as it cuts the tensor, so that any kind of shard is followed."""
        length, dims = self.shape[dim], len(self.shape)
        along = [each if getattr(each, "dim", None) in (dim, dim - dims) else Replicate() for each in self.placements]
        if all(each.is_replicate() for each in along):
            return ((0, length),)
        indices = torch.arange(length).view([length if each == dim else 1 for each in range(dims)])
        own = distribute_tensor(indices, self.mesh, along, src_data_rank=None).to_local().flatten().tolist()
        stretches = [list(each) for _, each in itertools.groupby(enumerate(own), lambda pair: pair[1] - pair[0])]
        return tuple((each[0][1], len(each)) for each in stretches)
