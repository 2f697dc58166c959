"""`deepcompile.ops.adam`: DeepSpeed's Adam classes, with its arguments and defaults.

Calling one returns torch's own Adam or AdamW, because a subclass would lose deepcompile's fused update.
"""

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch.optim import Optimizer

_built_by: weakref.WeakKeyDictionary[Optimizer, type] = weakref.WeakKeyDictionary()


class _Factory(type):
    """Makes isinstance() true of what a class has built."""

    def __init__(cls, name: str, bases: tuple[type, ...], members: dict[str, Any]) -> None:
        if bases:
            raise TypeError(f"{bases[0].__name__} can't be subclassed here. Derive {name} from torch.optim.AdamW.")

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, Optimizer) and _built_by.get(instance) is cls


class FusedAdam(metaclass=_Factory):
    def __new__(
        cls,
        params: Iterable,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
    ) -> Any:
        return _build(
            cls, params, adam_w_mode, bias_correction, amsgrad, betas, lr=lr, eps=eps, weight_decay=weight_decay
        )


class DeepSpeedCPUAdam(metaclass=_Factory):
    """Builds the same as FusedAdam. The config's `offload_optimizer` decides where the fp32 state lives."""

    def __new__(
        cls,
        model_params: Iterable,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        adamw_mode: bool = True,
        fp32_optimizer_states: bool = True,
    ) -> Any:
        options = {"lr": lr, "eps": eps, "weight_decay": weight_decay}
        return _build(cls, model_params, adamw_mode, bias_correction, amsgrad, betas, **options)


def _build(
    factory: type, params: Iterable, decoupled: bool, corrected: bool, amsgrad: bool, betas: Any, **options: Any
) -> Optimizer:
    cls = torch.optim.AdamW if decoupled else torch.optim.Adam
    optimizer = cls(params, betas=(float(betas[0]), float(betas[1])), fused=True, **options)
    if amsgrad:
        raise ValueError(f"{factory.__name__} has no AMSGrad. Use torch.optim.{cls.__name__}(amsgrad=True).")
    if not all(group.get("bias_correction", corrected) for group in optimizer.param_groups):
        raise ValueError(f"{factory.__name__} always corrects the bias here. Remove bias_correction=False.")
    _built_by[optimizer] = factory
    return optimizer
