"""All of capture() that needs CUDA."""

import contextlib
import ctypes
import gc
import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..._torch import extras, forks


class Recorder:
    """Records CUDA graphs into one pool of memory. Nothing in it outlives a replay, so they can run in any order."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._stream = device, torch.cuda.Stream(device)
        self._pool: Any = None
        self._graphs: set[torch.cuda.CUDAGraph] = set()
        self.obstacle = configure_process()
        forks.keep_in_children(self)

    def record(self, body: Callable[[], None]) -> torch.cuda.CUDAGraph:
        """Records the body's kernels without running them. Raises if it waits for the device."""
        if not self._graphs:  # a pool ends with its last graph
            self._pool = torch.cuda.graph_pool_handle()
        graph = torch.cuda.CUDAGraph()
        gc.collect()  # freeing an old model's graphs or mapped memory waits for the device, which would spoil this
        torch.cuda.synchronize(self.device)
        torch.cuda.empty_cache()  # the pool can't use what plain runs have cached
        with torch.cuda.stream(self._stream):
            # Other threads, such as a DataLoader's and NCCL's watchdog, go on using CUDA.
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                with _refusing_to_wait():
                    body()
            except BaseException:
                with contextlib.suppress(RuntimeError):  # the first error is the one to report
                    self._end(graph)
                graph.reset()
                raise
            self._end(graph)
        self._graphs.add(graph)
        return graph

    def _end(self, graph: torch.cuda.CUDAGraph) -> None:
        extras.free_blas_workspaces()  # this stream's are in the pool
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")
            try:
                graph.capture_end()
            except RuntimeError:
                # Torch's allocator and generator still believe that they are being recorded.
                extras.stop_allocating_to_pool(self.device, self._pool)
                empty = torch.cuda.CUDAGraph()
                empty.capture_begin(capture_error_mode="thread_local")
                empty.capture_end()
                raise

    def discard(self, graph: Any) -> None:
        torch.cuda.synchronize(self.device)
        self._graphs.discard(graph)
        graph.reset()

    def upload(self, rows: list[Any], table: Tensor) -> None:
        table.copy_(torch.tensor(rows, dtype=table.dtype, device="cpu").pin_memory(), non_blocking=True)

    def live_addresses(self) -> set[int]:
        blocks = [block for segment in torch.cuda.memory_snapshot() for block in segment["blocks"]]
        return {block["address"] for block in blocks if block["state"] == "active_allocated"}


def configure_process() -> str | None:
    """Readies this process for recordings, or tells why it can make none."""
    if (allocator := torch.cuda.get_allocator_backend()) != "native":
        return (
            f"the {allocator} allocator can't tell which tensors it keeps. Use torch's own, with no backend in "
            "PYTORCH_CUDA_ALLOC_CONF or PYTORCH_ALLOC_CONF."
        )
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return None
    # NCCL registers a recorded collective's buffers together with the node's other ranks, which would wait forever for
    # one whose recording has stopped. It reads the variable once: at its first recording, or without local
    # registration at its first collective.
    if _nccl_setting("GRAPH_REGISTER") is None and _nccl_setting("LOCAL_REGISTER") != "0":
        os.environ["NCCL_GRAPH_REGISTER"] = "0"
    if _nccl_setting("GRAPH_REGISTER") != "0":
        return "NCCL would hang if one rank's recording failed. Start the job with NCCL_GRAPH_REGISTER=0."
    return None


def _nccl_setting(name: str) -> str | None:
    """Reads a variable from the C library's environment. NCCL copies nccl.conf there, unseen by os.environ."""
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_char_p
    return (getenv(f"NCCL_{name}".encode()) or b"").decode().strip() or None


def recorder_for(device: torch.device) -> Recorder | None:
    return Recorder(device) if device.type == "cuda" else None


@contextlib.contextmanager
def _refusing_to_wait() -> Iterator[None]:
    """Makes torch raise in place of waiting for the device, which would spoil the recording."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
