"""Every place at which a feature attaches to the core. The core imports no feature, and calls one only from here.

    Feature        steps of prepare(), and a say before each update     one list for each model
    Placement      where weights and optimizer state live               one for each model
    BlockAdapter   what compile_blocks() knows of a library's models    one for each call of it
    saver          may see a rank's parts in place of whole tensors     whichever is calling
    compile_graph  compiles one of Dynamo's graphs                      one for the process
    observer       watches steps, and may record them as a CUDA graph   one at a time

Each does the plain thing as it stands. _interface.py loads the features that a call asks for.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    import torch
    from torch import Tensor, nn
    from torch.optim import Optimizer

    from ._backend import Compilation
    from ._zero.prepare import Draft, Swapper
    from ._zero.state import ModelState
    from ._zero.step.state import Work
    from ._zero.step.update import ShardOptimizer


class Feature:
    """prepare() calls each of these on all of a model's features, in this order, on every rank."""

    def draft(self, draft: Draft) -> None:
        """May change what the layout will be made from."""

    def review(self, state: ModelState, optimizers: list[Optimizer]) -> None:
        """May refuse the job, since nothing has changed yet. Also runs when a later prepare() adds optimizers."""

    def placing_weights(self, state: ModelState, swapper: Swapper) -> contextlib.AbstractContextManager[None]:
        """Surrounds the move of the weights into their buckets."""
        return contextlib.nullcontext()

    def take_optimizer(self, optimizer: Optimizer, state: ModelState) -> ShardOptimizer | None:
        """May run this optimizer in its own way."""
        return None

    def start(self, state: ModelState) -> None:
        """The model is prepared. A feature that adds itself to `state.features` gets the two calls below."""

    def wants_meeting(self) -> bool:
        """Asked before each update. If any rank says yes, all call meet()."""
        return False

    def meet(self) -> None:
        """May communicate."""


class Placement:
    """Keeps masters and optimizer state on the model's device."""

    offloads_state = False

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.away: set[int] = set()  # buckets whose state lives elsewhere

    def place(self, tensor: Tensor, bucket: int) -> Tensor:
        """A copy, where the bucket's state belongs."""
        return tensor.to(self.device, copy=True)

    def keep(self, flat: Tensor, bucket: int) -> Tensor:
        """This rank's weights of a bucket, in the memory where they belong. They stay a tensor of the device."""
        return flat

    def batches(self, optimizer: ShardOptimizer, work: Work, by_bucket: bool) -> Iterator[Work]:
        """Cuts an update into batches, and yields each while its state is on the device."""
        yield from ({bucket: slots} for bucket, slots in work.items()) if by_bucket else [work]


class BlockAdapter:
    def other_methods(self, model: nn.Module) -> list[tuple[nn.Module, str]]:
        """More methods to compile, each with its module."""
        return []

    def install(self, model: nn.Module) -> None:
        """Runs once the blocks are compiled."""

    def call(
        self, block: nn.Module, run: Callable[..., Any], method: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        """Calls a block's method. `run(function, *args, **kwargs)` calls any function compiled."""
        return run(method, *args, **kwargs)


def compile_plainly(compilation: Compilation, inputs: list[Any]) -> Callable[..., Any]:
    return compilation.compile(inputs).run


compile_graph = compile_plainly  # once it is replaced, graphs from before are compiled again


class Saver(Protocol):
    """A library that saves and loads each rank's parts. The core shows them to nobody else."""

    def show_masters(self, module: nn.Module, entries: dict[str, Any], prefix: str) -> None: ...
    def run_without_whole(self, param: Any, op: Any, args: Any, kwargs: Any) -> Any: ...
    def start_state(self, held: ShardOptimizer, own_step: Callable[[], object]) -> bool: ...
    def state_dict(self, held: ShardOptimizer) -> dict[str, Any]: ...
    def keep_memory(self, held: ShardOptimizer, earlier: list[dict[Any, Any]]) -> None: ...


def no_saver() -> Saver | None:
    return None


saver = no_saver  # gives the one that is among the current callers


class Observer(Protocol):
    @property
    def is_recording(self) -> bool:
        """Whether kernels go into a CUDA graph, whose host side the observer takes care of."""

    def note_step(self, optimizer: Optimizer) -> None: ...


observer: Observer | None = None


def is_recording() -> bool:
    return observer is not None and observer.is_recording
