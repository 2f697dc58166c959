"""Parks what graphs save for backward in host memory: the oldest first, and back in the reverse order.

What leaves while a call runs comes back while that call's backward runs, so both see the same memory:

    device    | A | B      | C      | C'      | B'      | A' |
    copies        | A's out | B's out | B's in | A's in |

Two rules keep this free of races. One stream makes all copies, so they use a range of host memory in turn. And
device memory is neither read nor freed before its own stream has waited for the copy that uses it.
"""

import contextlib
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..._torch import compat, extras
from .optimizer_state import Offload

_CHUNK = 2**28  # bytes of one pinned block; torch would round any other size up
_ALIGNMENT = 512


class _Stored:
    """One storage that backward needs. It lives as long as any tensor that was saved on it."""

    def __init__(self, storage: torch.UntypedStorage, version: int) -> None:
        self.on_device: Any = storage  # None while it is on the host alone
        self.original, self.version, self.nbytes = weakref.ref(storage), version, storage.nbytes()
        self.stream = _current_stream(storage.device)  # whose memory that is
        self.copy: Any = None  # the event that ends a copy from or to it

    def wait(self) -> None:
        if self.copy:
            for stream in {self.stream, _current_stream(self.stream.device)}:
                stream.wait_event(self.copy)
            self.copy = None

    __del__ = wait


Batch = list[weakref.ref[_Stored]]


