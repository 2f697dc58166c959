"""Stands in for Adam's and AdamW's own step, with one kernel launch for each run of like slots."""

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.adam import adam

from .. import kernels
from ..layout import ALIGNMENT, Bucket, round_up
from .state import MASTER, OptimizerState, Work


def is_plain_adam(optimizer: Optimizer) -> bool:
    if type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW):
        return False
    groups = optimizer.param_groups
    flagged = any(group[flag] for group in groups for flag in ("amsgrad", "maximize", "differentiable"))
    numbers = (value for group in groups for value in (group["lr"], *group["betas"]))
    return not flagged and not any(isinstance(value, Tensor) for value in numbers)


def has_kernel(bucket: Bucket, device: torch.device) -> bool:
    if kernels.available(device):
        return bucket.master_dtype == torch.float32
    return device.type == "cpu" and bucket.dtype == torch.float32


class FusedAdam:
    def __init__(self, held: OptimizerState) -> None:
        self.held = weakref.proxy(held)
        # Each parameter's "step" is a view of one array, because a tensor operation apiece costs too much.
        self.counters = torch.zeros(len(held.state.params), dtype=torch.float32, device="cpu")
        self.counts: Any = self.counters.numpy().data

    def update(self, work: Work) -> None:
        for bucket, slots in work.items():
            self.update_bucket(bucket, slots)

    def numbers(self, group: int, slot: int) -> Any:
        """What a launch takes from the host, for a run that begins with this slot."""
        return kernels.adam_numbers(self.held.optimizer.param_groups[group], int(self.counts[slot]))

    def update_bucket(self, bucket: int, slots: list[tuple[int, int]]) -> None:
        held = self.held
        state, optimizer = held.state, held.optimizer
        runs: list[list[int]] = []  # group, step count, start and stop in the shard, first slot
        for slot, group in slots:
            entry = optimizer.state[state.params[slot]]
            if not entry:
                entry.update({key: held.start_at_zero(slot, key) for key in ("exp_avg", "exp_avg_sq")})
            if not held.is_joined(slot, "step", step := entry.get("step", 0.0)):
                entry["step"] = held.join(slot, "step", torch.as_tensor(step, device="cpu"), self.counters[slot])
            self.counts[slot] += 1
            count, part = int(self.counts[slot]), state.shard.parts[slot]
            if not (runs and runs[-1][:2] == [group, count] and runs[-1][3] == part.start):
                runs.append([group, count, part.start, part.start, slot])
            runs[-1][3] = round_up(part.stop, ALIGNMENT)

        flats, weights = held.joined(bucket, state.device), state.weights.shard(bucket)
        grads = state.runtime.bucket(bucket).reduced
        tensors = weights, flats.get(MASTER, weights), grads, flats["exp_avg"], flats["exp_avg_sq"]
        find_edits = bucket in state.weights.maybe_edited
        for group, count, start, stop, slot in (run for run in runs if run[2] < run[3]):
            if kernels.available(state.device):
                kernels.adam_step(*tensors, state.runtime.scale, start, stop, self.numbers(group, slot), find_edits)
            else:
                state.runtime.apply_scale()
                _step_on_cpu([tensor[start:stop] for tensor in tensors[1:]], optimizer.param_groups[group], count)


def _step_on_cpu(tensors: list[Tensor], group: dict[str, Any], count: int) -> None:
    """Updates a range with torch's own fused kernel, which knows no masters."""
    weights, grads, means, squares = tensors
    steps_so_far = weights.new_tensor(count - 1)
    keys = "lr", "weight_decay", "eps", "decoupled_weight_decay", "amsgrad", "maximize"
    settings = {key: group[key] for key in keys} | dict(zip(("beta1", "beta2"), group["betas"], strict=True))
    adam([weights], [grads], [means], [squares], [], [steps_so_far], fused=True, **settings)
