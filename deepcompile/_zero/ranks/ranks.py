"""The ranks of a model's process group, with the C++ objects through which its runtime reaches them."""

import secrets
import threading
import weakref
from collections.abc import Sequence
from concurrent.futures import Future
from datetime import timedelta
from typing import Any, cast

import torch
import torch.distributed as dist

from ..._torch import compat, forks, ops
from ..limits import brief
from . import launch_order, launcher
from .peers import Peers

_CONNECT_SECONDS = 30.0  # once all ranks have arrived; larger groups get longer
# By the default group, with which they end, and then by their ranks.
_coordinators: weakref.WeakKeyDictionary[Any, dict[tuple[int, ...], Any]] = weakref.WeakKeyDictionary()


class Ranks(Peers):
    """A model's ranks. Call meet() before any other collective, since one of them may be in the middle of a plan."""

    def __init__(self, group: dist.ProcessGroup | None, device: torch.device) -> None:
        super().__init__(group, device)
        core = ops.load()
        self.backend = "fake" if self._alone else backend_for(self.group, device)
        self.coordinator = core.Coordinator(core.Channel()) if self._alone else coordinator_of(self.group, device)
        self.collectives, self.alone = self.collectives_of(group), self.collectives_of(None)
        forks.keep_in_children(self)

    def collectives_of(self, group: dist.ProcessGroup | None) -> Any:
        """The C++ object that launches collectives in a group of some of these ranks. None is this rank alone."""
        if group and self.backend == "nccl":
            launch_order.note_use(group)
        return ops.load().Collectives(group, self.backend == "gloo", self.rank)

    def meet(self, purpose: str) -> None:
        """Raises on all ranks unless all are here for this purpose."""
        self.coordinator.meet(purpose)

    def maximum(self, values: Sequence[int], purpose: str) -> list[int]:
        """Each value's maximum over the ranks, by an exchange between the hosts."""
        return self.coordinator.channel.maximum(values, purpose)

    def broadcast(self, tensor: torch.Tensor, among: Any = None) -> None:
        """Gives every rank rank 0's values, or the ranks of some other collectives their first one's."""
        if self.size > 1 and tensor.numel():
            dense = tensor.contiguous()
            (among or self.collectives).broadcast(dense.detach().view(-1).view(torch.uint8), "rank 0's values")
            if dense is not tensor:
                tensor.copy_(dense)


_known: weakref.WeakKeyDictionary[dist.ProcessGroup, dict[torch.device, Ranks]] = weakref.WeakKeyDictionary()


def ranks_of(group: dist.ProcessGroup | None, device: torch.device) -> Ranks:
    """The Ranks of a process group, by default the world. Collective on its first call for a group."""
    if group is None and not dist.is_initialized():
        if evidence := launcher.company():
            raise RuntimeError(
                f"this process is one of several ({evidence}), but there is no process group, so gradients would "
                f"not be averaged. Call deepcompile.init_distributed() first. {launcher.TO_RUN_ALONE}"
            )
        return Ranks(None, device)
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, dist.ProcessGroup):
        raise ValueError(f"process_group must be a process group that this rank is in, not {brief(group)}.")
    by_device = _known.setdefault(group, {})
    if device not in by_device:
        by_device[device] = Ranks(group, device)
    return by_device[device]


def backend_for(group: dist.ProcessGroup, device: torch.device) -> str:
    backends = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))
    if device.type not in backends:
        raise RuntimeError(
            f"the model is on {device}, which the process group ({dist.get_backend(group)}) can't reach. "
            "Move it to the device that init_distributed() returns, or pass that to prepare() as device=."
        )
    return backends[device.type]


def coordinator_of(group: dist.ProcessGroup, device: torch.device) -> Any:
    """What carries the group's control messages. Groups of the same ranks share one, so models may take any order."""
    by_members, members = _coordinators.setdefault(dist.group.WORLD, {}), tuple(dist.get_process_group_ranks(group))
    timeout = compat.group_timeout(group, device)
    if members not in by_members:
        # A store may hold the keys of an earlier group. Summing a new prefix also waits for every rank.
        nonce = torch.tensor([secrets.randbits(40)], device=device)
        dist.all_reduce(nonce, group=group)
        channel = ops.load().GlooChannel(connect_gloo(nonce.item(), group.rank(), group.size(), timeout))
        weakref.finalize(dist.group.WORLD, channel.close)
        by_members[members] = ops.load().Coordinator(channel)
    forks.keep_in_children(group)
    channel = by_members[members].channel
    channel.timeout = max(channel.timeout, timeout)
    return by_members[members]


def connect_gloo(name: object, rank: int, size: int, timeout: timedelta) -> dist.ProcessGroupGloo:
    """Makes a gloo group. Its one timeout must outlast compiling, so a thread connects, and gets less time."""
    control: Future[dist.ProcessGroupGloo] = Future()
    # Not a subgroup's store: the ranks of a split NCCL group may each have another name for it, and so other keys.
    store = dist.PrefixStore(f"deepcompile-{name}", cast(dist.ProcessGroup, dist.group.WORLD).get_group_store())

    def connect() -> None:
        try:
            group = compat.lazy_gloo_group(store, rank, size, timeout)
            ops.load().GlooChannel.connect(group)  # to about 2 log2(size) ranks
            control.set_result(group)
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
