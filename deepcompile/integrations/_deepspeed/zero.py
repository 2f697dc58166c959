"""`deepcompile.zero`: DeepSpeed's `GatheredParameters`, over `deepcompile.gathered`."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

import deepcompile


@contextlib.contextmanager
def GatheredParameters(
    params: Tensor | Iterable[Tensor | None] | None,
    modifier_rank: int | None = None,
    fwd_module: nn.Module | None = None,
    enabled: bool = True,
) -> Iterator[None]:
    """Makes a parameter, or several, whole inside a `with` block. Collective.

    On leaving, every rank takes the values of `modifier_rank`. With None, edits of sharded parameters are dropped.
    """
    given = () if not enabled or params is None else [params] if isinstance(params, Tensor) else params
    if isinstance(given, set | frozenset) and modifier_rank is not None:
        raise TypeError("A set has another order on each rank. Give GatheredParameters a list.")
    wanted = [p for p in given if isinstance(p, nn.Parameter)]
    if modifier_rank is None:  # whole parameters need nothing, so one rank may enter alone
        wanted = [p for p in wanted if type(p) is not nn.Parameter]
    if not wanted or not dist.is_initialized():
        yield
        return
    if modifier_rank not in (None, *range(world := dist.get_world_size())):
        raise ValueError(f"modifier_rank must be None or one of the {world} ranks, not {modifier_rank}.")

    def copies_on(rank: int) -> list[Tensor]:
        return [p.detach().to("cpu", copy=True) for p in wanted] if dist.get_rank() == rank else []

    with deepcompile.gathered(nn.ParameterList(wanted)):  # it keeps rank 0's values, so that gets those to stay
        values = copies_on(0) if modifier_rank is None else []
        yield
        if modifier_rank:
            message = [copies_on(modifier_rank)]
            dist.broadcast_object_list(message, src=modifier_rank)
            values = message[0]
        for param, value in zip(wanted, values, strict=False):
            if not torch.equal(param.detach().cpu(), value):  # a needless write would spoil a pending backward
                param.detach().copy_(value)


def __getattr__(name: str) -> Any:
    remedy = " Build the model without it, or on meta for deepcompile.prepare(device=, init_fn=)." * (name == "Init")
    raise AttributeError(f"deepcompile.zero has GatheredParameters, but no {name}.{remedy}")
