"""Optimizer state in pinned host memory: copied in one bucket ahead of the update, and out behind it."""

import collections
import contextlib
import itertools
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor

from ..._hooks import Placement
from ..._torch import forks
from ..._zero.kernels import on_device
from ..._zero.state import ModelState
from ..._zero.step.state import Flats, Work
from ..._zero.step.update import ShardOptimizer
from ..optimizers.entries import replace_tensors, tensors_in
from .mapped import empty_mapped

STAGED_BUCKETS = 3  # one arriving, one being updated, one leaving


class Offload(Placement):
    """Keeps the state of the buckets in `away` on the host, and the weights and gradients of those in `hosted`."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.hosted: set[int] = set()
        self._on_gpu = device.type == "cuda"
        self._streams: dict[str, torch.cuda.Stream] = {}
        self._leaving: collections.deque[tuple[Any, Flats]] = collections.deque()
        forks.keep_in_children(self)

    def place(self, tensor: Tensor, bucket: int) -> Tensor:
        return self.empty_on_host(tensor).copy_(tensor) if bucket in self.away else super().place(tensor, bucket)

    def keep(self, flat: Tensor, bucket: int) -> Tensor:
        return empty_mapped(len(flat), flat.dtype, self.device).copy_(flat) if bucket in self.hosted else flat

    def tell_runtime(self, state: ModelState, index: int) -> None:
        """Has the runtime gather the bucket from where it lies now, and sum its gradients there."""
        bucket, is_hosted, home = state.layout.buckets[index], index in self.hosted, None
        if is_hosted and bucket.trainable:
            home = empty_mapped(state.layout.shard_numel(index), bucket.master_dtype, self.device)
        state.runtime.set_weights(index, state.weights.flats[index])
        state.runtime.set_on_host(index, is_hosted, home)

    def move(self, state: ModelState, away: Collection[int], hosted: Collection[int] = ()) -> None:
        """Makes these the buckets that are on the host. What leaves goes first, to make room for what arrives."""
        self._move_weights(state, set(hosted) - self.hosted)
        self._move_state(state, away)
        self._move_weights(state, self.hosted - set(hosted))

    def _move_weights(self, state: ModelState, buckets: set[int]) -> None:
        self.hosted ^= buckets
        for bucket in buckets:
            state.weights.flats[bucket] = self.keep(state.weights.flats[bucket].clone(), bucket)
            self.tell_runtime(state, bucket)
            state.weights.moves += 1

    def _move_state(self, state: ModelState, away: Collection[int]) -> None:
        weights, leaving, arriving = state.weights, set(away) - self.away, self.away - set(away)
        self.away = set(away)
        for bucket in [*leaving, *arriving]:
            dtype = state.layout.buckets[bucket].stored_dtype(bucket in leaving)
            if dtype != weights.flats[bucket].dtype:  # stage 3 keeps a 16-bit shard only while the master is away
                master = weights.precise_shard(bucket)
                weights.flats[bucket] = self.keep(master.to(dtype), bucket)
                state.runtime.set_weights(bucket, weights.flats[bucket])
                weights.moves += 1
                weights.masters.pop(bucket) if bucket in arriving else weights.masters.update({bucket: master})
            for optimizer in state.optimizers:
                optimizer.relocate(bucket)

    def batches(self, optimizer: ShardOptimizer, work: Work, by_bucket: bool) -> Iterator[Work]:
        order = [bucket for bucket in work if bucket in self.away]
        if len(order) < len(work) or not work:
            yield from super().batches(optimizer, {key: work[key] for key in work if key not in self.away}, by_bucket)
        on_host = {bucket: optimizer.joined(bucket) for bucket in order}
        fetches = (self.fetch(on_host[bucket]) for bucket in order)
        arriving = next(fetches, None)
        for bucket in order:
            assert arriving
            optimizer.rebind(bucket, self.arrive(arriving))
            arriving = next(fetches, None)
            yield {bucket: work[bucket]}
            staged, flats = optimizer.joined(bucket, self.device), on_host[bucket]
            flats |= {key: self.place(flat, bucket) for key, flat in staged.items() if key not in flats}
            self.send_back(staged, flats)
            optimizer.rebind(bucket, flats)
        self.finish_step()

    def empty_on_host(self, like: Tensor) -> Tensor:
        with on_device(self.device):
            return torch.empty_like(like, device="cpu", pin_memory=self._on_gpu)

    def fetch(self, on_host: Flats) -> tuple[Any, Flats]:
        """Starts the copy to the device. Pass the result to arrive()."""
        while len(self._leaving) > STAGED_BUCKETS - 2:
            # Staging memory belongs to the compute stream, which may reuse it only once the copy is over.
            self.arrive(self._leaving.popleft())
        staged = {key: torch.empty_like(flat, device=self.device) for key, flat in on_host.items()}
        with self.beside_compute("in") as done:
            for key, flat in on_host.items():
                staged[key].copy_(flat, non_blocking=True)
        return done, staged

    def arrive(self, fetched: tuple[Any, Flats]) -> Flats:
        done, staged = fetched
        if done:
            done.wait()
        return staged

    def send_back(self, staged: Flats, on_host: Flats) -> None:
        with self.beside_compute("out") as done:
            for key, tensor in staged.items():
                on_host[key].copy_(tensor, non_blocking=True)
        self._leaving.append((done, staged))

    def finish_step(self) -> None:
        """Waits until all state is back on the host, since the user may read or edit optimizer.state next."""
        for stream in self._streams.values():
            stream.synchronize()
        self._leaving.clear()

    @contextlib.contextmanager
    def beside_compute(self, direction: str, after: Any = None) -> Iterator[Any]:
        """Runs copies on their own stream, behind the current one or `after`. Gives the event that ends them."""
        if not self._on_gpu:
            yield None
            return
        if direction not in self._streams:
            self._streams[direction] = torch.cuda.Stream(self.device)
        stream, done = self._streams[direction], torch.cuda.Event()
        stream.wait_stream(after or torch.cuda.current_stream(self.device))
        with torch.cuda.stream(stream):
            yield done
            done.record()


class Parking:
    """Offloads an owner's entries of optimizer.state tensor by tensor, whatever their shapes and nesting."""

    def __init__(self, offload: Offload) -> None:
        self._offload = offload
        self._on_host: dict[int, list[Tensor]] = {}  # by slot; reused from step to step

    def fetch(self, entries: dict[int, list[dict[str, Any]]]) -> Callable[[], None]:
        """Starts the copies to the device. The function that it returns puts them into the entries."""
        parked = {id(each) for slot in entries for each in self._on_host.get(slot, ())}
        on_host = {str(id(each)): each for each in tensors_in(entries) if id(each) in parked}
        fetched = self._offload.fetch(on_host)
        return lambda: _replace(entries, self._offload.arrive(fetched))

    def leave(self, entries: dict[int, list[dict[str, Any]]]) -> None:
        """Starts the copies to the host."""
        staged, on_host = {}, {}
        for slot, entry in entries.items():
            spare, self._on_host[slot] = self._on_host.get(slot, []), []
            for tensor in tensors_in(entry):
                is_bulk = type(tensor) is Tensor and tensor.dim() and tensor.device.type == self._offload.device.type
                if is_bulk and (key := str(id(tensor))) not in staged:
                    fits = spare and _form(spare[0]) == _form(tensor)
                    staged[key], on_host[key] = tensor, spare.pop(0) if fits else self._offload.empty_on_host(tensor)
                    self._on_host[slot].append(on_host[key])
        self._offload.send_back(staged, on_host)
        _replace(entries, on_host)

    def forget(self, slot: int) -> None:
        self._on_host.pop(slot, None)


def _form(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype


def _replace(entries: dict[int, list[dict[str, Any]]], by_id: Flats) -> None:
    for entry in itertools.chain(*entries.values()):
        replace_tensors(lambda each: by_id.get(str(id(each)), each), entry)
