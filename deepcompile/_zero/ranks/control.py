"""Connects the hosts for their control messages. See csrc/compile/schedule/coordinator.h."""

import secrets
import threading
import weakref
from concurrent.futures import Future
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ..._torch import compat, forks, ops

_CONNECT_SECONDS = 30.0  # once all ranks have arrived; larger groups get longer
# By the default group, with which they end, and then by their ranks.
_coordinators: weakref.WeakKeyDictionary[Any, dict[tuple[int, ...], Any]] = weakref.WeakKeyDictionary()


def coordinator_of(group: dist.ProcessGroup, device: torch.device) -> Any:
    """The group's coordinator. Groups of the same ranks share one, so ranks may reach their models in any order."""
    by_members, members = _coordinators.setdefault(dist.group.WORLD, {}), tuple(dist.get_process_group_ranks(group))
    timeout = compat.group_timeout(group, device)
    if members not in by_members:
        # A store may hold the keys of an earlier group. Summing a new prefix also waits for every rank.
        nonce = torch.tensor([secrets.randbits(40)], device=device)
        dist.all_reduce(nonce, group=group)
        store = dist.PrefixStore(f"deepcompile-{nonce.item()}", group.get_group_store())
        channel = ops.load().GlooChannel(connect_gloo(store, group.rank(), group.size(), timeout))
        weakref.finalize(dist.group.WORLD, channel.close)
        by_members[members] = ops.load().Coordinator(channel)
    forks.keep_in_children(group)
    channel = by_members[members].channel
    channel.timeout = max(channel.timeout, timeout)
    return by_members[members]


def connect_gloo(store: dist.Store, rank: int, size: int, timeout: timedelta) -> dist.ProcessGroupGloo:
    """Makes a gloo group. Its one timeout must outlast compiling, so a thread connects, and gets less time."""
    control: Future[dist.ProcessGroupGloo] = Future()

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
