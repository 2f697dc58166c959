"""Finds out whether an optimizer can run on shards, by trying it on a small matrix, whole and in parts."""

import collections
import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._config import Config

_SHAPE = (136, 160)  # some optimizers treat only large matrices as matrices
_NEVER = {torch.optim.LBFGS: "it steers by each rank's own loss", torch.optim.SparseAdam: "reduced gradients are dense"}


def unhooked_step(optimizer: Optimizer) -> Callable[..., Any]:
    step = type(optimizer).step
    return step.__wrapped__ if getattr(step, "hooked", False) else step  # type: ignore[attr-defined]


def probe(optimizer: Optimizer, config: Config, device: torch.device) -> int:
    """Raises unless the optimizer suits the stage. Returns how many state tensors it keeps per weight."""
    name = type(optimizer).__name__
    for kind, reason in _NEVER.items():
        if isinstance(optimizer, kind):
            raise ValueError(f"{name} is not supported, because {reason}. Use another optimizer.")
    if type(optimizer) in (torch.optim.Adam, torch.optim.AdamW):
        return 2 + any(group["amsgrad"] for group in optimizer.param_groups)
    if type(optimizer) is torch.optim.Adagrad:  # makes its state when it is built, so a bare copy can't step
        return 1
    state_size = 0
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        for group in optimizer.param_groups:
            try:
                whole, size = _train(optimizer, group, device, cuts=None)
                state_size = max(state_size, size)
                if config.zero_stage > 0:
                    parts, _ = _train(optimizer, group, device, [5000, 5000, 5007], bool(config.offload_optimizer))
                    torch.testing.assert_close(parts, whole, rtol=1e-5, atol=1e-6, msg="parts moved differently")
            except Exception as error:
                if config.zero_stage > 0:
                    raise ValueError(
                        f"{name} needs whole matrices: on parts of one it failed, or gave other weights. "
                        f"At zero_stage={config.zero_stage} a rank has only parts, so use zero_stage=0, "
                        "or an elementwise optimizer."
                    ) from error
    return state_size


def _train(
    optimizer: Optimizer, group: dict[str, Any], device: torch.device, cuts: list[int] | None, one_by_one: bool = False
) -> tuple[Tensor, int]:
    generator = torch.Generator().manual_seed(0)
    weight, *grads = torch.randn(4, *_SHAPE, generator=generator, device="cpu", dtype=torch.float32).to(device)

    def split(tensor: Tensor) -> list[Tensor]:
        return list(tensor.flatten().tensor_split(cuts)) if cuts else [tensor]

    params = [torch.nn.Parameter(part.clone()) for part in split(weight)]
    settings = copy.deepcopy({key: value for key, value in group.items() if key not in ("params", "param_names")})
    if isinstance(settings.get("lr"), int | float) and settings["lr"] < 0.05:  # a warm-up may start at zero
        settings["lr"] = 0.05
    trial = object.__new__(type(optimizer))
    vars(trial).update({key: copy.copy(value) for key, value in vars(optimizer).items() if key != "step"})
    vars(trial).update(state=collections.defaultdict(dict), param_groups=[settings], _deepcompile=None)
    for hooks in ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"):
        vars(trial)[hooks] = {}
    for grad in grads:
        for param, part in zip(params, split(grad), strict=True):
            param.grad = part.clone()
        for settings["params"] in [[param] for param in params] if one_by_one else [params]:
            unhooked_step(optimizer)(trial)
    kept = [
        value
        for value in trial.state[params[0]].values()
        if isinstance(value, Tensor) and value.shape == params[0].shape
    ]
    return torch.cat([param.detach().flatten() for param in params]), len(kept)
