"""with_zero(): a Trainer whose Accelerator is this package's, and whose checkpoints hold shards."""

import contextlib
import functools
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch
import transformers
from torch import nn
from transformers import PreTrainedModel, Trainer
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, rotate_checkpoints

import deepcompile

from .._after_save import AfterSave
from .._deepspeed.config import Settings
from .._deepspeed.engine import notify
from .._deepspeed.optimizers import build_optimizer, build_scheduler
from .._deepspeed.startup import keywords_for, matching_parameters
from . import sharding, trainer_config, trainer_replay
from .accelerator import FOLDER, Accelerator, move_into_place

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
    overridden = [name for name in vars(_Zero) if name.startswith("_") and not name.startswith(("__", "_zero"))]
    if gone := [name for name in overridden if not hasattr(Trainer, name)]:
        raise RuntimeError(
            f"with_zero() extends Trainer.{gone[0]}, which transformers {transformers.__version__} lacks. Install a "
            'tested version: pip install "transformers>=5.17,<5.28"'
        )
    options = sharding.checked_options(prepare_options, "with_zero()")
    members: dict[str, Any] = {"_zero_config": config, "_zero_options": options}
    members |= {"_zero_captures": capture, "_zero_in_background": background_saves}
    # The name goes into model cards, and TRL's telemetry and tags depend on it.
    return type(trainer_class.__name__, (_Zero, trainer_class), members)


