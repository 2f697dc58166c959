"""Builds the optimizer and the scheduler that a config names."""

import inspect
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from .config import checked, suggestion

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

    def get_lr(self) -> list[Any]:
        # DeepSpeed counts from -1, so the first two optimizer steps both run at the lowest rate.
        step = self.start + self.last_epoch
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
        self, optimizer: Optimizer, total_num_steps: int, warmup_max_lr: _Rates = 0.001, **warmup: Any
    ) -> None:
        self.total_steps = checked("total_num_steps", total_num_steps, int, 1)
        super().__init__(optimizer, warmup_max_lr=warmup_max_lr, **warmup)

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


def build_optimizer(name: str, params: dict[str, Any], parameters: Iterable) -> Optimizer:
    classes = _subclasses(torch.optim, Optimizer)
    classes.pop("Muon")  # DeepSpeed's Muon is another algorithm than torch's
    cls, params = _find("optimizer", name, classes), dict(params)
    if "max_grad_norm" in params:
        raise ValueError("optimizer.params.max_grad_norm is not supported. Use gradient_clipping.")
    if cls in (torch.optim.Adam, torch.optim.AdamW):
        for key in ("bias_correction", "fp32_optimizer_states"):
            if not params.pop(key, True):
                raise ValueError(f"optimizer.params.{key} can only be true here. Remove it.")
        params.pop("set_grad_none", None)
        if params.pop("adam_w_mode", True):  # DeepSpeed's "Adam" decouples the weight decay too
            cls = torch.optim.AdamW
        if not params.pop("torch_adam", False):  # DeepSpeed's own Adam: fused, with no decay by default
            params = {"weight_decay": 0.0, "fused": not params.get("foreach"), **params}
    return _construct("optimizer", cls, parameters, params)


def build_scheduler(name: str, params: dict[str, Any], optimizer: Optimizer) -> LRScheduler:
    classes = _subclasses(torch.optim.lr_scheduler, LRScheduler)
    classes.update({cls.__name__: cls for cls in (WarmupLR, WarmupDecayLR, WarmupCosineLR)})
    return _construct("scheduler", _find("scheduler", name, classes), optimizer, params)


def _subclasses(module: Any, base: type) -> dict[str, Callable]:
    members = inspect.getmembers(module, inspect.isclass)
    return {name: cls for name, cls in members if base in cls.__mro__[1:] and not name.startswith("_")}


def _find(section: str, name: str, classes: dict[str, Callable]) -> Callable:
    for known, cls in classes.items():
        if known.lower() == name.lower():
            return cls
    keyword = "optimizer" if section == "optimizer" else "lr_scheduler"
    raise ValueError(
        f"{section}.type {name!r} is not supported.{suggestion(name, classes)} "
        f"Any other {section} can be passed as initialize({keyword}=...)."
    )


def _construct(section: str, cls: Callable, target: Any, params: dict[str, Any]) -> Any:
    owners = [cls, WarmupLR] if cls is WarmupDecayLR else [cls]
    known = {name for owner in owners for name in list(inspect.signature(owner).parameters)[1:]} - {"warmup"}
    for name in params:
        if name not in known:
            raise ValueError(f"{section}.params: {cls.__name__} takes no {name!r}.{suggestion(name, known)}")
    # JSON doesn't tell 0 from 0.0, and Adam insists on floats.
    if isinstance(params.get("betas"), list):
        params["betas"] = tuple(checked("optimizer.params.betas", b, float, 0) for b in params["betas"])
    try:
        return cls(target, **params)
    except (TypeError, ValueError, IndexError) as error:
        raise ValueError(f"Can't build {cls.__name__} from {section}.params {params}: {error}") from error
