"""Builds the optimizer and the scheduler that a config names."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ..._zero.limits import brief, shortened
from .config import checked, suggestion
from .muon import Muon, mark_hidden_matrices
from .warmup import WarmupCosineLR, WarmupDecayLR, WarmupLR


def build_optimizer(name: str, params: dict[str, Any], parameters: Iterable, model: torch.nn.Module) -> Optimizer:
    classes = _subclasses(torch.optim, Optimizer)
    classes["Muon"] = Muon  # torch's takes only matrices
    cls, params = _find("optimizer", name, classes), dict(params)
    if "max_grad_norm" in params:
        raise ValueError("optimizer.params.max_grad_norm is not supported. Use gradient_clipping.")
    if cls is Muon:
        mark_hidden_matrices(model)
    if cls in (torch.optim.Adam, torch.optim.AdamW):
        for key in ("bias_correction", "fp32_optimizer_states"):
            if not params.pop(key, True):
                raise ValueError(f"optimizer.params.{key} can only be true here. Remove it.")
        params.pop("set_grad_none", None)
        if params.pop("adam_w_mode", True):  # DeepSpeed's "Adam" decouples the weight decay too
            cls = torch.optim.AdamW
        if not params.pop("torch_adam", False):  # DeepSpeed's own Adam: fused, with no decay by default
            params = {"weight_decay": 0.0, "fused": not params.get("foreach"), **params}
    # JSON doesn't tell 0 from 0.0, and Adam insists on floats.
    if isinstance(params.get("betas"), list):
        params["betas"] = tuple(checked("optimizer.params.betas", b, float, 0) for b in params["betas"])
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
        f"{section}.type {brief(name)} is not supported.{suggestion(name, classes)} "
        f"Any other {section} can be passed as initialize({keyword}=...)."
    )


def _construct(section: str, cls: Callable, target: Any, params: dict[str, Any]) -> Any:
    known = list(inspect.signature(cls).parameters)[1:]
    for name in params:
        if name not in known:
            raise ValueError(f"{section}.params: {cls.__name__} takes no {brief(name)}.{suggestion(name, known)}")
    try:
        return cls(target, **params)
    except (TypeError, ValueError, IndexError, ArithmeticError) as error:
        cause = shortened(str(error), 500)
        raise ValueError(f"Can't build {cls.__name__} from {section}.params {brief(params)}: {cause}") from error
