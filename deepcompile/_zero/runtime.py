"""Starts a model's C++ runtime, answers its calls, and marks its steps."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from .. import _hooks
from .._torch import ops
from . import debug, registry
from .sharded.grad import ShardedGrad
from .state import ModelState


def start_runtime(state: ModelState) -> None:
    """Describes the layout and the ranks to C++, and keeps the runtime that it makes of them."""
    core, config, flats = ops.load(), state.config, state.weights.flats
    slots = [
        core.Slot(slot.name, slot.bucket, slot.offset, slot.spec.size, slot.spec.stride, part.start, part.stop)
        for slot, part in zip(state.layout.slots, state.shard.parts, strict=True)
    ]
    buckets = [
        core.Bucket(
            each.label, each.numel, each.dtype, each.reduce_dtype, each.master_dtype if flats else each.dtype,
            each.slots, flats[index] if flats else None, *state.groups[each.spread],
        )
        for index, each in enumerate(state.layout.buckets)
    ]  # fmt: skip
    policies = config.shards_state, config.shards_grads, config.shards_weights
    model = core.Model(slots, buckets, *policies, config.debug, state.device, *state.groups[1])
    callbacks = core.Callbacks(
        _callback(state, _make_stand_ins),
        torch.compiler.disable(refuse_cuda_graph) if state.device.type == "cuda" else None,
        _callback(state, _run_reduced_graph),
        _callback(state, debug.check_finite),
    )
    runtime = core.Runtime(state.ranks.coordinator, model, callbacks)
    state.runtime = state.weights.runtime = state.gradients.runtime = state.agreement.runtime = runtime
    runtime.set_memory_plan(state.layout.usual_bucket_bytes, [], [])  # one gather ahead, and nothing resident
    state.handles = runtime.handles
    registry.by_runtime[id(runtime)] = state


def attach(state: ModelState, modules: Iterable[nn.Module]) -> None:
    """Sends the parameters' gradients to the runtime from here on."""
    state.runtime.attach(state.params)
    state.gradients.scales_loss = any(param.dtype == torch.float16 for param in state.params)
    registry.register(state, modules)


def step_purpose(optimizer: torch.optim.Optimizer) -> str:
    """What ranks meet for at a step. It holds the rates, so they notice a scheduler that follows each one's loss."""
    rates: list[Any] = [group.get("lr") for group in optimizer.param_groups]
    on_host = sorted({float(rate) for rate in rates if isinstance(rate, int | float) or getattr(rate, "is_cpu", False)})
    return f"optimizer.step() at lr {', '.join(f'{rate:.6g}' for rate in on_host)}" if on_host else "optimizer.step()"


def refuse_cuda_graph() -> None:
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing() and not _hooks.is_recording():
        raise RuntimeError(
            "this can't be recorded in a plain CUDA graph: the order of collectives, the step count and the learning "
            "rate are kept on the host, which the graph skips. Use deepcompile.capture(), or run it outside "
            "torch.cuda.graph()."
        )


def _make_stand_ins(state: ModelState, slots: list[int]) -> list[Tensor]:
    state.gradients.unused.clear()
    return [ShardedGrad.for_slot(state, slot) for slot in slots]


def _run_reduced_graph(state: ModelState) -> None:
    if state.reduced_graph:
        state.reduced_graph.run(state.runtime, state.handles)


def _callback(state: ModelState, function: Callable[..., Any]) -> Callable[..., Any]:
    """Binds a function to the state for C++. Weakly, since the garbage collector can't see a cycle through C++."""
    reference = weakref.ref(state)

    def call(*args: Any) -> Any:
        if (alive := reference()) is None:
            raise RuntimeError("a model was deleted during its backward. Keep it until backward() returns.")
        return function(alive, *args)

    return torch.compiler.disable(call)
