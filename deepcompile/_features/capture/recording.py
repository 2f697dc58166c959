"""One call's kernels, with what the host must do around each replay of them.

Recording leaves the models as they were. So a recording that fails on any rank can be dropped on all.
"""

import contextlib
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..._torch import ops
from ..._zero.state import ModelState
from . import adam, observed
from .cuda import Recorder
from .facts import version_of
from .nested import Nested
from .observed import Obstacle
from .reading import place_in
from .workload import Situation, Workload


class Recording:
    def __init__(self, workload: Workload, situation: Situation, recorder: Recorder, launches: int) -> None:
        """Records a call, which launches Adam's kernel at most `launches` times. Never communicates."""
        self._recorder, self.facts = recorder, situation.facts
        self._models = [
            _ModelEffects(state, snapshot) for state, snapshot in zip(workload.states, situation.snapshots, strict=True)
        ]
        self._call = observed.CallObserver(is_recording=True)
        self._adam = adam.RecordedUpdates(launches, recorder.device)
        watched = [each for _, each in workload.variables.all("arrays") if isinstance(each, Tensor)]
        watched += [each for state in workload.states for each in state.handles]
        versions = list(map(version_of, watched))
        try:
            with _holding_back_messages(workload.coordinators) as unsent, contextlib.ExitStack() as stack:
                stack.enter_context(torch.compiler.set_stance("fail_on_recompile"))
                for each in filter(None, map(adam.fused_adam_of, workload.optimizers)):
                    stack.enter_context(self._adam.recording(each))
                self.graph = recorder.record(lambda: self._run(workload, situation.arguments))
        except Exception as error:
            raise _as_obstacle(error) from None
        self.unsent_digest = hash(tuple(unsent))
        self.number = 0  # once all ranks have recorded it, it is the same on all and unique among their graphs
        self._changed = [each for each, old in zip(watched, versions, strict=True) if version_of(each) != old]

    def _run(self, workload: Workload, arguments: Nested) -> None:
        in_use: list[Tensor] = []  # until the last kernel is recorded

        def borrow(tensor: Tensor) -> Tensor:
            """An alias that doesn't own the memory, so other graphs can use it. Valid just around a replay."""
            in_use.append(tensor)
            return ops.load().borrow(tensor)

        with contextlib.ExitStack() as stack:
            for model in self._models:
                stack.enter_context(model.recording(borrow))
            stack.callback(torch.clear_autocast_cache)
            torch.clear_autocast_cache()  # its casts would be made once, or not at all
            inputs = [_empty_like(tensor) for tensor in arguments.tensors]
            args, kwargs = arguments.with_tensors(inputs)
            with workload.observing(self._call):
                results = Nested(workload.function(*args, **kwargs))
            if len(workload.states) != len(self._models):
                raise Obstacle("it used a model that its plain runs had not. Let every call use the same ones.")
            self._inputs = list(map(borrow, inputs))
            self._edited = [version_of(each) > 0 for each in inputs]
            self._outputs = [borrow(each.detach().resolve_conj()) for each in results.tensors]
            self._needing_grad = [index for index, each in enumerate(results.tensors) if each.requires_grad]
            results.tensors, results.value = [], None  # only its structure is kept
            self._results = results

    def replay(self, situation: Situation) -> Any:
        arguments = situation.arguments.tensors
        self.facts = situation.facts  # equal, but made of the very objects that the next call's will be
        with torch.no_grad():
            for target, tensor in zip(self._inputs, arguments, strict=True):
                _copy(target, tensor)
            for model, snapshot in zip(self._models, situation.snapshots, strict=True):
                model.before_replay(snapshot)
            if rows := self._adam.advance():
                self._recorder.upload(rows, self._adam.table[: len(rows)])
            self.graph.replay()
            outputs = [output.clone() for output in self._outputs]
            for tensor, source, is_edited in zip(arguments, self._inputs, self._edited, strict=True):
                if is_edited:
                    _copy(tensor, source)
            for model, snapshot in zip(self._models, situation.snapshots, strict=True):
                model.after_replay(snapshot)
        for optimizer in self._call.optimizers:
            vars(optimizer)["_opt_called"] = True  # for schedulers
        torch.autograd.graph.increment_version(self._changed)
        for index in self._needing_grad:
            outputs[index] = _RefusesBackward.apply(outputs[index].requires_grad_())
        return self._results.with_tensors(outputs)


