"""Gives a model built on the meta device its values."""

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..._hooks import Feature
from ..._zero.ranks.ranks import Ranks
from ..._zero.state import ModelState
from ..._zero.swap import Swapper
from .initializers import check_initializers, initializers, tensors_of
from .receive import rank_0_has_values, receive_attributes, receive_settings


class Loading(Feature):
    """Gives meta tensors rank 0's values, if that has them all. Otherwise the ranks initialise them together."""

    def __init__(self, model: nn.Module, init_fn: Callable[[nn.Module], None] | None) -> None:
        self._model, self._init_fn = model, init_fn

    def review(self, state: ModelState, optimizers: list[Optimizer]) -> None:
        self._has_values = rank_0_has_values(state.ranks, self._model)
        if self._has_values:
            receive_settings(state.ranks, self._model)
        elif self._init_fn is None:
            check_initializers(self._model)

    @contextlib.contextmanager
    def placing_weights(self, state: ModelState, swapper: Swapper) -> Iterator[None]:
        sharded, empty = state.config.shards_weights, [slot for slot, each in enumerate(state.params) if each.is_meta]
        materializer = None if self._has_values else Materializer(swapper, self._init_fn, state.ranks, state.device)
        if materializer and not sharded:
            materializer.allocate_params()
            materializer.initialize()
        for param in (param for param in state.params if param.is_meta and not sharded):
            swapper.replace(param, torch.empty(0, dtype=param.dtype, device=state.device))  # until it gets its slot
        yield
        if materializer and sharded:
            for slot in empty:
                state.weights.write_part(slot, materializer.poison(torch.empty_like(state.weights.part(slot))))
            materializer.initialize(state)
        for buffer in (buffer for buffer in self._model.buffers() if buffer.is_meta):
            swapper.replace(buffer, torch.empty_like(buffer, device=state.device))

    def start(self, state: ModelState) -> None:
        if self._has_values:
            receive_attributes(state.ranks, self._model)


class Materializer:
    """Runs a model's initialisers. At stage 3 they run on sharded parameters, so one at a time is whole.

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
