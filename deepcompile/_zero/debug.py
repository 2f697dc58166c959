"""Checks that wait for the device: equal weights on all ranks, and finite gradients."""

import warnings

from .kernels import checksum
from .state import ModelState


def weight_difference(state: ModelState) -> str | None:
    """Describes the first weight that differs between the ranks, if any. Collective."""
    state.ranks.meet("a comparison of the ranks' weights")
    lines = []
    for index, bucket in enumerate(state.layout.buckets):
        whole = state.gather(state.weights.shard(index), index, "a checksum") if state.config.shards_weights else None
        for slot in bucket.slots if bucket.spread == 1 else ():
            place = state.layout.slots[slot]
            value = state.params[slot] if whole is None else place.view(whole)
            lines.append((slot, f"{place.name} with checksum {checksum(value):x}"))
    return state.ranks.first_difference([line for _, line in sorted(lines)])


def check_weights(state: ModelState) -> None:
    if (state.is_mesh or not state.config.shards_weights) and (difference := weight_difference(state)):
        raise RuntimeError(
            f"the ranks' weights differ after step {state.steps}: {difference}. Look for an edit of it, or of "
            "its gradient or learning rate, that differs by rank."
        )


def check_finite(state: ModelState, first_bad_slot: int) -> None:
    """Names each rank's first non-finite gradient. The slot is -1 if this rank had none. Collective."""
    own = [first_bad_slot if rank == state.ranks.rank else -1 for rank in range(state.ranks.size)]
    found = [
        f"rank {rank}: the first non-finite gradient is that of {state.layout.slots[slot].name}."
        for rank, slot in enumerate(state.ranks.maximum(own, "the check for non-finite gradients"))
        if slot >= 0
    ]
    if found and state.gradients.scales_loss:
        warnings.warn(" ".join(found), stacklevel=1)
    elif found:
        raise RuntimeError("\n".join([*found, "Check that rank's batch, and the layers after that parameter."]))
