"""Finds out at prepare() whether an optimizer can run on shards, by trying a copy on small weights."""

import collections
import contextlib
import itertools
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, optim
from torch.optim import Optimizer

from .._base.config import Config
from .copies import LooksUpParameters, as_one_step, copy_for_trial, copy_settings, inner_optimizers, unhooked_step
from .watch import NotElementwise, Watch, mark, refusal

KNOWN_ELEMENTWISE = (
    optim.ASGD, optim.Adadelta, optim.Adagrad, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam,
    optim.RMSprop, optim.Rprop, optim.SGD,
)  # fmt: skip
_SHAPES = (136, 160), (34, 40, 4, 4)  # some optimizers single out large matrices, and some convolutions
_CUTS = [5000, 5000, 5007]
_NEVER = {optim.LBFGS: "it steers by each rank's own loss", optim.SparseAdam: "reduced gradients are dense"}

with_own_kernels: "weakref.WeakSet[Optimizer]" = weakref.WeakSet()  # whose trial passed raw memory to other code


def probe(optimizer: Optimizer, config: Config, device: torch.device) -> int:
    """Raises unless the optimizer suits the stage. Returns how many state tensors it keeps per weight."""
    name = type(optimizer).__name__
    for kind, reason in _NEVER.items():
        if isinstance(optimizer, kind):
            raise ValueError(f"{name} is not supported, because {reason}. Use another optimizer.")
    if type(optimizer) in (optim.Adam, optim.AdamW):
        return 2 + any(group["amsgrad"] for group in optimizer.param_groups)
    if type(optimizer) is optim.Adagrad:  # makes its state when it is built, so a bare copy can't step
        return 1
    judged = config.shards_state and type(optimizer) not in KNOWN_ELEMENTWISE
    state_size = 0
    for group, shape in itertools.product(optimizer.param_groups, _SHAPES):
        weight, *grads = _random(shape, device)
        try:
            whole = _Trial(optimizer, group, [weight]).train([[grad] for grad in grads])
        except LooksUpParameters as error:
            raise ValueError(
                f"{name}'s step() looks parameters up in {error}, but after prepare() it gets stand-ins for "
                "them. Tell them apart by their group, or by an attribute on them."
            ) from None
        except Exception as error:  # it may need arguments, or other shapes; its real steps are watched all the same
            if judged and needs_closure(optimizer, device):
                raise ValueError(refusal_of_closure(optimizer)) from error
            continue
        state_size = max(state_size, whole.state_size())
        if judged:
            _compare_parts(optimizer, group, weight, grads, whole.weights(), bool(config.offload_optimizer))
    return state_size


def _compare_parts(
    optimizer: Optimizer, group: dict[str, Any], weight: Tensor, grads: list[Tensor], expected: Tensor, offload: bool
) -> None:
    name = type(optimizer).__name__
    uncut = not offload and (not dist.is_initialized() or dist.get_world_size() == 1)
    for one_by_one in (False, True) if offload else (False,):
        try:
            parts = _train_parts(optimizer, group, weight, grads, uncut, one_by_one)
            torch.testing.assert_close(parts.weights(), expected, rtol=1e-5, atol=1e-6, equal_nan=True)
        except Exception as error:
            if one_by_one:
                raise ValueError(
                    f"{name} gives other weights when its step() is called once for each bucket, as offloading "
                    "does. Use offload_optimizer=False."
                ) from error
            evidence = error if isinstance(error, NotElementwise) else "on parts it failed, or gave other weights"
            raise ValueError(refusal(name, _couples(optimizer, group, weight, grads[0]), evidence)) from error


def needs_closure(optimizer: Optimizer, device: torch.device) -> bool:
    """Whether step(closure) does more than call the closure first, as SAM does, or one that steers by the loss."""

    def step(passing_closure: bool) -> Tensor | None:
        def closure() -> Tensor:
            param.grad = param.detach().sin()
            return param.detach().square().mean() / 1000

        with contextlib.suppress(Exception):
            trial = _Trial(optimizer, optimizer.param_groups[0], [_random(_SHAPES[0], device)[0]])
            (param,) = trial.params
            with torch.random.fork_rng([device] if device.type == "cuda" else []):
                for _ in range(3):
                    closure()
                    unhooked_step(optimizer)(trial.optimizer, **({"closure": closure} if passing_closure else {}))
            return trial.weights().nan_to_num()
        return None

    without, given = step(False), step(True)
    return given is not None and (without is None or not torch.allclose(without, given, rtol=1e-6, atol=1e-7))