class _Zero(Trainer):
    """Stands before the user's class, so that super() reaches that class's methods."""

    args: Any
    model: Any
    optimizer: Any
    lr_scheduler: Any
    _zero_config: Any
    _zero_captures: bool
    _zero_step: Any = None
    _zero_options: dict[str, Any]
    _zero_weights: dict[str, Any] | None = None  # while a model is being saved
    _zero_in_background: bool
    _zero_defers_shards = False  # while Trainer writes the rest of a checkpoint

    def _build_accelerator_args(self, **kwargs: Any) -> dict[str, Any]:
        self._zero_accelerator_args = super()._build_accelerator_args(**kwargs)
        return self._zero_accelerator_args

    def create_accelerator_and_postprocess(self) -> None:
        options, handlers = self._zero_options, []
        trainer_config.check_arguments(self.args, stage=0)
        if settings := self._zero_settings():
            handlers.append(trainer_config.loss_scaler(settings))
            options = self._zero_options_from(settings) | options
            self._zero_in_background |= settings["checkpoint.writer.decoupled"]
        if self._zero_in_background and self.args.push_to_hub:
            raise ValueError(
                "push_to_hub would upload a checkpoint that a background save has not finished. Leave out push_to_hub, "
                "or background_saves and the config's checkpoint.writer.decoupled."
            )
        self._zero_after_save = AfterSave()
        self._zero_stage = sharding.stage_of(options)
        trainer_config.check_arguments(self.args, self._zero_stage)
        super().create_accelerator_and_postprocess()  # which has no hook for another class
        arguments = self._zero_accelerator_args
        arguments["kwargs_handlers"] = [*arguments.get("kwargs_handlers", ()), *handlers]
        self.accelerator = Accelerator(zero=options, **arguments)
        self.gather_function = functools.partial(self.accelerator.gather_for_metrics, **self.gather_function.keywords)

    def _zero_settings(self, steps: int = 1) -> Settings | None:
        return None if self._zero_config is None else trainer_config.read_config(self._zero_config, self.args, steps)

    def _zero_options_from(self, settings: Settings) -> dict[str, Any]:
        options = keywords_for(settings, self.args.world_size)
        del options["param_dtype"]  # follows from the mixed precision
        if patterns := settings["data_types.keep_in_fp32_modules"]:
            if self.model is None:
                raise ValueError("With model_init, pass keep_fp32= in place of data_types.keep_in_fp32_modules.")
            options["keep_fp32"] = matching_parameters(self.model, patterns)
        return options

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """Left to prepare() where the whole model may not fit, unless TRL is about to run it."""
        runs_now = getattr(self.args, "precompute_ref_log_probs", False)
        if runs_now or (self._zero_stage < 3 and not any(param.is_meta for param in model.parameters())):
            super()._move_model_to_device(model, device)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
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
        return super().evaluation_loop(*args, **kwargs)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Every rank calls it."""
        if not sharding.is_prepared(self.model):
            return super().save_model(output_dir, _internal_call)
        self._zero_weights = _weights_to_save(self.model)
        prompts = getattr(self.model, "prompt_encoder", None)  # PEFT runs it while saving
        try:
            with deepcompile.gathered(prompts) if prompts else contextlib.nullcontext():
                super().save_model(output_dir, _internal_call)
        finally:
            self._zero_weights = None
        if _internal_call and output_dir and self.args.save_only_model and self.args.load_best_model_at_end:
            deepcompile.save(Path(output_dir, FOLDER), self.model, None, trainable_only=_has_adapters(self.model))

    def _save(self, output_dir: str | None = None, state_dict: dict | None = None) -> None:
        super()._save(output_dir, state_dict=self._zero_weights if state_dict is None else state_dict)
        model = sharding.uncompiled(self.model)
        wrote_weights = (
            self._zero_weights is not None and self.args.should_save
        )  # newer versions come here on all ranks
        if wrote_weights and isinstance(model, PreTrainedModel) and not _has_adapters(model):
            # save_pretrained() noted the compute dtype, to which from_pretrained() would round the weights.
            model.config.dtype = next(
                each for each in sharding.original_dtypes(model).values() if each.is_floating_point
            )
            model.config.save_pretrained(output_dir or self.args.output_dir)

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        """In the background, the folder has a hidden name until its shards are committed. Rotation waits too."""
        if not self._zero_in_background or self.args.save_only_model:
            return super()._save_checkpoint(model, trial)
        self._zero_wait_for_save()
        limit, self._zero_defers_shards = self.args.save_total_limit, True
        try:
            super()._save_checkpoint(model, trial)
        finally:
            self.args.save_total_limit, self._zero_defers_shards = limit, False
        run, best = self._get_output_dir(trial), self.state.best_model_checkpoint
        folder = Path(run, f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}").absolute()
        hidden = folder.with_name(".checkpoint.partial")
        self.accelerator.wait_for_everyone()
        if self.args.should_save:
            shutil.rmtree(hidden, ignore_errors=True)  # left by a killed job
            folder.rename(hidden)
        save = self._zero_save_shards(hidden, background=True)
        self._zero_after_save = AfterSave(save)
        if self.args.should_save:
            self._zero_after_save.then(lambda: move_into_place(hidden, folder))
            self._zero_after_save.then(lambda: rotate_checkpoints(run, limit, best, use_mtime=True))

    def _zero_save_shards(self, checkpoint: str | Path, background: bool = False) -> Any:
        options = {"trainable_only": _has_adapters(self.model), "background": background}
        return deepcompile.save(Path(checkpoint, FOLDER), self.model, self.optimizer, **options)

    def _zero_wait_for_save(self) -> None:
        if self._zero_in_background:
            self._zero_after_save.wait()
            self.accelerator.wait_for_everyone()  # until rank 0 has moved the folder into place

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        self._zero_wait_for_save()
        return super()._finalize_training(*args, **kwargs)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if self._zero_defers_shards:
            self.args.save_total_limit = None  # only now, since the arguments were saved with the model
        else:
            self._zero_save_shards(output_dir)
        if self.args.should_save:
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, *args: Any, **kwargs: Any) -> None:
        if not Path(resume_from_checkpoint, FOLDER).exists():  # or the weights come later, into the shards
            super()._load_from_checkpoint(resume_from_checkpoint, *args, **kwargs)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None:
            return
        schedule = Path(checkpoint, SCHEDULER_NAME)  # missing under save_only_model
        if Path(checkpoint, FOLDER).exists():
            deepcompile.load(Path(checkpoint, FOLDER), self.model, self.optimizer if schedule.exists() else None)
        elif (whole := Path(checkpoint, OPTIMIZER_NAME)).exists():  # from DDP. Trainer would put all of it on the GPU
            self.optimizer.load_state_dict(torch.load(whole, map_location="cpu", weights_only=True))
        elif schedule.exists() or any(Path(checkpoint).glob("global_step*")):
            raise FileNotFoundError(
                f"{checkpoint} has neither {FOLDER}/ nor {OPTIMIZER_NAME}. Optimizer state of DeepSpeed or FSDP "
                "can't be read. Load the weights with from_pretrained(), and train without resume_from_checkpoint."
            )
        if schedule.exists():
            self.lr_scheduler.load_state_dict(torch.load(schedule, weights_only=True))

    def _load_best_model(self) -> None:
        if not (folder := Path(str(self.state.best_model_checkpoint), FOLDER)).exists():
            return super()._load_best_model()
        deepcompile.load(folder, self.model, None)


def _has_adapters(model: nn.Module) -> bool:
    return bool(getattr(model, "peft_config", None))


def _weights_to_save(model: Any) -> dict[str, Any]:
    """On rank 0. Of a model with adapters, only what PEFT may pick from: the frozen rest can be huge. Collective."""
    if not _has_adapters(model):
        return sharding.whole_state_dict(model, rank0_only=True)
    model = sharding.uncompiled(model)
    wanted = [param for name, param in model.named_parameters() if model.peft_config.keys() & name.split(".")]
    for end in ("get_input_embeddings", "get_output_embeddings"):
        with contextlib.suppress(AttributeError, NotImplementedError):  # not every model has both
            wanted += getattr(model, end)().parameters()
    with sharding.requiring_grad([param for param in wanted if param.is_floating_point()], True):
        weights = sharding.whole_state_dict(model, rank0_only=True, trainable_only=True)
    return dict(model.named_buffers()) | weights if weights else {}