class Parker:
    def __init__(self, device: torch.device) -> None:
        self._device, self._offload = device, Offload(device)
        self._by_storage: weakref.WeakValueDictionary[int, _Stored] = weakref.WeakValueDictionary()
        self._queue: deque[weakref.ref[_Stored]] = deque()  # those that have yet to leave
        self._leaving: Batch = []  # beside the call that is running
        self._earlier: Batch = []  # what comes back beside the backward of the call before it
        self.chunks: list[Tensor] = []  # together one range of host memory, so that no length wastes any
        self._offsets: weakref.WeakKeyDictionary[_Stored, int] = weakref.WeakKeyDictionary()  # in that range

    @property
    def gone(self) -> int:
        """The bytes that are on the host alone."""
        return sum(each.nbytes for each in list(self._offsets) if each.on_device is None)

    def make_way(self, at_once: int, beside: int, most: int) -> None:
        """Runs before a call. So many bytes are gone before it starts, and so many by its end, of at `most`."""
        self._let_go(self._leaving)
        self._earlier += (urgent := self._send(at_once, most))
        self._let_go(urgent)
        self._leaving = self._send(beside, most)

    def bring_back_at(self, node: Any) -> None:
        """Runs after the call, which has this autograd node. Without this, each tensor comes when it is needed."""
        batch = self._earlier = list(self._leaving)

        def start(_: object) -> None:
            for stored in _alive(reversed(batch)):
                self._fetch(stored)

        node.register_prehook(compat.never_compiled(start))

    def release(self) -> None:
        """Gives the host memory back, unless something lies in it."""
        if self.chunks and not self._offsets:
            self.chunks.clear()
            extras.free_unused_pinned_memory(self._device)

    @contextlib.contextmanager
    def collecting(self, inputs: Iterable[Any]) -> Iterator[None]:
        """Queues what a graph saves, or else the checkpoint around it. Inputs other than activations stay anyway."""
        given = [(each, _is_activation(each)) for each in inputs if isinstance(each, Tensor)]
        staying = {storage for each, may_leave in given if not may_leave for storage in _storages(each)}
        while self._queue and self._queue[0]() is None:
            self._queue.popleft()
        if compat.saved_tensor_hooks():
            leaving = {storage for each, may_leave in given if may_leave for storage in _storages(each)} - staying
            for saved in extras.checkpoint_inputs():
                saved.register_hooks(lambda each: self._pack(each, not leaving.isdisjoint(_storages(each))), _unpack)
            leaving.clear()  # autograd keeps the hooks
            yield
            return
        with torch.autograd.graph.saved_tensors_hooks(
            lambda each: self._pack(each, staying.isdisjoint(_storages(each))), _unpack
        ):
            yield
        staying.clear()

    def _pack(self, tensor: Tensor, may_leave: bool) -> Any:
        # Under hooks autograd no longer notices an edit of a saved tensor. The witness shares its version counter.
        witness, version = tensor.detach(), compat.version_of(tensor)
        is_plain = type(tensor) is Tensor and _is_dense(tensor) and not (tensor.is_conj() or tensor.is_neg())
        if not (may_leave and is_plain and tensor.device == self._device and tensor.numel()):
            return witness, version, lambda: witness
        storage, form = tensor.untyped_storage(), (tensor.storage_offset(), tensor.shape, tensor.stride())
        stored = self._by_storage.get(id(storage))
        if stored is None or stored.original() is not storage or stored.version != version:
            stored = self._by_storage[id(storage)] = _Stored(storage, version)
            self._queue.append(weakref.ref(stored))
        witness.data = tensor.new_empty(0)

        def restore() -> Tensor:
            self._fetch(stored)
            stored.wait()
            return witness.new_empty(0).set_(stored.on_device, *form)

        return witness, version, restore

    def _send(self, goal: int, most: int) -> Batch:
        batch, gone = Batch(), self.gone
        while gone < goal and self._queue:
            if (stored := self._queue[0]()) and stored.on_device is not None:
                if (offset := self._first_gap(stored.nbytes)) + stored.nbytes > most:
                    break
                self._offsets[stored], gone = offset, gone + stored.nbytes
                self._copy(stored, to_host=True)
                batch.append(self._queue[0])
            self._queue.popleft()
        return batch

    def _let_go(self, batch: Batch) -> None:
        for stored in _alive(batch):
            if stored in self._offsets:  # or backward has asked for it since
                stored.wait()
                stored.on_device = None

    def _fetch(self, stored: _Stored) -> None:
        """Starts the way back. If the memory was never freed, because others hold it too, that takes no copy."""
        if stored not in self._offsets:
            return
        if stored.on_device is None:
            stored.on_device = stored.original()
        if stored.on_device is None:
            stored.on_device = torch.empty(stored.nbytes, dtype=torch.uint8, device=self._device).untyped_storage()
            stored.stream = _current_stream(self._device)
            self._copy(stored, to_host=False)
        del self._offsets[stored]

    def _first_gap(self, nbytes: int) -> int:
        end = 0
        for offset, size in sorted((offset, each.nbytes) for each, offset in list(self._offsets.items())):
            if offset - end >= nbytes:
                break
            end = offset + size + -size % _ALIGNMENT
        return end

    def _copy(self, stored: _Stored, to_host: bool) -> None:
        rest, offset = torch.empty(0, dtype=torch.uint8, device=self._device), self._offsets[stored]
        rest.set_(stored.on_device)
        while len(self.chunks) * _CHUNK < offset + stored.nbytes:
            self.chunks.append(self._offload.empty_on_host(torch.empty(_CHUNK, dtype=torch.uint8, device="meta")))
        with self._offload.beside_compute("activations", stored.stream) as stored.copy:
            while len(rest):
                on_host = self.chunks[offset // _CHUNK][offset % _CHUNK :][: len(rest)]
                piece, rest, offset = rest[: len(on_host)], rest[len(on_host) :], offset + len(on_host)
                on_host.copy_(piece, non_blocking=True) if to_host else piece.copy_(on_host, non_blocking=True)


@compat.never_compiled
def _unpack(packed: Any) -> Tensor:
    witness, version, restore = packed
    tensor = restore()
    if compat.version_of(witness) != version:
        raise RuntimeError(
            f"a tensor of shape {tuple(tensor.shape)} that backward needs has been modified by an inplace operation "
            "since forward saved it. Edit a clone(), or call backward() first."
        )
    return tensor


def _alive(batch: Iterable[weakref.ref[_Stored]]) -> Iterator[_Stored]:
    return filter(None, (each() for each in batch))


def _current_stream(device: torch.device) -> Any:
    return torch.cuda.current_stream(device) if device.type == "cuda" else None


def _is_activation(tensor: Tensor) -> bool:
    return tensor.requires_grad and not isinstance(tensor, torch.nn.Parameter)


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested


def _storages(tensor: Any) -> list[torch.UntypedStorage]:
    if compat.is_traceable_wrapper_subclass(tensor):
        return [storage for inner in compat.inner_tensors(tensor) for storage in _storages(inner)]
    return [tensor.untyped_storage()] if isinstance(tensor, Tensor) and _is_dense(tensor) else []
