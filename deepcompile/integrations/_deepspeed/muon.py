"""The optimizer that a config calls "Muon": as in DeepSpeed, Muon for hidden matrices and AdamW for the rest."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.adamw import adamw

from ..._torch import extras
from .config import checked

_NOT_HIDDEN = ("embed", "lm_head")
_QUINTIC = 3.4445, -4.7750, 2.0315  # the coefficients that DeepSpeed and torch use


def mark_hidden_matrices(model: nn.Module) -> None:
    for name, param in model.named_parameters():
        is_hidden = param.dim() >= 2 and not any(word in name.lower() for word in _NOT_HIDDEN)
        vars(param).setdefault("use_muon", is_hidden)


class Muon(Optimizer):
    """Updates each parameter by Muon or by AdamW, as its attribute `use_muon` says."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float | None = None,
        muon_lr: float | None = None,
        adam_lr: float | None = None,
        momentum: float = 0.95,
        betas: tuple[float, float] = (0.9, 0.95),
        eps: float = 1e-10,
        weight_decay: float = 0.0,
    ) -> None:
        params = list(params)
        if not all(hasattr(param, "use_muon") for param in params):
            raise ValueError("it makes its own groups. Pass the model's parameters as a plain list")
        numbers = {"momentum": momentum, "eps": eps, "weight_decay": weight_decay}
        defaults = {key: checked(f"optimizer.params.{key}", value, float, 0) for key, value in numbers.items()}
        groups = []
        for use_muon, rates in ((True, (muon_lr, lr, 0.02)), (False, (adam_lr, lr, 3e-4))):
            rate = checked("optimizer.params.lr", next(each for each in rates if each is not None), float, 0)
            if members := [param for param in params if bool(param.use_muon) == use_muon]:
                groups.append({"params": members, "use_muon": use_muon, "lr": rate})
        super().__init__(groups, defaults | {"betas": betas})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for param in group["params"]:
                if param.grad is not None:
                    (_muon if group["use_muon"] else _adamw)(param, param.grad, self.state[param], group)


def _muon(param: Tensor, grad: Tensor, state: dict[str, Tensor], group: dict[str, Any]) -> None:
    if not state:
        state["momentum_buffer"] = torch.zeros_like(param)
    update = grad.lerp(state["momentum_buffer"].lerp_(grad, 1 - group["momentum"]), group["momentum"])
    update = update.flatten(1) if param.dim() == 4 else update  # a convolution's filters are its rows
    matrices = [extras.orthogonalize(each, _QUINTIC, 5, 1e-7) for each in update.reshape(-1, *update.shape[-2:])]
    scale = max(1, param.size(-2) / param.size(-1)) ** 0.5
    param.mul_(1 - group["lr"] * group["weight_decay"])
    param.add_(torch.stack(matrices).view(param.shape), alpha=-group["lr"] * scale)


def _adamw(param: Tensor, grad: Tensor, state: dict[str, Tensor], group: dict[str, Any]) -> None:
    if not state:
        state.update(exp_avg=torch.zeros_like(param), exp_avg_sq=torch.zeros_like(param))
        state["step"] = torch.zeros((), device="cpu")
    (beta1, beta2), settings = group["betas"], {key: group[key] for key in ("lr", "weight_decay", "eps")}
    tensors = [param], [grad], [state["exp_avg"]], [state["exp_avg_sq"]]
    adamw(*tensors, [], [state["step"]], amsgrad=False, maximize=False, beta1=beta1, beta2=beta2, **settings)
