"""Finds out whether an optimizer can run on shards, by trying it on small weights, whole and in parts."""

import collections
import copy
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._config import Config

_SHAPES = (136, 160), (34, 40, 4, 4)  # some optimizers single out large matrices, and some convolutions
_NEVER = {torch.optim.LBFGS: "it steers by each rank's own loss", torch.optim.SparseAdam: "reduced gradients are dense"}


def unhooked_step(optimizer: Optimizer) -> Callable[..., Any]:
    step = type(optimizer).step
    return step.__wrapped__ if getattr(step, "hooked", False) else step  # type: ignore[attr-defined]


def inner_optimizers(optimizer: Optimizer) -> list[Optimizer]:
    """Those that it wraps, as Lookahead does."""
    return [value for value in vars(optimizer).values() if isinstance(value, Optimizer)]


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
        for group, shape in itertools.product(optimizer.param_groups, _SHAPES):
            try:
                whole, size = _train(optimizer, group, shape, device)
                state_size = max(state_size, size)
                if config.zero_stage > 0:
                    cuts = [5000, 5000, 5007]
                    parts, _ = _train(optimizer, group, shape, device, cuts, bool(config.offload_optimizer))
                    torch.testing.assert_close(parts, whole, rtol=1e-5, atol=1e-6, msg="parts moved differently")
            except _LooksUpParameters as error:
                raise ValueError(
                    f"{name}'s step() looks parameters up in {error}, but after prepare() it gets stand-ins for "
                    "them. Tell them apart by their group, or by an attribute on them."
                ) from None
            except Exception as error:
                if config.zero_stage > 0:
                    raise ValueError(
                        f"{name} needs whole matrices: on parts of one it failed, or gave other weights. "
                        f"At zero_stage={config.zero_stage} a rank has only parts, so use zero_stage=0, "
                        "or an elementwise optimizer."
                    ) from error
    return state_size


def _train(
    optimizer: Optimizer,
    group: dict[str, Any],
    shape: tuple[int, ...],
    device: torch.device,
    cuts: list[int] | None = None,
    one_by_one: bool = False,
) -> tuple[Tensor, int]:
    generator = torch.Generator().manual_seed(0)
    weight, *grads = torch.randn(4, *shape, generator=generator, device="cpu", dtype=torch.float32).to(device)

    def split(tensor: Tensor) -> list[Tensor]:
        return list(tensor.flatten().tensor_split(cuts)) if cuts else [tensor]

    params = [torch.nn.Parameter(part.clone()) for part in split(weight)]
    settings = copy.deepcopy({key: value for key, value in group.items() if key not in ("params", "param_names")})
    if isinstance(settings.get("lr"), int | float) and settings["lr"] < 0.05:  # a warm-up may start at zero
        settings["lr"] = 0.05
    trial = _copy_for_trial(optimizer, [settings], collections.defaultdict(dict))
    for grad in grads:
        for param, part in zip(params, split(grad), strict=True):
            param.grad = part.clone()
        for settings["params"] in [[param] for param in params] if one_by_one else [params]:
            unhooked_step(optimizer)(trial)
    states = {id(each.state): each.state for each in (trial, *inner_optimizers(trial))}
    kept = [value for state in states.values() for value in state[params[0]].values() if isinstance(value, Tensor)]
    weights = torch.cat([param.detach().flatten() for param in params])
    return weights, sum(value.shape == params[0].shape for value in kept)


def _copy_for_trial(optimizer: Optimizer, groups: list[dict[str, Any]], state: dict[Any, Any]) -> Optimizer:
    params = {id(param) for group in optimizer.param_groups for param in group["params"]}
    trial = object.__new__(type(optimizer))
    for key, value in vars(optimizer).items():
        if isinstance(value, Optimizer):
            shared = value.state is optimizer.state
            vars(trial)[key] = _copy_for_trial(value, groups, state if shared else collections.defaultdict(dict))
        elif isinstance(value, list | tuple | set | frozenset | dict) and any(
            (item if isinstance(item, int) else id(item)) in params for item in value
        ):
            vars(trial)[key] = _refusing_lookups(key, value)
        elif key != "step":
            vars(trial)[key] = copy.copy(value)
    vars(trial).update(state=state, param_groups=groups, _deepcompile=None)
    vars(trial).update(_optimizer_step_pre_hooks={}, _optimizer_step_post_hooks={})
    return trial


class _LooksUpParameters(Exception):
    pass


def _refusing_lookups(attribute: str, held: Any) -> Any:
    """A copy of a container of parameters, or of their ids, in which no stand-in would ever be found."""

    def refuse(*_: object) -> None:
        raise _LooksUpParameters(f"self.{attribute}")

    base, lookups = (
        (dict, ["__contains__", "__getitem__", "get"]) if isinstance(held, dict) else (list, ["__contains__"])
    )
    return type("Held", (base,), dict.fromkeys(lookups, refuse))(held)
