"""`deepcompile.zero`: DeepSpeed's `GatheredParameters`, over `deepcompile.gathered`."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

import deepcompile


class GatheredParameters:
    """Makes a parameter, or several, whole inside a `with` block. Collective.

    On leaving, every rank takes the values of `modifier_rank`. With None, edits of sharded parameters are dropped.
    """

    def __init__(
        self,
        params: Tensor | Iterable[Tensor | None] | None,
        modifier_rank: int | None = None,
        fwd_module: nn.Module | None = None,
        enabled: bool = True,
    ) -> None:
        self._modifier_rank, self._exit = modifier_rank, contextlib.ExitStack()
        self._params: list[nn.Parameter] = []
        if not enabled or params is None:
            return
        if isinstance(params, set | frozenset) and modifier_rank is not None:
            raise TypeError("A set has another order on each rank. Give GatheredParameters a list.")
        given = [params] if isinstance(params, Tensor) else params
        self._params = [p for p in given if isinstance(p, nn.Parameter)]
        if modifier_rank is None:  # whole parameters need nothing, so one rank may enter alone
            self._params = [p for p in self._params if type(p) is not nn.Parameter]

    def __enter__(self) -> None:
        if self._params and dist.is_initialized():
            self._exit.enter_context(_gathered(self._params, self._modifier_rank))

    def __exit__(self, *error: Any) -> None:
        self._exit.__exit__(*error)


@contextlib.contextmanager
def _gathered(params: list[nn.Parameter], modifier_rank: int | None) -> Iterator[None]:
    """Gathers, and at the end gives rank 0 the values that should stay: `deepcompile.gathered` keeps its."""
    if modifier_rank not in (None, *range(dist.get_world_size())):
        raise ValueError(
            f"modifier_rank must be None or one of the {dist.get_world_size()} ranks, not {modifier_rank}."
        )

    def copies_on(rank: int) -> list[Tensor]:
        return [p.detach().to("cpu", copy=True) for p in params] if dist.get_rank() == rank else []

    with deepcompile.gathered(nn.ParameterList(params)):
        values = copies_on(0) if modifier_rank is None else []
        yield
        if modifier_rank:
            message = [copies_on(modifier_rank)]
            dist.broadcast_object_list(message, src=modifier_rank)
            values = message[0]
        for param, value in zip(params, values, strict=False):
            if not torch.equal(param.detach().cpu(), value):  # a needless write would spoil a pending backward
                param.detach().copy_(value)


def __getattr__(name: str) -> Any:
    remedy = " Build the model without it, or on meta for deepcompile.prepare(device=, init_fn=)." * (name == "Init")
    raise AttributeError(f"deepcompile.zero has GatheredParameters, but no {name}.{remedy}")
