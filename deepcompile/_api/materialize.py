"""Gives a model built on the meta device its values."""

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from .._comm.ranks import Ranks
from .._model.state import ModelState
from .initializers import initializers, tensors_of
from .swap import Swapper


class Materializer:
    """At stage 3 the initialisers run on sharded parameters, so one at a time is whole.

    Every rank draws from rank 0's random stream, and so computes the same values.
    """

    def __init__(
        self, swapper: Swapper, init_fn: Callable[[nn.Module], None] | None, ranks: Ranks, device: torch.device
    ) -> None:
        self.swapper, self.init_fn, self.ranks, self.device = swapper, init_fn, ranks, device
        self.model = model = swapper.model
        self.params = dict(model.named_parameters())
        self.empty = {name for name, tensor in tensors_of(model).items() if tensor.is_meta}
        self.initializers = list(initializers(model, init_fn))

    @staticmethod
    def poison(tensor: Tensor) -> Tensor:
        if tensor.is_floating_point() or tensor.is_complex():
            return tensor.fill_(torch.nan)
        if tensor.dtype == torch.bool:
            return tensor.view(torch.uint8).fill_(0xA5).view(torch.bool)
        return tensor.fill_(torch.iinfo(tensor.dtype).max - 5)

    @classmethod
    def _is_poisoned(cls, tensor: Tensor) -> bool:
        if tensor.is_floating_point() or tensor.is_complex():
            return bool(tensor.isnan().any())
        poison = cls.poison(torch.empty_like(tensor))
        return tensor.numel() > 0 and torch.equal(
            tensor.flatten().view(torch.uint8), poison.flatten().view(torch.uint8)
        )

    def allocate_params(self) -> None:
        self._allocate(list(self.params.values()))

    def _allocate(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            if tensor.is_meta:
                self.swapper.replace(tensor, self.poison(torch.empty_like(tensor, device=self.device)))

    def initialize(self, sharded: ModelState | None = None) -> None:
        if not self.empty:
            return
        self._allocate(list(self.model.buffers()))
        with self._rank_0_random_stream(), self.device:
            try:
                for initializer in self.initializers:
                    initializer()
            except NotImplementedError as error:
                error.add_note("At stage 3 a parameter has param_dtype here. Fill an fp32 tensor, and copy_() that in.")
                raise
        tensors = tensors_of(self.model)
        if replaced := [name for name, param in self.params.items() if tensors.get(name) is not param]:
            raise RuntimeError(
                f"the initialiser replaced {replaced[0]} with a new parameter. Fill it in place instead."
            )
        if sharded:
            tensors |= {name: sharded.weights.part(slot) for slot, name in enumerate(self.params)}
        names = sorted(self.empty & tensors.keys())
        self.ranks.meet("the check for uninitialised tensors")
        marks = self.ranks.maximum([self._is_poisoned(tensors[name]) for name in names], "prepare()")
        if missed := [name for name, mark in zip(names, marks, strict=True) if mark]:
            raise RuntimeError(
                f"{', '.join(missed[:5])}{' and more' if missed[5:] else ''} stayed uninitialised. Pass an init_fn "
                "that fills every parameter and buffer of its module, or give the module reset_parameters()."
            )

    @contextlib.contextmanager
    def _rank_0_random_stream(self) -> Iterator[None]:
        on_gpu = self.device.type == "cuda"
        generator = torch.cuda.default_generators[self.device.index] if on_gpu else torch.default_generator
        own = generator.get_state()
        shared = own.to(self.device, copy=True)
        self.ranks.broadcast(shared)
        generator.set_state(shared.cpu())
        try:
            yield
        finally:
            if not torch.equal(own, shared.cpu()):
                generator.set_state(own)
