"""DeepSpeed's warm-up schedulers, under its names and with its rates at every step."""

import math
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from .config import checked

_Rates = float | list[float] | None


class WarmupLR(LRScheduler):
    """Rises from `warmup_min_lr` to `warmup_max_lr`, then stays. None is each group's own rate."""

    def __init__(
        self,
        optimizer: Optimizer,
        warmup_min_lr: _Rates = 0.0,
        warmup_max_lr: _Rates = None,
        warmup_num_steps: int = 1000,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        self.lows = _per_group(optimizer, "warmup_min_lr", warmup_min_lr)
        self.peaks = _per_group(optimizer, "warmup_max_lr", warmup_max_lr)
        self.warmup_steps = max(2, checked("warmup_num_steps", warmup_num_steps, int, 0))
        self.linear = checked("warmup_type", warmup_type, ("log", "linear")) == "linear"
        self.start = checked("last_batch_iteration", last_batch_iteration, int, -1)
        super().__init__(optimizer)

    @property
    def last_batch_iteration(self) -> int:
        """The position as DeepSpeed counts it: from -1, so the first two steps both run at the lowest rate."""
        return self.start + self.last_epoch

    def step(self, epoch: int | None = None) -> None:
        """Advances by one, or jumps to the given `last_batch_iteration`."""
        if epoch is not None:
            self.last_epoch = epoch - self.start - 1
        super().step()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes only the position, as DeepSpeed does, so a resumed run follows the schedule that it was given."""
        super().load_state_dict({key: state_dict[key] for key in ("start", "last_epoch", "_last_lr")})

    def get_lr(self) -> list[Any]:
        step = self.last_batch_iteration
        return [self._rate(step, low, peak) for low, peak in zip(self.lows, self.peaks, strict=True)]

    def _rate(self, step: int, low: float, peak: float) -> float:
        step = max(step, 0)
        if step >= self.warmup_steps:
            return peak
        risen = step / self.warmup_steps if self.linear else math.log(step + 1, self.warmup_steps)
        return low + (peak - low) * risen


class WarmupDecayLR(WarmupLR):
    """After the warm-up, falls in a straight line to `warmup_min_lr`."""

    def __init__(
        self,
        optimizer: Optimizer,
        total_num_steps: int,
        warmup_min_lr: _Rates = 0.0,
        warmup_max_lr: _Rates = 0.001,
        warmup_num_steps: int = 1000,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        self.total_steps = checked("total_num_steps", total_num_steps, int, 1)
        super().__init__(optimizer, warmup_min_lr, warmup_max_lr, warmup_num_steps, warmup_type, last_batch_iteration)

    def _rate(self, step: int, low: float, peak: float) -> float:
        if step < self.warmup_steps:
            return super()._rate(step, low, peak)
        left = max(0, self.total_steps - step) / max(1, self.total_steps - self.warmup_steps)
        return low + (peak - low) * left


class WarmupCosineLR(WarmupLR):
    """After the warm-up, falls along a cosine. Both ends are fractions of each group's own rate."""

    def __init__(
        self,
        optimizer: Optimizer,
        total_num_steps: int,
        warmup_min_ratio: float = 0.0,
        cos_min_ratio: float = 0.0001,
        warmup_num_steps: int = 1000,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        self.total_steps = checked("total_num_steps", total_num_steps, int, 1)
        self.floor = checked("cos_min_ratio", cos_min_ratio, float, 0)
        ratio = checked("warmup_min_ratio", warmup_min_ratio, float, 0)
        lows = [ratio * float(group["lr"]) for group in optimizer.param_groups]
        super().__init__(optimizer, lows, None, warmup_num_steps, warmup_type, last_batch_iteration)

    def _rate(self, step: int, low: float, peak: float) -> float:
        if step < self.warmup_steps:
            return super()._rate(step, low, peak) if step >= 0 else 0.0
        done = min(1.0, (step + 1 - self.warmup_steps) / max(1, self.total_steps - self.warmup_steps))
        return peak * (self.floor + (1 - self.floor) * (1 + math.cos(math.pi * done)) / 2)


def _per_group(optimizer: Optimizer, name: str, rates: _Rates) -> list[float]:
    groups = optimizer.param_groups
    if rates is None:
        return [float(group["lr"]) for group in groups]
    rates = rates if isinstance(rates, list) else [rates] * len(groups)
    if len(rates) != len(groups):
        raise ValueError(f"{name} has {len(rates)} values, but the optimizer has {len(groups)} groups.")
    return [checked(name, rate, float, 0) for rate in rates]
