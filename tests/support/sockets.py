"""What the kernel knows of the connections between the ranks."""

import contextlib
import os
import socket
import struct
from collections import Counter

import torch.distributed as dist

_BYTES_RECEIVED = 128  # its offset in Linux's tcp_info


def connections():
    """This process's TCP connections, as {(own address, peer's address): bytes received}."""
    found = {}
    for descriptor in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError), socket.fromfd(int(descriptor), socket.AF_INET, socket.SOCK_STREAM) as each:
            info = each.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 256)
            found[each.getsockname(), each.getpeername()] = struct.unpack_from("Q", info, _BYTES_RECEIVED)[0]
    return found


def bytes_by_sender(before, after):
    """What this rank received between two calls of connections(), by rank. Collective."""
    ends = [None] * dist.get_world_size()
    dist.all_gather_object(ends, list(after))
    rank_at = {(peer, own): rank for rank, pairs in enumerate(ends) for own, peer in pairs}
    received = Counter()
    for pair in after.keys() & rank_at.keys():
        received[rank_at[pair]] += after[pair] - before.get(pair, 0)
    return received
