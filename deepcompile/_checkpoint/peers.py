"""The ranks that save or load together, and errors that reach all of them."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist


class Peers:
    """Unlike `Ranks`, it needs no C++ runtime, which a model that was never prepared doesn't have."""

    def __init__(self, group: dist.ProcessGroup | None = None) -> None:
        self.group = group
        self.rank, self.size = (dist.get_rank(group), dist.get_world_size(group)) if dist.is_initialized() else (0, 1)

    def gather(self, value: Any) -> list[Any]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.group)
        return values

    @contextlib.contextmanager
    def together(self, prefix: str = "") -> Iterator[None]:
        """Runs a block that doesn't communicate. If it fails on one rank, it raises on all."""
        failure = None
        try:
            yield
        except Exception as error:
            failure = error
        for rank, message in enumerate(self.gather(failure and (str(failure) or repr(failure)))):
            if message:
                raise RuntimeError(f"rank {rank}: {prefix}{message}") from failure
