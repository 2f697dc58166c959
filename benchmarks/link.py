"""An emulated link under a fake process group, so that one GPU can play rank 0 of a job that waits for its wire.

It replaces c10d's kernels, so every contender pays alike. A collective holds some SMs for the latency plus its bytes
over the bandwidth, and moves those bytes through the GPU's memory. Each level of the link serves one at a time.
All ranks count as holding this rank's values: a gather repeats its shard, and a reduction gives its own part.
"""

import collections
import ctypes
import hashlib
import math
import os
import subprocess
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

KERNEL = "emulated_link"
WORD = 16  # bytes that a thread moves at a time
SOURCE = r"""
#include <cstdint>

__device__ uint64_t clock_ns() {
  uint64_t ns;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(ns));
  return ns;
}

// Reads `reads` parts of `words` each, copies the first to `writes` parts, and holds its SMs until `ns` have passed.
__global__ void __launch_bounds__(1024)
emulated_link(uint4* target, const uint4* source, long words, int reads, int writes, uint64_t ns) {
  const uint64_t end = clock_ns() + ns;
  for (long word = blockIdx.x * 1024L + threadIdx.x; word < words; word += gridDim.x * 1024L) {
    const uint4 own = source[word];
    unsigned bits = 0;
#pragma unroll 8
    for (int part = 1; part < reads; ++part) {
      const uint4 other = source[part * words + word];
      bits |= other.x | other.y | other.z | other.w;
    }
    if (bits == 0x9e3779b9u) __nanosleep(1);  // or the compiler would drop those reads
    for (int part = 0; part < writes; ++part) target[part * words + word] = own;
  }
  while (clock_ns() < end) __nanosleep(1000);
}

extern "C" int launch(uint4* target, uint4* source, long words, int reads, int writes, uint64_t ns, int sms,
                      cudaStream_t stream) {
  emulated_link<<<sms, 1024, 0, stream>>>(target, source, words, reads, writes, ns);
  return cudaGetLastError();
}
"""


@dataclass(frozen=True)
class Level:
    gb_per_s: float  # NCCL's "bus bandwidth": what each rank sends
    latency_us: float = 20
    sms: int | None = None  # by default as many as NCCL takes at such a speed

    @property
    def held_sms(self) -> int:
        return self.sms or (24 if self.gb_per_s > 100 else 8)


