"""with_zero(): a Trainer whose Accelerator is this package's, and whose checkpoints hold shards."""

import functools
import os
from collections.abc import Mapping
from typing import Any, TypeVar

import torch
import transformers
from torch import nn
from transformers import Trainer

from ..._features.mesh import refuse_split
from .._deepspeed.config import Settings
from .._deepspeed.engine import notify
from .._deepspeed.optimizers import build_optimizer, build_scheduler
from . import deepspeed_config, sharding, trainer_config, trainer_replay, whole_weights
from .accelerator import Accelerator
from .saves import Saves
from .trainer_saves import ShardedSaves, StagedSaves

AnyTrainer = TypeVar("AnyTrainer", bound=Trainer)


def with_zero(
    trainer_class: type[AnyTrainer],
    /,
    config: Mapping[str, Any] | str | os.PathLike | None = None,
    capture: bool = False,
    *,
    background_saves: bool = False,
    **prepare_options: Any,
) -> type[AnyTrainer]:
    """A subclass of `trainer_class` that trains with ZeRO. `config` is a DeepSpeed config; the options override it."""
    if not (isinstance(trainer_class, type) and issubclass(trainer_class, Trainer)):
        raise TypeError(
            f"with_zero() takes Trainer or a subclass, as in with_zero(Trainer)(...), not {trainer_class!r}."
        )
    if issubclass(trainer_class, _Zero):
        raise TypeError(f"{trainer_class.__name__} already comes from with_zero(). Pass the original class.")
    names = [name for each in (_Zero, StagedSaves, ShardedSaves) for name in vars(each)]
    overridden = [name for name in names if name.startswith("_") and not name.startswith(("__", "_zero"))]
    if gone := [name for name in overridden if not hasattr(Trainer, name)]:
        raise RuntimeError(
            f"with_zero() extends Trainer.{gone[0]}, which transformers {transformers.__version__} lacks. Install a "
            'tested version: pip install "transformers>=5.17,<5.28"'
        )
    options = sharding.checked_options(prepare_options, "with_zero()")
    members: dict[str, Any] = {"_zero_config": config, "_zero_options": options}
    members |= {"_zero_captures": capture, "_zero_in_background": background_saves}
    members["_zero_overridden"] = {name for name in names if _overrides(trainer_class, name)}
    # The name goes into model cards, and TRL's telemetry and tags depend on it.
    users = () if trainer_class is Trainer else (trainer_class,)
    return type(trainer_class.__name__, (_Zero, *users, _ZeroAccelerator), members)


def _overrides(trainer_class: type, name: str) -> bool:
    return getattr(trainer_class, name, None) is not getattr(Trainer, name, None)


class _ZeroAccelerator(ShardedSaves):
    """Makes this package's Accelerator. It stands behind the user's class, whose overrides reach it by super()."""

    _zero_accelerator_class = Accelerator
    _zero_accelerator_args: dict[str, Any]
    _zero_accelerator_options: dict[str, Any]

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()  # which has no hook for another class
        self.accelerator = self._zero_accelerator_class(
            zero=self._zero_accelerator_options, **self._zero_accelerator_args
        )
        self.gather_function = functools.partial(self.accelerator.gather_for_metrics, **self.gather_function.keywords)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        output = super().evaluation_loop(*args, **kwargs)
        # sentence-transformers goes on to its evaluator. By this flag it tells whether all ranks must run that alike.
        self.is_fsdp_enabled = getattr(self, "evaluator", None) is not None and sharding.is_sharded(self.model)
        return output


