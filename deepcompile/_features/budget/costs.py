"""What the ranks find out about their machines at prepare()."""

from typing import NamedTuple

import torch

from ..._zero.prepare import Draft
from . import allocator
from .link import Link, measure
from .sizes import parse_size
from .speed import Speed, measure_speed


class Costs(NamedTuple):
    """The same on all ranks: the least that any of them has."""

    budget: int
    link: Link  # inside a replica
    far_link: Link  # between replicas
    speed: Speed = Speed()  # in the dtype of the weights
    autocast_speed: Speed = Speed()


def measure_costs(draft: Draft, budget: int | str) -> Costs:
    """Collective."""
    ranks, device = draft.ranks, draft.ranks.device
    own = allocator.usable(device) if budget == "auto" else parse_size(budget)
    dtype = max(draft.specs, key=lambda spec: spec.numel * spec.dtype.is_floating_point).dtype
    dtype = dtype if dtype.is_floating_point and dtype.itemsize > 1 else torch.float32
    speed, narrow = (measure_speed(device, each) for each in (dtype, torch.get_autocast_dtype(device.type)))
    figures = [own, speed.flops, narrow.flops, speed.memory_bytes, speed.host_bytes]
    least, flops, narrow_flops, *rates = (
        -each for each in ranks.maximum([-int(each) for each in figures], "the costs")
    )
    speed = speed._replace(flops=flops, memory_bytes=rates[0], host_bytes=rates[1])
    near, far = draft.groups or (ranks.collectives, ranks.alone)
    shards = draft.shards if draft.groups else ranks.size
    links = measure(near, ranks, shards), measure(far, ranks, ranks.size // shards)
    return Costs(least, *links, speed, speed._replace(flops=narrow_flops))
