"""Starts the default process group."""

import itertools
import os
from collections.abc import Iterator
from datetime import timedelta
from typing import cast

import torch
import torch.distributed as dist

from ..limits import brief, is_number, plain
from . import launch_order, launcher

# Under torchrun a later group, as in a sweep, gets a fresh prefix in the first one's store. A second rendezvous
# could read the first group's addresses, or reach its store just as rank 0 closes it.
_first_stores: dict[str, tuple[dist.Store, Iterator[int]]] = {}  # by address, with a count of the later groups


def init_distributed(dist_backend: str | None = None, *, timeout: timedelta | float | None = None) -> torch.device:
    """Starts the default process group, unless there is one, and returns this rank's device.

    The group uses NCCL on GPUs and gloo on CPUs; "gloo" means CPUs on a GPU machine too. Without a launcher
    it is a world of one. `timeout` is a timedelta or a number of seconds.
    """
    if dist_backend not in (None, "nccl", "gloo"):
        raise ValueError(f'dist_backend must be "nccl", "gloo" or None, not {brief(dist_backend)}.')
    timeout = None if timeout is None else _duration(timeout)
    if dist.is_initialized():
        on_gpu = torch.cuda.is_available() and dist.get_backend() != "gloo"
    else:
        on_gpu = dist_backend == "nccl" or (dist_backend is None and torch.cuda.is_available())
    device = _claim_gpu() if on_gpu else torch.device("cpu")
    if dist.is_initialized():
        return device
    rank, size = launcher.rank_and_size()
    start_group(device, _store(size, timeout or dist.default_pg_timeout), rank, size, timeout)
    if size > 1 and dist.is_torchelastic_launched():
        store = cast(dist.ProcessGroup, dist.group.WORLD).get_group_store()
        _first_stores.setdefault(_address(), (store, itertools.count()))
    return device


def start_group(
    device: torch.device, store: dist.Store | None, rank: int, size: int, timeout: timedelta | None
) -> None:
    """Starts the default process group for ranks that compute on `device`."""
    backend, bound = ("nccl", device) if device.type == "cuda" else ("gloo", None)
    if bound:
        launch_order.request()
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout, device_id=bound)


def _duration(timeout: timedelta | float) -> timedelta:
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else plain(timeout)
    if not is_number(seconds, 0.001, 1e9):  # torch counts whole milliseconds, and its clocks overflow at 9e9 s
        raise ValueError(f"timeout must be a timedelta or a number, from 0.001 to 1e+09 seconds, not {brief(timeout)}.")
    return timedelta(seconds=seconds)


def _address() -> str:
    return f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"


def _store(size: int, timeout: timedelta) -> dist.Store | None:
    """The store in which the ranks meet. None leaves it to torch's rendezvous at MASTER_ADDR."""
    if size == 1:
        return dist.HashStore()
    if _address() in _first_stores:
        store, later_groups = _first_stores[_address()]
        store.set_timeout(timeout)
        return dist.PrefixStore(f"group-{next(later_groups)}", store)
    attempt = int(os.environ.get("TORCHELASTIC_RESTART_COUNT") or 0)
    if attempt and os.environ.get("GROUP_WORLD_SIZE") == "1":
        # torchrun keeps its store across restarts, with the dead ranks' addresses in it. Several nodes
        # count their restarts apart, and need TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 instead.
        store, _, _ = next(dist.rendezvous("env://", timeout=timeout))
        return dist.PrefixStore(f"attempt-{attempt}", store)
    return None


def _claim_gpu() -> torch.device:
    """The GPU that the job has chosen, or else the local rank's."""
    count = torch.cuda.device_count()
    if count == 0:
        raise RuntimeError('NCCL needs a CUDA device, and torch sees none. Use init_distributed("gloo").')
    bound = getattr(dist.group.WORLD, "bound_device_id", None)
    # Every process starts on GPU 0, so only another current device shows that set_device() was called.
    index = bound.index if bound else torch.cuda.current_device()
    if not bound and index == 0 and count > 1:  # a launcher may show each rank only its own GPU
        index = launcher.place().local_rank or 0
    if index >= count:
        raise RuntimeError(f"local rank {index} has no GPU: this node has {count}. Lower --nproc-per-node.")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)
