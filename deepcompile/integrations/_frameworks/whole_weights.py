"""Whole weights for code that knows nothing of shards: savers that call state_dict() themselves, and vLLM."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..._torch.modules import plain_name, unwrap
from ..._zero.registry import states_of
from ..._zero.sharded.param import ShardedParam
from . import adapters

# For each open context, what state_dict() shows of a parameter. None asks the next one.
_sources: list[Callable[[Tensor], Tensor | None]] = []


def are_shown() -> bool:
    return bool(_sources)


def showing(model: nn.Module, weights: Mapping[str, Any]) -> contextlib.AbstractContextManager[None]:
    """Inside, state_dict() of the model or of any part holds these weights, which have been gathered before."""
    entries = unwrap(model).state_dict(keep_vars=True)
    by_id = {id(value): weights.get(plain_name(key)) for key, value in entries.items()}
    return _replacing_entries(model, lambda param: by_id.get(id(param)), place=0)


@contextlib.contextmanager
def reading(model: nn.Module) -> Iterator[None]:
    """Inside, state_dict() copies stage-3 parameters to the host. The other ranks must serve those reads."""
    wanted = {id(param) for param in adapters.may_be_saved(model) if isinstance(param, ShardedParam)}
    wanted -= {key for state in states_of(model.parameters()) if state.is_split for key in state.slot_of}  # mere parts
    copies: dict[int, Tensor] = {}  # so that tied weights stay tied

    def read(param: Tensor) -> Tensor | None:
        if id(param) in wanted and id(param) not in copies:
            copies[id(param)] = param.detach().to("cpu", copy=True)
        return copies.get(id(param))

    with _replacing_entries(model, read, place=len(_sources)):
        yield


@contextlib.contextmanager
def _replacing_entries(model: nn.Module, source: Callable[[Tensor], Tensor | None], place: int) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        _sources.insert(place, source)
        stack.callback(_sources.remove, source)
        states = states_of(model.parameters())
        if any(state.config.shards_weights or state.config.param_dtype or state.is_split for state in states):
            for module in model.modules():
                stack.enter_context(module.register_state_dict_post_hook(_replace_entries))
        yield


def _replace_entries(module: nn.Module, entries: dict[str, Any], prefix: str, _: Any) -> None:
    for name, param in module.named_parameters(recurse=False, remove_duplicate=False):
        if _is_detached(entries.get(prefix + name), param):
            wholes = (source(param) for source in _sources)
            entries[prefix + name] = next((each for each in wholes if each is not None), entries[prefix + name])


def _is_detached(entry: Any, param: Tensor) -> bool:
    """Whether the entry is the usual one: not the parameter itself, as under keep_vars, nor what a hook made of it."""
    if entry is param or not isinstance(entry, Tensor):
        return False
    entry = entry.to_local() if hasattr(entry, "to_local") else entry
    if isinstance(param, ShardedParam):
        return isinstance(entry, ShardedParam) and entry.handle is param.handle and entry.geometry == param.geometry
    return entry.device == param.device and entry.dtype == param.dtype and entry.is_set_to(param)


def stream_to_vllm(generation: Any) -> None:
    """Has TRL's VLLMGeneration send plain tensors. It walks the weights on every rank, one at a time."""
    generation._iter_named_params = functools.partial(_one_by_one, generation._iter_named_params)


def _one_by_one(walk: Callable[[], Iterable[tuple[str, Tensor]]]) -> Iterator[tuple[str, Tensor]]:
    with contextlib.ExitStack() as previous:
        for name, weight in walk():
            if isinstance(weight, ShardedParam):
                # The last weight's bucket is held until this one's is, so neighbours share one gather.
                with torch.no_grad(), previous.pop_all():
                    weight = weight.geometry.of(previous.enter_context(weight.reading())).clone()
            yield name, weight
