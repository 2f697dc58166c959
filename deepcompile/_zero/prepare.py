"""Moves a model's weights into buckets, starts its runtime, and takes over its optimizers."""

import contextlib
import itertools
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .. import _module_hooks
from .._hooks import Feature
from .._torch.modules import bucketed_parameters, is_quantized
from . import checks, loop, settle
from .blocks import callable_parts
from .config import Config
from .layout import Layout, Spec, make_layout
from .ranks.ranks import Ranks
from .registry import forget, states_of
from .runtime import attach, start_runtime
from .sharded.param import ShardedParam
from .specs import narrows_weights, specs_of, warn_of_rounded_averages
from .state import ModelState
from .step.methods import take_over
from .step.update import ShardOptimizer


@dataclass
class Draft:
    """What a model's layout is made from."""

    config: Config
    ranks: Ranks
    specs: list[Spec]
    shards: int  # neighbouring ranks that share one copy of the state, if that is sharded
    groups: tuple[Any, Any] | None = None  # as in ModelState, if those are not all ranks

    def layout(self) -> Layout:
        shards = self.shards if self.config.shards_state else 1
        replicas = self.ranks.size // shards
        return make_layout(self.specs, self.config, self.ranks.device.type, shards, replicas)


def prepare(
    module: nn.Module, optimizers: list[Optimizer], config: Config, ranks: Ranks, features: Sequence[Feature]
) -> ModelState:
    """Sets up ZeRO for a model that has passed the checks. Collective."""
    draft = Draft(config, ranks, specs_of(module, optimizers, config), ranks.size)
    for feature in features:
        feature.draft(draft)
    params = list(bucketed_parameters(module).values())
    state = ModelState(params, draft.layout(), ranks, draft.config, draft.groups)
    for feature in features:
        feature.review(state, optimizers)
    if is_narrowed := narrows_weights(params, draft.specs):
        warn_of_rounded_averages(module, draft.specs)

    grads = [param.grad for param in params]
    for earlier in states_of(params):
        forget(earlier)
    _place_weights(state, module, features)
    state.prepared = True
    attach(state, module.modules())
    for param, grad in zip(params, grads, strict=True):
        if param.is_floating_point() and param.itemsize == 2:
            param.grad_dtype = None  # it accumulates in fp32
        if type(grad) is Tensor:
            param.grad = grad.to(param.device, param.dtype)
    _take_optimizers(state, module, optimizers, features)
    loop.add_methods(module, params[0])
    _module_hooks.install(module, state, is_narrowed)
    for part in callable_parts(module) if state.gathers_weights else ():
        part.register_forward_hook(settle.after_forward, prepend=True)
    for feature in features:
        feature.start(state)
    return state


def add_optimizers(
    state: ModelState, module: nn.Module, optimizers: list[Optimizer], features: Sequence[Feature]
) -> None:
    """Gives a prepared model more optimizers. Collective."""
    checks.check_optimizers(module, optimizers)
    state.ranks.meet("prepare()")
    for feature in features:
        feature.review(state, optimizers)
    _take_optimizers(state, module, optimizers, features)


def _take_optimizers(
    state: ModelState, module: nn.Module, optimizers: list[Optimizer], features: Sequence[Feature]
) -> None:
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            kept = [not is_quantized(param) for param in group["params"]]
            for key in group.keys() & {"params", "param_names"}:
                group[key][:] = itertools.compress(group[key], kept)
        offers = filter(None, (feature.take_optimizer(optimizer, state) for feature in features))
        take_over(optimizer, next(offers, None) or ShardOptimizer(optimizer, state))
        checks.refuse_later_fsdp(module, optimizer, state)


