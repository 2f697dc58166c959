"""The background writers' own connections, which neither disturb training nor end with its process group."""

import contextlib
import pickle
import weakref
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from ..._torch import compat, forks
from ..._zero.ranks.peers import Peers
from ..._zero.ranks.ranks import connect_gloo

# By process group, the connections of its last save. New ones would leave their addresses in the store for good.
_spares: weakref.WeakKeyDictionary[dist.ProcessGroup, list[Any]] = weakref.WeakKeyDictionary()


class WriterPeers(Peers):
    """The ranks of `peers`, for one save. Values travel along a binomial tree, whose root is rank 0."""

    def __init__(self, peers: Peers, name: str) -> None:
        """Connects the writers. Collective. `name` is the same on all ranks, and new to the group's store."""
        super().__init__(None, torch.device("cpu"))
        self.rank, self.size, self._alone = peers.rank, peers.size, peers._alone
        reach = self.rank & -self.rank or self.size  # the lowest bit: how many ranks the subtree spans
        self._parent = self.rank - reach
        distances = [2**bit for bit in range(self.size.bit_length())]
        self._children = [self.rank + each for each in distances if each < min(reach, self.size - self.rank)]
        self._gloo: Any = None
        if not self._alone:
            group = peers.group
            self._spares = _spares.setdefault(group, [])
            self._gloo = self._spares.pop() if self._spares else None
            if not all(peers.gather(self._gloo is not None)):
                reached = torch.device(dist.get_backend_config(group).partition(":")[0])  # the model's may not be
                # This connects the ranks that are a power of two apart, so the writers never need the store.
                self._gloo = connect_gloo(name, self.rank, self.size, compat.group_timeout(group, reached))
                forks.keep_in_children(self._gloo)

    def gather(self, value: Any, *, rank0_only: bool = False) -> list[Any]:
        if self._alone:
            return super().gather(value, rank0_only=rank0_only)
        try:
            values = [value, *(each for child in self._children for each in self._receive(child))]
            if self.rank:
                self._send(values, self._parent)
                values = [] if rank0_only else self._receive(self._parent)
            for child in () if rank0_only else self._children:
                self._send(values, child)
        except RuntimeError as error:
            self._gloo = None  # closing the connections tells the rest of the tree
            raise RuntimeError(
                f"rank {self.rank}: gave up waiting for the other ranks' writers. Another rank has died or stalled: "
                f"look at its output.\n{error}"
            ) from None
        return values

    @contextlib.contextmanager
    def closing(self) -> Iterator[None]:
        """Hands the connections on to the next save, or closes them if this one failed."""
        succeeded = False
        try:
            yield
            succeeded = True
        finally:
            if self._gloo is not None:
                with contextlib.suppress(RuntimeError):  # closing drops what is unsent, so the children answer first
                    self.gather(None, rank0_only=True)
            if succeeded and self._gloo is not None:
                self._spares.append(self._gloo)
            self._gloo = None

    def _send(self, values: list[Any], rank: int) -> None:
        data = torch.frombuffer(bytearray(pickle.dumps(values)), dtype=torch.uint8)
        for message in (torch.tensor([len(data)]), data):
            self._gloo.send([message], rank, 0).wait()

    def _receive(self, rank: int) -> list[Any]:
        size = torch.zeros(1, dtype=torch.int64)
        self._gloo.recv([size], rank, 0).wait()
        data = torch.empty(int(size), dtype=torch.uint8)
        self._gloo.recv([data], rank, 0).wait()
        return pickle.loads(data.numpy().data)
