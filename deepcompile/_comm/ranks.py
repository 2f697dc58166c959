"""The ranks of one process group, as the runtime sees them."""

import hashlib
import secrets
import threading
import weakref
from collections.abc import Sequence
from concurrent.futures import Future
from datetime import timedelta

import torch
import torch.distributed as dist

from .._base import compat, forks, ops
from . import launcher

_CONNECT_SECONDS = 30.0  # once all ranks have arrived; larger groups get longer


class Ranks:
    """One data-parallel group, with the channel on which its hosts agree. See csrc/compile/channel.h."""

    def __init__(self, group: dist.ProcessGroup | None, device: torch.device) -> None:
        self.rank, self.size = (group.rank(), group.size()) if group else (0, 1)
        self._group = weakref.ref(group) if group else None
        gloo, control = False, None
        if group and self.size > 1 and dist.get_backend(group) != "fake":
            gloo = _backend_for(group, device) == "gloo"
            # A store may hold the keys of an earlier group. Summing a new prefix also waits for every rank.
            nonce = torch.tensor([secrets.randbits(40)], device=device)
            self.all_reduce(nonce)
            store = dist.PrefixStore(f"deepcompile-{nonce.item()}", group.get_group_store())
            control = _connect_promptly(store, self.rank, self.size, compat.group_timeout(group, device))
            forks.keep_in_children(group)
        self.channel = ops.load().Channel(group, gloo, control)
        self._alone = control is None
        forks.keep_in_children(self)

    @property
    def group(self) -> dist.ProcessGroup | None:
        return self._group() if self._group else None

    def _live_group(self) -> dist.ProcessGroup:
        if (group := self.group) is None:  # torch would take None for the default group, which may be a new one
            raise RuntimeError("this model's process group has been destroyed. Call destroy_process_group() last.")
        return group

    def meet(self, purpose: str) -> None:
        """Call it before any collective below. Raises on all ranks unless all are here for this purpose."""
        self.channel.meet(purpose)

    def broadcast(self, tensor: torch.Tensor) -> None:
        """Gives every rank rank 0's values."""
        if self.size > 1 and tensor.numel():
            dense = tensor.contiguous()
            dist.broadcast(dense.view(-1).view(torch.uint8), group=self._live_group(), group_src=0)
            if dense is not tensor:
                tensor.copy_(dense)

    def all_reduce(self, tensor: torch.Tensor) -> None:
        if self.size > 1:
            dist.all_reduce(tensor, group=self._live_group())

    def maximum(self, values: Sequence[int], purpose: str) -> list[int]:
        tensor = torch.tensor(values, dtype=torch.int64, device="cpu")
        self.channel.exchange(tensor, purpose)
        return tensor.tolist()

    def collect(self, text: str, purpose: str) -> list[str]:
        """Every rank's text, by rank."""
        if self._alone:
            return [text] * self.size
        data = text.encode()
        rows = torch.zeros(self.size, *self.maximum([len(data)], purpose), dtype=torch.uint8, device="cpu")
        rows[self.rank, : len(data)] = torch.tensor(list(data), dtype=torch.uint8, device="cpu")
        self.channel.exchange(rows, purpose)
        return [bytes(row).rstrip(b"\0").decode() for row in rows.tolist()]

    def first_difference(self, lines: Sequence[str], purpose: str) -> str | None:
        """The first line that is not the same on all ranks, as two of them have it."""
        (count,) = self.maximum([len(lines)], purpose)
        lines = [*lines, *["nothing more"] * (count - len(lines))]
        hashes = [int.from_bytes(hashlib.sha256(line.encode()).digest()[:7]) for line in lines]
        bounds = self.maximum([*hashes, *(-value for value in hashes)], purpose)
        for index, line in enumerate(lines):
            if bounds[index] != -bounds[count + index]:
                texts = self.collect(line, purpose)
                other = next(rank for rank, text in enumerate(texts) if text != texts[0])
                return f"rank 0 has {texts[0]}, but rank {other} has {texts[other]}"
        return None


_known: weakref.WeakKeyDictionary[dist.ProcessGroup, dict[str, Ranks]] = weakref.WeakKeyDictionary()


def ranks_of(group: dist.ProcessGroup | None, device: torch.device) -> Ranks:
    """Collective on its first call for a group."""
    if group is None and not dist.is_initialized():
        if evidence := launcher.company():
            raise RuntimeError(
                f"this process is one of several ({evidence}), but there is no process group, so gradients would "
                f"not be averaged. Call deepcompile.init_distributed() first. {launcher.TO_RUN_ALONE}"
            )
        return Ranks(None, device)
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, dist.ProcessGroup):
        raise ValueError(f"process_group must be a process group that this rank is in, not {group!r}.")
    by_device = _known.setdefault(group, {})
    if device.type not in by_device:
        by_device[device.type] = Ranks(group, device)
    return by_device[device.type]


def _control_group(store: dist.Store, rank: int, size: int, timeout: timedelta) -> dist.ProcessGroupGloo:
    """Returns once this rank's connections are open."""
    return dist.ProcessGroupGloo(store, rank, size, timeout)


def _connect_promptly(store: dist.Store, rank: int, size: int, timeout: timedelta) -> dist.ProcessGroupGloo:
    """Gloo has one timeout for connecting and for messages, which must outlast compiling. So a thread connects."""
    control: Future[dist.ProcessGroupGloo] = Future()

    def connect() -> None:
        try:
            control.set_result(_control_group(store, rank, size, timeout))
        except Exception as error:
            control.set_exception(error)

    threading.Thread(target=connect, daemon=True).start()  # an executor's thread would hold up the exit
    try:
        return control.result(_CONNECT_SECONDS * (1 + size / 32))
    except (RuntimeError, TimeoutError) as error:
        raise RuntimeError(
            f"rank {rank}: can't connect to the other ranks over gloo, which carries control messages even when "
            "tensors go over NCCL. Gloo listens at the address of the host's name, which is often loopback. On every "
            "node, set GLOO_SOCKET_IFNAME to a network interface that the other nodes can reach, such as eth0.\n"
            f"{str(error) or 'The other ranks did not answer.'}"
        ) from error


def _backend_for(group: dist.ProcessGroup, device: torch.device) -> str:
    backends = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))
    if device.type not in backends:
        raise RuntimeError(
            f"the model is on {device}, which the process group ({dist.get_backend(group)}) can't reach. "
            "Move it to the device that init_distributed() returns, or pass that to prepare() as device=."
        )
    return backends[device.type]
