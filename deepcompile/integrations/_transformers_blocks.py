"""Keeps models of transformers on their fast path: no cache while they train, and no mask that hides nothing."""

import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from .. import _hooks
from .._torch import extras
from .._zero.loop import Override
from ._transformers_outputs import CapturedOutputs


@dataclass
class _Forward:
    """A call of a model, while it runs."""

    given: list[Any]  # its arguments
    wants_cache: bool | None  # None if the model has no say in it
    has_no_masks: bool
    withheld: dict[int, Any] = field(default_factory=dict)  # caches that it made, and its blocks didn't get

    def can_withhold(self, cache: Any) -> bool:
        return self.wants_cache is False and torch.is_grad_enabled() and all(cache is not each for each in self.given)


_forwards: list[_Forward] = []
_needless_masks: Any = WeakIdKeyDictionary()  # checkpointing passes them again in backward


class TransformersBlocks(_hooks.BlockAdapter):
    def __init__(self) -> None:
        self._masks: dict[int, BlockMasks] = {}  # by the id of a block
        self._outputs: dict[int, CapturedOutputs] = {}

    def other_methods(self, model: nn.Module) -> list[tuple[nn.Module, str]]:
        return [(each, "loss_function") for each in model.modules() if _has_plain_loss(each)]

    def install(self, model: nn.Module) -> None:
        for each in model.modules():
            if _is_model(each) and not isinstance(getattr(each.forward, "run", None), ModelCall):
                each.forward = Override(each.forward, ModelCall(each))

    def call(
        self, block: nn.Module, run: Callable[..., Any], method: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        if not (arguments := without_caches(args, kwargs)):
            return method(*args, **kwargs)
        if _hooks.observer:
            arguments = self._masks.setdefault(id(block), BlockMasks()).as_rehearsed(*arguments)
        if id(block) not in self._outputs:
            self._outputs[id(block)] = CapturedOutputs(block)
        return self._outputs[id(block)].call(run, method, *arguments)


def _has_plain_loss(module: Any) -> bool:
    """Whether its forward calls one of transformers' usual losses. Those for detection match boxes on the host."""
    names = getattr(getattr(inspect.unwrap(type(module).forward), "__code__", None), "co_names", ())
    if "loss_function" not in names or not hasattr(type(module), "loss_function"):
        return False
    return getattr(inspect.unwrap(module.loss_function), "__module__", "") == "transformers.loss.loss_utils"


def _is_model(module: nn.Module) -> bool:
    return hasattr(type(module), "save_pretrained") and "config" in vars(module)


def without_caches(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """A block's arguments, with None for each key-value cache. Gives nothing if one of those has to be filled.

    A cache is indexed by layer and grows with each token, which would mean a graph for each.
    """
    if not (module := sys.modules.get("transformers.cache_utils")):
        return args, kwargs
    for cache in [value for value in (*args, *kwargs.values()) if isinstance(value, (module.Cache, _Unfilled))]:
        if not isinstance(cache, _Unfilled):  # as it is in a checkpoint's second run
            if not _forwards or not _forwards[-1].can_withhold(cache):
                return None
            _forwards[-1].withheld[id(cache)] = cache
        args = tuple(None if value is cache else value for value in args)
        kwargs = {name: None if value is cache else value for name, value in kwargs.items()}
    return args, kwargs


class _Unfilled:
    """What a cache becomes if the blocks were run without it."""

    def refuse(self, *_: Any, error: type[Exception] = RuntimeError) -> NoReturn:
        raise error(
            "this key-value cache is empty: while gradients are on, compile_blocks() fills one only on request. "
            "Pass use_cache=True to the call that returned it."
        )

    def __getattr__(self, name: str) -> NoReturn:
        self.refuse(error=AttributeError)  # frameworks probe a model's outputs with hasattr()

    __len__ = __iter__ = __getitem__ = refuse


class ModelCall:
    """Runs a model's forward, and notes whether its caller wants a cache. By default transformers always fills one."""

    def __init__(self, model: nn.Module) -> None:
        self._takes_use_cache = "use_cache" in inspect.signature(type(model).forward).parameters

    def __call__(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return forward(*args, **kwargs)
        given = [*args, *kwargs.values()]
        for value in given:
            if isinstance(value, _Unfilled):
                value.refuse()
        wants_cache = _forwards[-1].wants_cache if _forwards else None  # a model hands its default on as a request
        if wants_cache is None and self._takes_use_cache:
            wants_cache = len(args) > 1 or bool(kwargs.get("use_cache"))
        names = [name for name, value in kwargs.items() if value is not None and name != "input_ids"]
        has_no_masks = len(args) <= 1 and not any("mask" in name or "_ids" in name for name in names)
        _forwards.append(_Forward(given, wants_cache, has_no_masks))
        try:
            return forward(*args, **kwargs)
        finally:
            for cache in _forwards.pop().withheld.values():
                vars(cache).clear()
                cache.__class__ = _Unfilled


class BlockMasks:
    """Gives a block None for each mask that it didn't get in its rehearsal, which keeps attention fast.

    While a CUDA graph is recorded, transformers builds a dense mask where it would pass None. Leaving that out is
    safe if the model got nothing to make a mask from, since the shapes then decide.
    """

    def __init__(self) -> None:
        self._left_out: dict[Any, set[int | str]] = {}  # by the shapes of the other tensors

    def as_rehearsed(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        given: dict[Any, Any] = dict(enumerate(args)) | kwargs
        masks = {key: value for key, value in given.items() if isinstance(value, Tensor) and _is_mask(value)}
        shapes = tuple(value.shape for key, value in given.items() if isinstance(value, Tensor) and key not in masks)
        call: Any = _hooks.observer
        follows_from_shapes = bool(_forwards) and _forwards[-1].has_no_masks
        if call.is_rehearsal and follows_from_shapes:
            self._left_out[shapes] = {key for key, value in given.items() if value is None}
        if not call.is_recording:
            return args, kwargs
        for key, mask in masks.items():
            if follows_from_shapes and key in self._left_out.get(shapes, ()) and mask not in _needless_masks:
                is_causal = (mask == torch.ones_like(mask[:1, :1]).tril()).all()
                extras.assert_on_device(is_causal | mask.all(), "a mask hides tokens that it did not when captured")
                _needless_masks[mask] = None
            if mask in _needless_masks:
                given[key] = None
        return tuple(given[index] for index in range(len(args))), {name: given[name] for name in kwargs}


def _is_mask(tensor: Tensor) -> bool:
    return tensor.dtype == torch.bool and tensor.dim() == 4
