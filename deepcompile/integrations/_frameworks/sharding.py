"""Prepares a framework's models. A framework may hand one over twice, or before its optimizer exists."""

import contextlib
import functools
import inspect
import warnings
import weakref
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

import deepcompile

from ..._torch.modules import bucketed_parameters, plain_name, unwrap
from ..._zero import registry
from ..._zero.loop import Override
from ..._zero.ranks.ranks import Ranks
from ..._zero.registry import states_of
from ..._zero.state import ModelState
from .._deepspeed.config import suggestion
from . import adapters, whole_weights

_PARAMETERS = inspect.signature(deepcompile.prepare).parameters
OPTIONS = _PARAMETERS.keys() - {"model", "optimizer", "device", "mesh", "process_group"}
_FOR_TRAINING = {"grad_transform", "memory_budget", "recompute"} | {name for name in OPTIONS if "offload" in name}


class Original(NamedTuple):
    """A parameter as it was before it was prepared."""

    dtype: torch.dtype
    keys: list[str]  # in the state dict; several if it is tied


_originals: weakref.WeakKeyDictionary[ModelState, dict[int, Original]] = weakref.WeakKeyDictionary()  # by id
_attached: weakref.WeakSet[Optimizer] = weakref.WeakSet()


def checked_options(options: Mapping[str, Any], caller: str) -> dict[str, Any]:
    for name in options:
        if name in _PARAMETERS.keys() - OPTIONS:
            raise TypeError(f"{caller} takes no {name}=: the framework chooses it. Leave it out.")
        if name not in OPTIONS:
            raise TypeError(f"{caller} takes prepare()'s options, and {name!r} is none.{suggestion(name, OPTIONS)}")
    return dict(options)


def under_autocast(options: dict[str, Any], is_on: bool) -> dict[str, Any]:
    """The options for a model that may run under autocast, which casts the inputs that need it by itself."""
    return {"cast_inputs": False} | options if is_on else options


def stage_of(options: Mapping[str, Any]) -> int:
    """The stage whose rules hold until the model is prepared. "auto" may pick any, so that is 3."""
    stage = options.get("zero_stage", _PARAMETERS["zero_stage"].default)
    return 3 if stage == "auto" else stage


def is_sharded(model: nn.Module) -> bool:
    """Whether the model is prepared at stage 3."""
    return any(state.config.shards_weights for state in states_of(model.parameters()))


def is_prepared(model: nn.Module) -> bool:
    """Whether a framework has prepared all its parameters. They may be a part of a model, as after merging adapters."""
    return all(
        (state := registry.state_of(param)) and state in _originals for param in bucketed_parameters(model).values()
    )


def state_of(model: nn.Module) -> ModelState | None:
    """The state of the model's first prepared parameter."""
    return next((state for state in map(registry.state_of, model.parameters()) if state and state.prepared), None)


def ranks_of(model: nn.Module) -> Ranks:
    state = state_of(model)
    assert state
    return state.job


def original(param: Tensor) -> Original:
    state = registry.state_of(param)
    return (_originals.get(state, {}) if state else {}).get(id(param), Original(param.dtype, []))


def is_attached(optimizer: Optimizer) -> bool:
    return optimizer in _attached


def compile_once(model: nn.Module, **settings: Any) -> None:
    """Compiles the model's blocks, unless it is prepared already or the user has compiled it whole."""
    if unwrap(model) is model and not is_prepared(model):
        deepcompile.compile_blocks(model, **settings)


def refuse_fp16_gradients(model: nn.Module, options: Mapping[str, Any]) -> None:
    dtypes = {options.get("param_dtype") or param.dtype for param in model.parameters() if param.requires_grad}
    if torch.float16 in dtypes:
        raise ValueError(
            "torch's loss scaler can't unscale fp16 gradients. With fp16 mixed precision, load the trainable weights "
            "in fp32 and leave param_dtype out, or else use bf16."
        )


