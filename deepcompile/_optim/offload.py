"""Optimizer state in pinned host memory: copied in one bucket ahead of the update, and out behind it."""

import collections
import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .._base import forks
from .._base.kernels import on_device
from .._layout.memory import STAGED_BUCKETS

Flats = dict[str, Tensor]


class Offload:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.buckets: set[int] = set()  # whose state lives on the host
        self._on_gpu = device.type == "cuda"
        self._streams: dict[str, torch.cuda.Stream] = {}
        self._leaving: collections.deque[tuple[Any, Flats]] = collections.deque()
        forks.keep_in_children(self)

    def place(self, tensor: Tensor, bucket: int) -> Tensor:
        """A copy, where the bucket's state belongs."""
        if bucket not in self.buckets:
            return tensor.to(self.device, copy=True)
        with on_device(self.device):
            return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=self._on_gpu).copy_(tensor)

    def fetch(self, on_host: Flats) -> tuple[Any, Flats]:
        """Starts the copy to the device. Pass the result to arrive()."""
        while len(self._leaving) > STAGED_BUCKETS - 2:
            # Staging memory belongs to the compute stream, which may reuse it only once the copy is over.
            self.arrive(self._leaving.popleft())
        staged = {key: torch.empty_like(flat, device=self.device) for key, flat in on_host.items()}
        with self._beside_compute("in") as done:
            for key, flat in on_host.items():
                staged[key].copy_(flat, non_blocking=True)
        return done, staged

    def arrive(self, fetched: tuple[Any, Flats]) -> Flats:
        done, staged = fetched
        if done:
            done.wait()
        return staged

    def send_back(self, staged: Flats, on_host: Flats) -> None:
        with self._beside_compute("out") as done:
            for key, tensor in staged.items():
                on_host[key].copy_(tensor, non_blocking=True)
        self._leaving.append((done, staged))

    def finish_step(self) -> None:
        """Blocks the host, since the user may read or edit optimizer.state next."""
        for stream in self._streams.values():
            stream.synchronize()
        self._leaving.clear()

    @contextlib.contextmanager
    def _beside_compute(self, direction: str) -> Iterator[Any]:
        if not self._on_gpu:
            yield None
            return
        if direction not in self._streams:
            self._streams[direction] = torch.cuda.Stream(self.device)
        stream, done = self._streams[direction], torch.cuda.Event()
        stream.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(stream):
            yield done
            done.record()