@dataclass(frozen=True)
class Link:
    inside: Level  # a node
    between: Level | None = None  # nodes, for a group that has each node's network to itself
    node_size: int = 8
    round_trip_us: float = 50  # between two hosts

    def route(self, members: Sequence[int]) -> tuple[Level, float]:
        """The level that a group pays, and its share of that. Groups with few ranks on each node run side by side."""
        nodes = len({rank // self.node_size for rank in members})
        if self.between is None or nodes == 1:
            return self.inside, 1
        return self.between, len(members) / nodes / self.node_size

    def exchange_seconds(self, ranks: int) -> float:
        """What it takes all hosts to agree on something."""
        return math.log2(ranks) * self.round_trip_us / 1e6


@dataclass
class Traffic:
    collectives: int = 0
    nbytes: float = 0
    seconds: float = 0


class Arrival(dist.Work):
    """A collective on its way. Like NCCL's, it holds its tensors until a stream has waited for it."""

    def __init__(self, event: torch.cuda.Event | None, tensors: object) -> None:
        super().__init__()
        self._event, self._tensors = event, tensors

    def wait(self, timeout: object = None) -> bool:
        if self._event is not None:
            self._event.wait()
        self._tensors = None
        return True


def build_kernel() -> Path:
    """Compiles the kernel for this GPU, once. It needs nvcc."""
    arch = "sm_{}{}".format(*torch.cuda.get_device_capability(0))
    path = Path(tempfile.gettempdir(), f"{KERNEL}-{arch}-{hashlib.sha256(SOURCE.encode()).hexdigest()[:8]}.so")
    if not path.exists():
        draft = path.with_suffix(f".{os.getpid()}")
        command = ["nvcc", "-x", "cu", "-O2", "-shared", "-Xcompiler", "-fPIC", f"-arch={arch}", "-o", draft, "-"]
        subprocess.run(command, input=SOURCE, text=True, check=True)
        draft.replace(path)
    return path


class Emulator:
    """Takes over this process's collectives on one type of device. On a CPU they sleep, and overlap nothing."""

    def __init__(self, link: Link, device: str) -> None:
        self.link, self.traffic = link, Traffic()
        self._on_gpu = device == "cuda"
        self._arrivals: collections.deque[Arrival] = collections.deque(maxlen=4096)  # C++ drops their Python halves
        if self._on_gpu:
            self._launch = ctypes.CDLL(str(build_kernel())).launch
            pointer, count = ctypes.c_void_p, ctypes.c_int
            self._launch.argtypes = [pointer, pointer, ctypes.c_long, count, count, ctypes.c_uint64, count, pointer]
            self._queues = torch.cuda.Stream(priority=-1), torch.cuda.Stream(priority=-1)  # inside, between
        self._library = torch.library.Library("c10d", "IMPL")
        for name, kernel in self._kernels().items():
            # After a graph break Dynamo would trace it, as it would any Python function.
            self._library.impl(name, torch.compiler.disable(kernel), device.upper(), allow_override=True)

    def drain(self) -> None:
        """Lets go of the collectives that nobody has waited for, such as a discarded model's early gathers."""
        for arrival in self._arrivals:
            arrival.wait()

    def _kernels(self) -> dict[str, Any]:
        """By c10d's schemas. The dispatcher leaves out trailing arguments that have their defaults."""

        def gather(wholes: Any, shards: Any, group: Any, async_op: bool = True, timeout: int = -1) -> Any:
            return self._send(wholes, shards, group, async_op)

        def scatter(shards: Any, wholes: Any, group: Any, op: Any, async_op: bool = True, timeout: int = -1) -> Any:
            return self._send(shards, wholes, group, async_op)

        def all_reduce(tensors: Any, group: Any, op: Any, sparse: Any, async_op: bool = True, timeout: int = -1) -> Any:
            return tensors, self._send(tensors, tensors, group, async_op, passes=2)

        def broadcast(tensors: Any, group: Any, root: int, index: int, async_op: bool = True, timeout: int = -1) -> Any:
            return tensors, self._send(tensors, tensors, group, async_op)

        def all_to_all(received: Tensor, sent: Tensor, group: Any, *rest: Any) -> Any:
            return self._send([received], [sent], group, rest[2] if rest[2:] else True)

        return {
            "_allgather_base_": lambda whole, shard, *rest: (whole, gather([whole], [shard], *rest)),
            "_reduce_scatter_base_": lambda shard, whole, *rest: (shard, scatter([shard], [whole], *rest)),
            "allgather_into_tensor_coalesced_": gather,
            "reduce_scatter_tensor_coalesced_": scatter,
            "allreduce_": all_reduce,
            "broadcast_": broadcast,
            "alltoall_base_": all_to_all,
        }

    def _send(self, targets: list[Tensor], sources: list[Tensor], group: Any, is_async: bool, passes: int = 1) -> Any:
        members = dist.get_process_group_ranks(dist.ProcessGroup.unbox(group))
        level, share = self.link.route(members)
        latency, event = level.latency_us / 1e6, None
        for target, source in zip(targets, sources, strict=True):
            nbytes = passes * max(target.nbytes, source.nbytes) * (len(members) - 1) / len(members)
            seconds, latency = latency + nbytes / (share * level.gb_per_s * 1e9), 0
            self.traffic.nbytes += nbytes
            self.traffic.seconds += seconds
            event = self._carry(target, source, level, seconds)
        self.traffic.collectives += 1
        self._arrivals.append(arrival := Arrival(event, (targets, sources)))
        if not is_async:
            arrival.wait()
        return arrival.boxed()

    def _carry(self, target: Tensor, source: Tensor, level: Level, seconds: float) -> torch.cuda.Event | None:
        """Fills the target with the source's first part, over and over, and takes that long."""
        into, out_of = target.data_ptr(), source.data_ptr()
        part = min(target.nbytes, source.nbytes)
        in_words = part > 0 and not any(each % WORD for each in (part, into, out_of))
        if not (self._on_gpu and in_words and target.nbytes % part == source.nbytes % part == 0):
            if part and (into != out_of or target.nbytes > part):
                _repeat_into(target, source)
            part = 0
        if not self._on_gpu:
            return time.sleep(seconds)
        queue = self._queues[level is self.link.between]
        queue.wait_stream(torch.cuda.current_stream())
        counts = (part // WORD, source.nbytes // part, target.nbytes // part) if part else (0, 0, 0)
        if error := self._launch(into, out_of, *counts, int(seconds * 1e9), level.held_sms, queue.cuda_stream):
            raise RuntimeError(f"the link's kernel did not start: CUDA error {error}")
        return queue.record_event()


def _repeat_into(target: Tensor, source: Tensor) -> None:
    flat, part = target.data.view(-1), source.data.view(-1)[: target.numel()].clone()
    rest = flat.numel() % part.numel()
    flat[rest:].view(-1, part.numel()).copy_(part)
    flat[:rest].copy_(part[:rest])