def refusal_of_closure(optimizer: Optimizer) -> str:
    inner = [f"optimizer.{key}" for key, value in vars(optimizer).items() if isinstance(value, Optimizer)]
    remedy = "Make those passes in the training loop, around an optimizer that needs no closure."
    if inner:
        remedy = f"Pass the optimizer that it wraps, {inner[0]}, to prepare() in its place, and go on calling this one."
    return (
        f"{type(optimizer).__name__}'s step() runs the closure itself, or steers by its loss, but a prepared "
        f"optimizer's closure runs once, before the step. {remedy}"
    )


def _random(shape: tuple[int, ...], device: torch.device) -> Tensor:
    """A weight and three gradients."""
    generator = torch.Generator().manual_seed(0)
    return torch.randn(4, *shape, generator=generator, device="cpu", dtype=torch.float32).to(device)


def _train_parts(
    optimizer: Optimizer, group: dict[str, Any], weight: Tensor, grads: list[Tensor], uncut: bool, one_by_one: bool
) -> "_Trial":
    def split(tensor: Tensor) -> list[Tensor]:
        return list(tensor.flatten().tensor_split(_CUTS))

    trial, parts = _Trial(optimizer, group, split(weight)), [split(grad.clone()) for grad in grads]
    for tensor in itertools.chain(trial.params, *parts):
        mark(tensor, f"a trial weight of shape {tuple(weight.shape)}", weight.shape)
    try:
        with Watch(optimizer in with_own_kernels, uncut).running():
            return trial.train(parts, one_by_one)
    except NotElementwise as error:
        if not error.raw:
            raise
    with_own_kernels.add(optimizer)
    return _train_parts(optimizer, group, weight, grads, uncut, one_by_one)


def _couples(optimizer: Optimizer, group: dict[str, Any], weight: Tensor, grad: Tensor) -> bool:
    """Whether another parameter's gradient changes a parameter, or a number that their group shares."""
    results = []
    weight, grad = weight[:8], grad[:8]
    with contextlib.suppress(Exception):
        for others in ([grad, grad], [30 * weight, -30 * weight]):
            trial = _Trial(optimizer, group, [weight, weight]).train([[other, grad] for other in others * 6])
            shared = [value for value in trial.group.values() if isinstance(value, float | Tensor)]
            results.append(
                repr([torch.as_tensor(each, dtype=torch.float64).tolist() for each in (trial.params[1], *shared)])
            )
    return len(results) == 2 and results[0] != results[1]


class _Trial:
    """A copy of the optimizer, with the settings of one of its groups, over the given weights."""

    def __init__(self, optimizer: Optimizer, group: dict[str, Any], weights: list[Tensor]) -> None:
        self.params = [torch.nn.Parameter(weight.clone()) for weight in weights]
        self.group = copy_settings(optimizer, group)
        self.group["params"] = self.params
        if "param_names" in group:
            self.group["param_names"] = group["param_names"][:1] * len(weights)
        if isinstance(group.get("lr"), int | float) and group["lr"] < 0.05:  # a warm-up may start at zero
            self.group["lr"] = 0.05
        self.optimizer = copy_for_trial(optimizer, [self.group], collections.defaultdict(dict))
        if callable(train := getattr(self.optimizer, "train", None)):  # or a schedule-free optimizer would not step
            train()

    def train(self, grads_by_step: list[list[Tensor]], one_by_one: bool = False) -> "_Trial":
        device = self.params[0].device
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            for grads in grads_by_step:
                for param, grad in zip(self.params, grads, strict=True):
                    param.grad = grad.clone()
                with as_one_step(self.optimizer) as rewind:
                    for params in [[param] for param in self.params] if one_by_one else [self.params]:
                        self.group["params"] = params
                        rewind()
                        unhooked_step(self.optimizer)(self.optimizer)
        return self

    def weights(self) -> Tensor:
        return torch.cat([param.detach().flatten() for param in self.params])

    def state_size(self) -> int:
        states = {id(each.state): each.state for each in (self.optimizer, *inner_optimizers(self.optimizer))}
        values = [value for state in states.values() for value in state.get(self.params[0], {}).values()]
        return sum(isinstance(value, Tensor) and value.shape == self.params[0].shape for value in values)