class _ModelEffects:
    """Repeats what the call did to a model's runtime. Gradients are copied in before the graph, and out after it."""

    def __init__(self, state: ModelState, entry: Any) -> None:
        self._state, self._entry = state, entry

    @contextlib.contextmanager
    def recording(self, borrow: Callable[[Tensor], Tensor]) -> Iterator[None]:
        """Notes what the call inside does to the runtime, and then undoes it."""
        state, runtime, entry = self._state, self._state.runtime, self._entry
        gradients, steps, backwards, at_step = state.gradients, state.steps, runtime.backwards, state.backwards_at_step
        tokens, unused, undo = dict(gradients.tokens), set(gradients.unused), ops.load().begin_recording(runtime)
        try:
            gradients.norms.clear()
            inputs = [None if each is None else torch.empty_like(each) for each in entry.tensors]
            ops.load().restore(runtime, entry, inputs, [False] * len(state.params))
            grads = ops.load().snapshot(runtime).grads
            yield
            self._exit = left = ops.load().snapshot(runtime)
            if not left.is_plain:
                raise Obstacle("it assigns to .grad after its backward. Edit the gradient in place.")
            self._inputs, self._outputs = (
                [None if each is None else borrow(each) for each in tensors] for tensors in (inputs, left.tensors)
            )
            self._in_place = [new is old for new, old in zip(left.tensors, inputs, strict=True)]
            self._keeps_grad = [new is old for new, old in zip(left.grads, grads, strict=True)]
            before, after = (list(zip(snapshot.addresses, snapshot.gathers, strict=True)) for snapshot in (entry, left))
            self._dropped = [index for index, old in enumerate(before) if old[0] and old != after[index]]
            self._steps, self._backwards = state.steps - steps, runtime.backwards - backwards
            self._unused = set(gradients.unused)
            left.release_tensors()
        except torch.AcceleratorError:  # CUDA has given the recording up, and would fail any further collective
            raise
        except BaseException:
            with contextlib.suppress(RuntimeError):
                ops.load().snapshot(runtime)  # a recording can't end while a collective is under way
            raise
        finally:
            undo()
            gradients.tokens, gradients.unused, state.steps, state.backwards_at_step = tokens, unused, steps, at_step
            gradients.norms.clear()
            self._entry = None

    def before_replay(self, snapshot: Any) -> None:
        for target, tensor in zip(self._inputs, snapshot.tensors, strict=True):
            if target is not None:
                target.copy_(tensor)

    def after_replay(self, snapshot: Any) -> None:
        state, runtime = self._state, self._state.runtime
        tensors = [
            None if output is None else old.copy_(output) if in_place else output.clone()
            for output, old, in_place in zip(self._outputs, snapshot.tensors, self._in_place, strict=True)
        ]
        ops.load().restore(runtime, self._exit, tensors, self._keeps_grad)
        state.gradients.norms.clear()
        state.gradients.unused = set(self._unused)
        for bucket in self._dropped:
            runtime.shard_changed(bucket)
        runtime.backwards += self._backwards
        for _ in range(self._steps):
            state.end_step()


class _RefusesBackward(torch.autograd.Function):
    """Lets a result such as the loss require grad, as in a plain run, and raises if a backward reaches it."""

    @staticmethod
    def forward(ctx: Any, value: Tensor) -> Tensor:
        return value.detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> None:
        raise RuntimeError("a replayed result has no graph to go back through. Call backward() inside the function.")


@contextlib.contextmanager
def _holding_back_messages(coordinators: list[Any]) -> Iterator[list[int]]:
    """Collects this rank's messages in a list instead of sending them, so that no rank waits for one that failed."""
    unsent: list[int] = []
    undos = [coordinator.undo() for coordinator in coordinators]
    for coordinator in coordinators:
        coordinator.channel.unsent = []
    try:
        yield unsent
    finally:
        unsent += coordinators[0].channel.unsent
        for coordinator, undo in zip(coordinators, undos, strict=True):
            coordinator.channel.unsent = None
            undo()


def _as_obstacle(error: Exception) -> Obstacle:
    """Says why a recording failed, with the user's line and a remedy."""
    if isinstance(error, Obstacle):
        return Obstacle(str(error))
    place, text = place_in(traceback.extract_tb(error.__traceback__)), " ".join(str(error).split())
    if "synchroniz" in text or "not permitted when stream is capturing" in text or "between CPU and CUDA" in text:
        return Obstacle(f"the host waits for the GPU at {place}. Do that before or after the function.")
    if "fail_on_recompile" in text:
        return Obstacle(
            f"it takes another path while it is recorded, at {place}. Models of transformers do that with an "
            "attention_mask of all ones: leave that out."
        )
    return Obstacle(f"recording it failed at {place}, with {type(error).__name__}: {text[:300]}")


def _empty_like(tensor: Tensor) -> Tensor:
    """An empty tensor with the very same strides, which compiled graphs check."""
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)


def _copy(target: Tensor, source: Tensor) -> None:
    """Copies a tensor, also into an expanded one, which copy_() refuses."""
    if 0 in target.stride():
        once = tuple(slice(None) if stride else slice(1) for stride in target.stride())
        target, source = target[once], source[once]
    target.copy_(source)