@torch.no_grad()
def _place_weights(state: ModelState, module: nn.Module, features: Sequence[Feature]) -> None:
    """Gives every rank rank 0's weights and buffers. If that fails, the model keeps its own tensors."""
    ranks, swapper = state.ranks, Swapper(module)
    with swapper.replacing(), contextlib.ExitStack() as stack:
        if state.config.shards_weights:
            swapper.make_replaceable()
        for feature in features:
            stack.enter_context(feature.placing_weights(state, swapper))
        has_values = ranks.maximum([ranks.speaks and not each.is_meta for each in state.params], "prepare()")
        for index in range(len(state.layout.buckets)):
            _fill_bucket(state, index, has_values)
        start_runtime(state)
        for slot, param in enumerate(state.params if state.config.shards_weights else ()):
            swapper.replace(param, ShardedParam.for_slot(state, slot))
    for param in filter(is_quantized, module.parameters()):
        param.data = param.to(state.device).data  # its to() moves its other parts in place
    for buffer in module.buffers():
        buffer.data = buffer.to(state.device)
        ranks.broadcast(buffer)
    state.weights.note_base()


def _fill_bucket(state: ModelState, index: int, has_values: Sequence[int]) -> None:
    """Makes one bucket of rank 0's weights, and keeps this rank's share. `has_values` is by slot."""
    bucket, weights, sharded = state.layout.buckets[index], state.weights, state.config.shards_weights
    params = {slot: state.params[slot] for slot in bucket.slots}
    is_narrowed = any(param.itemsize > bucket.dtype.itemsize for param in params.values())
    precise_dtype = bucket.master_dtype if bucket.trainable or is_narrowed else bucket.dtype
    whole = torch.zeros(bucket.numel, dtype=precise_dtype, device=state.device)
    for slot, param in params.items():
        if (state.ranks.speaks or bucket.spread > 1) and has_values[slot]:
            state.layout.slots[slot].view(whole).copy_(param)
    if any(has_values[slot] for slot in params):
        state.broadcast(whole, bucket.spread)
    shard, stored_dtype = state.shard.of_bucket(index, whole), bucket.stored_dtype(index in weights.placement.away)
    if precise_dtype != stored_dtype and bucket.trainable:
        weights.masters[index] = weights.placement.place(shard, index)
    elif precise_dtype != stored_dtype:
        weights.frozen_masters[index] = shard.to("cpu", copy=True)
    flat = shard.to(stored_dtype, copy=True) if sharded else whole.to(bucket.dtype)
    weights.flats.append(weights.placement.keep(flat, index))
    if not sharded:
        for param in params.values():
            param.grad = None
        weights.homes.move_in(params)


class Swapper:
    """Swaps a model's tensors under their Python objects, and back if prepare() fails."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self._replaced: list[tuple[Tensor, Tensor]] = []

    def make_replaceable(self) -> None:
        # Hooks such as weight_norm's leave a result behind that keeps its parameters in use.
        for attributes in map(vars, self.model.modules()):
            attributes |= {
                key: value.detach() for key, value in attributes.items() if isinstance(value, Tensor) and value.grad_fn
            }

    def replace(self, tensor: Tensor, value: Tensor) -> None:
        """Puts a value under the tensor's Python object, which keeps its ties, attributes and place in optimizers."""
        if isinstance(tensor, nn.Parameter):
            value = nn.Parameter(value, tensor.requires_grad)
        vars(value).update(vars(tensor) | vars(value))
        hooks = {key: getattr(tensor, key) for key in ("_backward_hooks", "_post_accumulate_grad_hooks")}
        try:
            torch.utils.swap_tensors(tensor, value)
        except RuntimeError as error:
            raise RuntimeError(
                "a parameter is still in use, probably by compiled code, by an earlier forward's output or by DDP "
                "around the model. Call prepare() before the model's first compiled run, and delete the other two."
            ) from error
        for key, registered in hooks.items():
            if registered is not None:
                setattr(tensor, key, registered)
        self._replaced.append((tensor, value))

    @contextlib.contextmanager
    def replacing(self) -> Iterator[None]:
        # An RNN's weak references to its weights would forbid the swap.
        rnns = [vars(module) for module in self.model.modules() if isinstance(module, nn.RNNBase)]
        for rnn in rnns:
            rnn["_flat_weight_refs"] = []
        try:
            yield
        except Exception:
            for tensor, original in reversed(self._replaced):
                with contextlib.suppress(RuntimeError):  # the traceback may hold a view of it
                    torch.utils.swap_tensors(tensor, original)
            raise
        finally:
            self._replaced.clear()
            for rnn in rnns:
                rnn["_flat_weight_refs"] = [None if w is None else weakref.ref(w) for w in rnn["_flat_weights"]]
