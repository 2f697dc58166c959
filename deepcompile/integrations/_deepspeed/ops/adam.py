"""`deepcompile.ops.adam`: DeepSpeed's Adam classes, with its arguments and defaults.

They are functions that build torch's own Adam or AdamW, so that the update is deepcompile's fused one.
"""

from collections.abc import Iterable

import torch
from torch.optim import Optimizer


def FusedAdam(
    params: Iterable,
    lr: float = 1e-3,
    bias_correction: bool = True,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    adam_w_mode: bool = True,
    weight_decay: float = 0.0,
    amsgrad: bool = False,
    set_grad_none: bool = True,
) -> Optimizer:
    cls = torch.optim.AdamW if adam_w_mode else torch.optim.Adam
    optimizer = cls(params, lr, (float(betas[0]), float(betas[1])), eps, weight_decay, fused=True)
    if amsgrad:
        raise ValueError(f"DeepSpeed's Adam has no AMSGrad. Use torch.optim.{cls.__name__}(amsgrad=True).")
    if not all(group.get("bias_correction", bias_correction) for group in optimizer.param_groups):
        raise ValueError("Adam always corrects the bias here. Remove bias_correction=False.")
    return optimizer


def DeepSpeedCPUAdam(
    model_params: Iterable,
    lr: float = 1e-3,
    bias_correction: bool = True,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    amsgrad: bool = False,
    adamw_mode: bool = True,
    fp32_optimizer_states: bool = True,
) -> Optimizer:
    """Builds the same as FusedAdam. The config's `offload_optimizer` decides where the fp32 state lives."""
    return FusedAdam(model_params, lr, bias_correction, betas, eps, adamw_mode, weight_decay, amsgrad)
