"""The ranks that save or load together, and errors that reach all of them."""

import contextlib
import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch.distributed as dist

from .ranks import Ranks


class Peers:
    """Unlike `Ranks`, it needs no C++ runtime, which a model that was never prepared doesn't have."""

    def __init__(self, group: dist.ProcessGroup | None = None) -> None:
        self._group = group
        self.rank, self.size = (dist.get_rank(group), dist.get_world_size(group)) if dist.is_initialized() else (0, 1)

    @staticmethod
    def spanning(groups: Sequence[Ranks]) -> "Peers":
        """The largest of the groups that a model's parts were prepared on, or else the default group."""
        for ranks in groups:
            if ranks.size > 1 and not _is_alive(ranks.group):
                raise RuntimeError(
                    f"rank {ranks.rank}: the process group that this model was prepared on has been destroyed, so its "
                    "ranks can't save or load together. Do that before destroy_process_group()."
                )
        largest = max(groups, key=lambda ranks: ranks.size).group if groups else None
        return Peers(largest if _is_alive(largest) else None)

    def gather(self, value: Any, *, rank0_only: bool = False) -> list[Any]:
        """Every rank's value, by rank. With `rank0_only`, for large values, other ranks get an empty list."""
        values = [] if rank0_only and self.rank else [value] * self.size
        if self.size > 1 and rank0_only:
            dist.gather_object(value, values or None, group=self._group, group_dst=0)
        elif self.size > 1:
            dist.all_gather_object(values, value, self._group)
        return values

    def difference(self, lines: Sequence[str]) -> str | None:
        """Describes a line that only some ranks have."""
        digests = self.gather(hashlib.sha256(repr(sorted(set(lines))).encode()).digest())
        if not (other := next((rank for rank, digest in enumerate(digests) if digest != digests[0]), 0)):
            return None
        gathered = self.gather(lines if self.rank in (0, other) else None)
        odd = set(gathered[0]) ^ set(gathered[other])
        rank, line = next((rank, line) for rank in (0, other) for line in gathered[rank] if line in odd)
        return f"rank {rank} has {line}, but rank {other - rank} doesn't"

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


def _is_alive(group: dist.ProcessGroup | None) -> bool:
    with contextlib.suppress(ValueError):
        return group is not None and bool(dist.get_backend(group))
    return False