def prepare(
    root: nn.Module, models: Sequence[nn.Module], optimizers: Sequence[Optimizer], options: dict[str, Any]
) -> None:
    """Prepares the models and optimizers that are new. `root` is the model, or a container of several. Collective."""
    new_models = [unwrap(model) for model in models if not is_prepared(model)]
    new_optimizers = [each for each in optimizers if not is_attached(each)]
    if not new_models and not new_optimizers:
        return
    originals = _note_originals(unwrap(root))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "param_dtype rounds this model")  # its optimizer may yet come
        deepcompile.prepare(root, new_optimizers, **options)
    for state in states_of(root.parameters()):
        _originals.setdefault(state, originals)
    _attached.update(new_optimizers)
    for module in root.modules() if new_models and is_sharded(root) else ():
        for name in ("generate", "generate_batch"):
            if hasattr(type(module), name) and hasattr(module, "generation_config"):
                vars(module)[name] = functools.partial(generate_gathered, module, getattr(module, name))
        if hasattr(type(module), name := "save_pretrained"):
            vars(module)[name] = Override(getattr(module, name), functools.partial(_save_whole, module))


def _note_originals(root: nn.Module) -> dict[int, Original]:
    shown: dict[int, list[str]] = {}
    for key, value in root.state_dict(keep_vars=True).items():
        shown.setdefault(id(value), []).append(plain_name(key))
    named = root.named_parameters()
    return {id(param): Original(param.dtype, shown.get(id(param), [plain_name(name)])) for name, param in named}


def prepare_for_inference(model: nn.Module, options: dict[str, Any]) -> None:
    """Prepares a model that never trains, so without master weights or a plan of its memory. Collective."""
    options = {key: value for key, value in options.items() if key not in _FOR_TRAINING}
    with requiring_grad(model.parameters(), False):
        prepare(model, [model], [], options | {"zero_stage": stage_of(options)})


def generate_gathered(module: nn.Module, generate: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Generates on whole weights, since the ranks' texts end at different times. Pickled models name this."""
    is_whole = all(type(param.detach()) is Tensor for param in module.parameters() if param.is_floating_point())
    with contextlib.nullcontext() if is_whole or kwargs.get("synced_gpus") else deepcompile.gathered(module):
        return generate(*args, **kwargs)


def _save_whole(module: nn.Module, save_pretrained: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Calls a stage-3 model's save_pretrained(). If that gets no weights, it reads them from the other ranks."""
    has_weights = any(isinstance(each, Mapping) for each in (*args, *kwargs.values()))
    with contextlib.nullcontext() if has_weights else whole_weights.reading(module):
        return save_pretrained(*args, **kwargs)


@contextlib.contextmanager
def requiring_grad(params: Iterable[Tensor], value: bool) -> Iterator[None]:
    changed = [param for param in params if param.requires_grad != value]
    for param in changed:
        param.requires_grad_(value)
    try:
        yield
    finally:
        for param in changed:
            param.requires_grad_(not value)


def weights_to_save(model: nn.Module) -> dict[str, Any]:
    """Gathers on rank 0 the whole weights, or those that PEFT may pick from. Collective as whole_state_dict() is."""
    if not adapters.has_adapters(model := unwrap(model)):
        return whole_state_dict(model, rank0_only=True)
    with requiring_grad(adapters.may_be_saved(model), True):
        weights = whole_state_dict(model, rank0_only=True, trainable_only=True)
    rest = {key: each for key, each in model.state_dict(keep_vars=True).items() if not isinstance(each, nn.Parameter)}
    return rest | weights if weights else {}


def whole_state_dict(model: nn.Module, rank0_only: bool = False, trainable_only: bool = False) -> dict[str, Any]:
    """The whole weights on the CPU, in the dtypes that the model came in, with tied weights still tied.

    Collective only at stage 3, under param_dtype or with DTensors. Otherwise one rank may ask by itself, as under DDP.
    """
    model, states = unwrap(model), states_of(model.parameters())
    entries = {plain_name(key): value for key, value in model.state_dict(keep_vars=True).items()}
    if any(state.config.shards_weights or state.config.param_dtype or state.is_split for state in states):
        weights = deepcompile.full_state_dict(model, rank0_only=rank0_only, trainable_only=trainable_only)
    elif rank0_only and states[0].ranks.rank:
        weights = {}
    else:
        weights = {
            key: each for key, each in entries.items() if not trainable_only or getattr(each, "requires_grad", False)
        }
    copies: dict[int, Tensor] = {}
    for key, value in weights.items():
        if isinstance(value, Tensor) and id(value) not in copies:
            dtype = original(entries[key]).dtype if isinstance(entries[key], nn.Parameter) else value.dtype
            copies[id(value)] = value.detach().to("cpu", dtype, copy=value is entries[key])
    # Accelerate looks for tied weights only in an OrderedDict.
    return OrderedDict((key, copies.get(id(value), value)) for key, value in weights.items())
