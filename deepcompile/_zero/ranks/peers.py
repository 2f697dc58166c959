"""Agreement on Python objects: on values, on differences, and on errors."""

import contextlib
import hashlib
import itertools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist


class Peers:
    """The ranks of one process group, or with None a world of one. It needs no C++ runtime."""

    def __init__(self, group: dist.ProcessGroup | None, device: torch.device) -> None:
        self.rank, self.size, self.device = group.rank() if group else 0, group.size() if group else 1, device
        self._group = weakref.ref(group) if group else lambda: None  # so that destroy_process_group() really ends it
        self.is_fake = self.size > 1 and dist.get_backend(group) == "fake"  # one process plays one rank, for timings
        self._alone = self.size == 1 or self.is_fake
        self.speaks = self.rank == 0 or self._alone  # its values are the ones that a broadcast gives

    @property
    def has_group(self) -> bool:
        with contextlib.suppress(ValueError):  # torch no longer knows it
            return self._group() is not None and bool(dist.get_backend(self._group()))
        return False

    @property
    def group(self) -> Any:
        if not self.has_group:
            raise RuntimeError("this model's process group has been destroyed. Call destroy_process_group() last.")
        return self._group()

    def gather(self, value: Any, *, rank0_only: bool = False) -> list[Any]:
        """Every rank's value, by rank. With `rank0_only`, for large values, other ranks get an empty list."""
        values = [] if rank0_only and self.rank else [value] * self.size
        if self._alone:
            return values
        group = self.group
        try:
            with torch.cuda.device(self.device if self.device.type == "cuda" else -1):  # NCCL sends objects from there
                if rank0_only:
                    dist.gather_object(value, values or None, group=group, group_dst=0)
                else:
                    dist.all_gather_object(values, value, group)
        except RuntimeError as error:
            raise RuntimeError(
                f"rank {self.rank}: gave up waiting for the other ranks. Another rank has died, raised or stalled: "
                f"look at its output. Or it never makes this call, which every rank must.\n{error}"
            ) from error
        return values

    def first_difference(self, lines: Sequence[str]) -> str | None:
        """The first line that is not the same on all ranks, as two of them have it."""
        digests = self.gather(hashlib.sha256(repr(list(lines)).encode()).digest())
        if not (other := next((rank for rank, digest in enumerate(digests) if digest != digests[0]), 0)):
            return None
        gathered = self.gather(lines if self.rank in (0, other) else None)
        pairs = itertools.zip_longest(gathered[0], gathered[other], fillvalue="nothing more")
        return next(f"rank 0 has {ours}, but rank {other} has {theirs}" for ours, theirs in pairs if ours != theirs)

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
