"""Gives a model built on the meta device its values: rank 0's, or those of its initialisers."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..._hooks import Feature
from ..._zero.prepare import Swapper
from ..._zero.ranks.ranks import Ranks
from ..._zero.state import ModelState
from .initializers import InitFn, check_initializers, initializers, tensors_of

_SET_BY_LOADERS = ("training", "generation_config")


class Loading(Feature):
    """Gives meta tensors rank 0's values, if that has them all. Otherwise the ranks initialise them together."""

    def __init__(self, model: nn.Module, init_fn: InitFn | None) -> None:
        self._model, self._init_fn = model, init_fn

    def review(self, state: ModelState, optimizers: list[Optimizer]) -> None:
        self._has_values = _rank_0_has_values(state.ranks, self._model)
        if self._has_values:
            _receive_settings(state.ranks, self._model)
        elif self._init_fn is None:
            check_initializers(self._model)

    @contextlib.contextmanager
    def placing_weights(self, state: ModelState, swapper: Swapper) -> Iterator[None]:
        """Runs the initialisers before the move, or at stage 3 after it, so that one bucket at a time is whole."""
        model, sharded = self._model, state.config.shards_weights
        empty = {name for name, tensor in tensors_of(model).items() if tensor.is_meta and not self._has_values}
        calls, params = list(initializers(model, self._init_fn)) if empty else [], dict(model.named_parameters())

        def allocate(tensors: Iterable[Tensor]) -> None:
            for tensor in (tensor for tensor in tensors if tensor.is_meta):
                swapper.replace(tensor, _poison(torch.empty_like(tensor, device=state.device)))

        def initialize() -> None:
            allocate(list(model.buffers()))
            with _rank_0_random_stream(state.ranks, state.device), state.device:
                try:
                    for call in calls:
                        call()
                except NotImplementedError as error:
                    error.add_note("At stage 3 a parameter has param_dtype here. Fill an fp32 tensor, and copy_() it.")
                    raise
            _check_filled(state, tensors_of(model), params, empty)

        if empty and not sharded:
            allocate(state.params)
            initialize()
        for param in (param for param in state.params if param.is_meta and not sharded):
            swapper.replace(param, torch.empty(0, dtype=param.dtype, device=state.device))  # until it gets its slot
        yield
        if empty and sharded:
            for slot in (slot for slot, name in enumerate(params) if name in empty):
                state.weights.write_part(slot, _poison(torch.empty_like(state.weights.part(slot))))
            initialize()
        for buffer in (buffer for buffer in model.buffers() if buffer.is_meta):
            swapper.replace(buffer, torch.empty_like(buffer, device=state.device))

    def start(self, state: ModelState) -> None:
        if self._has_values:
            _receive_attributes(state.ranks, self._model)


def _poison(tensor: Tensor) -> Tensor:
    """Fills the tensor with a value that no initialiser would leave."""
    if tensor.is_floating_point() or tensor.is_complex():
        return tensor.fill_(torch.nan)
    if tensor.dtype == torch.bool:
        return tensor.view(torch.uint8).fill_(0xA5).view(torch.bool)
    return tensor.fill_(torch.iinfo(tensor.dtype).max - 5)


def _is_poisoned(tensor: Tensor) -> bool:
    if tensor.is_floating_point() or tensor.is_complex():
        return bool(tensor.isnan().any())
    poison = _poison(torch.empty_like(tensor)).flatten().view(torch.uint8)
    return tensor.numel() > 0 and torch.equal(tensor.flatten().view(torch.uint8), poison)


def _check_filled(state: ModelState, tensors: dict[str, Tensor], params: dict[str, Any], empty: set[str]) -> None:
    """Raises unless the model's `tensors` still include its `params`, and the `empty` ones have values. Collective."""
    if replaced := [name for name, param in params.items() if tensors.get(name) is not param]:
        raise RuntimeError(f"the initialiser replaced {replaced[0]} with a new parameter. Fill it in place instead.")
    if state.config.shards_weights:
        tensors |= {name: state.weights.part(slot) for slot, name in enumerate(params)}
    names = sorted(empty & tensors.keys())
    state.ranks.meet("the check for uninitialised tensors")
    marks = state.ranks.maximum([_is_poisoned(tensors[name]) for name in names], "prepare()")
    if missed := [name for name, mark in zip(names, marks, strict=True) if mark]:
        raise RuntimeError(
            f"{', '.join(missed[:5])}{' and more' if missed[5:] else ''} stayed uninitialised. Pass an init_fn "
            "that fills every parameter and buffer of its module, or give the module reset_parameters()."
        )


@contextlib.contextmanager
def _rank_0_random_stream(ranks: Ranks, device: torch.device) -> Iterator[None]:
    """Makes every rank draw rank 0's random numbers, and so compute the same values. Collective."""
    generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    own = generator.get_state()
    shared = own.to(device, copy=True)
    ranks.broadcast(shared)
    generator.set_state(shared.cpu())
    try:
        yield
    finally:
        if not torch.equal(own, shared.cpu()):
            generator.set_state(own)


def _rank_0_has_values(ranks: Ranks, model: nn.Module) -> bool:
    """Whether rank 0 has no tensor on meta. If it has, all have the same ones there. Collective."""
    empty = [f"{name} on meta" for name, tensor in tensors_of(model).items() if tensor.is_meta]
    if not ranks.maximum([ranks.rank == 0 and bool(empty)], "prepare()")[0]:
        return True
    if difference := ranks.first_difference(empty):
        raise RuntimeError(
            f"the ranks have different tensors on the meta device: {difference}. Either give rank 0 values for all "
            "parameters and buffers, or build the model on meta on every rank."
        )
    return False


def _receive_settings(ranks: Ranks, model: nn.Module) -> None:
    """Gives empty models what from_pretrained() has set on rank 0's, beside the weights. Collective."""
    is_empty = any(tensor.is_meta for tensor in tensors_of(model).values())
    if ranks.maximum([is_empty], "prepare()")[0]:
        modules = {path: vars(module) for path, module in model.named_modules()}
        own = {path: {key: each[key] for key in _SET_BY_LOADERS if key in each} for path, each in modules.items()}
        sent = ranks.gather(own if ranks.rank == 0 else {})[0]
        for path in sent.keys() & modules.keys() if is_empty else ():
            modules[path].update(sent[path])


def _receive_attributes(ranks: Ranks, model: nn.Module) -> None:
    """Gives rank 0's values to the tensors that a module keeps without registering them. Collective."""
    tensors = {
        (path, key): value
        for path, module in model.named_modules()
        for key, value in vars(module).items()
        if isinstance(value, Tensor)
    }
    empty = [place for place, tensor in tensors.items() if tensor.is_meta]
    if not ranks.maximum([bool(empty)], "prepare()")[0]:
        return
    wanted = {place for places in ranks.gather(empty) for place in places}
    real = {place: tensors[place] for place in wanted & tensors.keys() if ranks.rank == 0 and place not in empty}
    sent = ranks.gather({place: (tensor.detach().cpu(), tensor.is_cpu) for place, tensor in real.items()})[0]
    for path, key in sent.keys() & set(empty):
        value, on_host = sent[path, key]
        vars(model.get_submodule(path))[key] = value if on_host else value.to(ranks.device)