class _Zero(StagedSaves):
    """Applies with_zero()'s options. It stands before the user's class, so super() reaches that class's methods."""

    args: Any
    model: Any
    optimizer: Any
    lr_scheduler: Any
    _zero_config: Any
    _zero_captures: bool
    _zero_step: Any = None
    _zero_options: dict[str, Any]
    # Trainer would count on the FSDP that ZeRO replaces.
    is_distributed_loading_by_transformers: Any = property(lambda self: False, lambda self, value: None)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if getattr(self.args, "use_vllm", False):
            refuse_split(self.model, "use_vllm")
        if self._zero_stage == 3 and getattr(self.args, "use_vllm", False):
            if not hasattr(generation := getattr(self, "vllm_generation", None), "_iter_named_params"):
                raise ValueError(
                    f"{type(self).__name__} sends weights to vLLM in a way of its own, which needs them whole. Use "
                    "zero_stage=2."
                )
            whole_weights.stream_to_vllm(generation)

    def _build_accelerator_args(self, **kwargs: Any) -> dict[str, Any]:
        arguments = self._zero_accelerator_args = super()._build_accelerator_args(**kwargs)
        arguments["kwargs_handlers"] = [*arguments.get("kwargs_handlers", ()), *self._zero_handlers]
        return arguments | {"parallelism_config": None}  # the stock Accelerator, which is made first, wants FSDP for it

    def create_accelerator_and_postprocess(self) -> None:
        options = self._zero_options
        self._zero_handlers: list[Any] = []
        if self._zero_config is None:  # it is set with no plugin under `deepcompile run`
            self._zero_config = self.args.deepspeed
        trainer_config.check_arguments(self.args)
        if settings := self._zero_settings():
            self._zero_handlers.append(deepspeed_config.loss_scaler(settings))
            options = deepspeed_config.options_of(settings, self.args.world_size, self.model, options)
            self._zero_in_background |= settings["checkpoint.writer.decoupled"]
        if self._zero_in_background and self.args.push_to_hub:
            raise ValueError(
                "push_to_hub would upload a checkpoint that a background save has not finished. Leave out push_to_hub, "
                "or background_saves and the config's checkpoint.writer.decoupled."
            )
        self._zero_saves, self._zero_accelerator_options = Saves(), options
        self._zero_stage = sharding.stage_of(options)
        super().create_accelerator_and_postprocess()
        if not isinstance(self.accelerator, Accelerator):
            raise TypeError(
                f"{type(self).__name__}.create_accelerator_and_postprocess() makes an Accelerator of its own, which "
                "would train without ZeRO. Let it call super(), and change the arguments in _build_accelerator_args()."
            )

    def _zero_settings(self, steps: int = 1) -> Settings | None:
        return None if self._zero_config is None else trainer_config.read_config(self._zero_config, self.args, steps)

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """Moves the model, or leaves that to prepare() if the whole may not fit and TRL isn't about to run it."""
        runs_now = getattr(self.args, "precompute_ref_log_probs", False)
        if runs_now or (self._zero_stage < 3 and not any(param.is_meta for param in model.parameters())):
            super()._move_model_to_device(model, device)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        self.accelerator._take_dtensors(self.model)  # or each mesh would get groups of its own, in checkpoints too
        if (settings := self._zero_settings()) and settings["optimizer.type"]:
            if self.optimizer is None and self.optimizer_cls_and_kwargs is None:
                trainable = [param for param in self.model.parameters() if param.requires_grad]
                name, params = settings["optimizer.type"], settings["optimizer.params"]
                self.optimizer = build_optimizer(name, params, trainable, self.model)
            elif not sharding.is_prepared(self.model):
                notify("The config's optimizer has no effect, since the Trainer was given one.")
        return super().create_optimizer(*args, **kwargs)

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        if (settings := self._zero_settings(num_training_steps)) and settings["scheduler.type"]:
            if self.lr_scheduler is None:
                name, params = settings["scheduler.type"], settings["scheduler.params"]
                self.lr_scheduler = build_scheduler(name, params, optimizer or self.optimizer)
                self._created_lr_scheduler = True
            else:
                notify("The config's scheduler has no effect, since the Trainer was given one.")
        return super().create_scheduler(num_training_steps, optimizer)

    def training_step(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        if not self._zero_captures:
            return super().training_step(*args, **kwargs)
        self._zero_step = self._zero_step or trainer_replay.replayed(super().training_step)
        return self._zero_step(self, *args, **kwargs)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        if not sharding.is_prepared(self.model):  # Trainer would prepare it for inference, and training may follow
            self.accelerator.prepare_model(self.model)
        try:
            return super().evaluation_loop(*args, **kwargs)
        finally:
            self.is_fsdp_enabled = False  # see _ZeroAccelerator
