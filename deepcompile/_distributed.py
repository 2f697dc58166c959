"""Starts the default process group."""

import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist


def init_distributed(dist_backend: str | None = None, *, timeout: timedelta | float | None = None) -> torch.device:
    """Starts the default process group, unless there is one, and returns this rank's device.

    The group uses NCCL on GPUs and gloo on CPUs; "gloo" means CPUs on a GPU machine too. Without torchrun
    it is a world of one. `timeout` is a timedelta or a number of seconds.
    """
    if dist_backend not in (None, "nccl", "gloo"):
        raise ValueError(f'dist_backend must be "nccl", "gloo" or None, not {dist_backend!r}.')
    if dist.is_initialized():
        on_gpu = torch.cuda.is_available() and dist.get_backend() != "gloo"
    else:
        on_gpu = dist_backend == "nccl" or (dist_backend is None and torch.cuda.is_available())
    device = _claim_gpu() if on_gpu else torch.device("cpu")
    if dist.is_initialized():
        return device
    options: dict[str, Any] = {"device_id": device} if on_gpu else {}
    if timeout is not None:
        options["timeout"] = timeout if isinstance(timeout, timedelta) else timedelta(seconds=timeout)
    if "RANK" not in os.environ and int(os.environ.get("WORLD_SIZE", "1")) == 1:
        options |= {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    elif (attempt := int(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"))) and os.environ.get(
        "GROUP_WORLD_SIZE"
    ) == "1":
        # torchrun keeps its store across restarts, with the dead ranks' addresses in it. Several nodes
        # count their restarts apart, and need TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 instead.
        store, rank, size = next(dist.rendezvous("env://", timeout=options.get("timeout", dist.default_pg_timeout)))
        options |= {"store": dist.PrefixStore(f"attempt-{attempt}", store), "rank": rank, "world_size": size}
    dist.init_process_group("nccl" if on_gpu else "gloo", **options)
    return device


def _claim_gpu() -> torch.device:
    count = torch.cuda.device_count()
    if count == 0:
        raise RuntimeError('NCCL needs a CUDA device, and torch sees none. Use init_distributed("gloo").')
    index = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device()))
    if index >= count > 1:
        raise RuntimeError(f"local rank {index} has no GPU: this node has {count}. Lower --nproc-per-node.")
    torch.cuda.set_device(index % count)  # a launcher may show each rank only its own GPU
    return torch.device("cuda", index % count)
