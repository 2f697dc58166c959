"""What the ranks find out about their machines at prepare()."""

import functools
from typing import NamedTuple

import torch

from ..._zero.prepare import Draft
from . import allocator, host
from .link import Link, keep_busy, measure
from .sizes import parse_size
from .speed import Speed, measure_speed, under_load, with_host_link

USUAL_LINK = Link(20e-6, 100e9)
_LARGE, _ROOM = 10**9, 2**32  # the weights for which a longer measurement pays, and the bytes that make room for it
_SPARE_HOST = 1 / 4  # pinned blocks round up to twice their size, and loaders and saves need memory too


class Costs(NamedTuple):
    """The same on all ranks: the least that any of them has."""

    budget: int
    link: Link = USUAL_LINK  # inside a replica
    far_link: Link = USUAL_LINK  # between replicas
    speed: Speed = Speed()  # in the dtype of the weights
    autocast_speed: Speed = Speed()
    spare_host: int = 2**34  # bytes of host memory that a plan may take only to be faster


def measure_costs(draft: Draft, budget: int | str, times_host: bool) -> Costs:
    """Measures the links and the device, and agrees on the budget. Collective."""
    ranks, device = draft.ranks, draft.ranks.device
    own = allocator.usable(device) if budget == "auto" else parse_size(budget)
    least, share = (-each for each in ranks.maximum([-own, -host.share()], "the memory budget"))
    near, far = draft.groups or (ranks.collectives, ranks.alone)
    shards = draft.shards if draft.groups else ranks.size
    links = measure(near, ranks, shards), measure(far, ranks, ranks.size // shards)

    dtype = max(draft.specs, key=lambda spec: spec.numel * spec.dtype.is_floating_point).dtype
    dtype = dtype if dtype.is_floating_point and dtype.itemsize > 1 else torch.float32
    speed, narrow = (measure_speed(device, each) for each in (dtype, torch.get_autocast_dtype(device.type)))
    gain = narrow.flops / speed.flops
    if device.type == "cuda" and sum(spec.numel for spec in draft.specs) >= _LARGE and least >= _ROOM:
        speed = under_load(speed, device, dtype, functools.partial(keep_busy, near, ranks, shards))
    if device.type == "cuda" and times_host:
        speed = with_host_link(speed, device)
    figures = [-speed.flops, -gain * speed.flops, -speed.memory_bytes, -speed.host_bytes, 1e3 * speed.drag]
    flops, narrow_flops, memory_bytes, host_bytes, drag = map(abs, ranks.maximum(list(map(int, figures)), "the speed"))
    speed = Speed(flops, memory_bytes, host_bytes, drag / 1e3, speed.handover)
    return Costs(least, *links, speed, speed._replace(flops=narrow_flops), int(_SPARE_HOST * share))
