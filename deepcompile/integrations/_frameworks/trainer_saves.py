"""A Trainer's checkpoints. The user's class stands between the two classes here, so that its overrides run."""

import contextlib
import functools
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel, Trainer
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, sort_checkpoints
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

import deepcompile

from ..._torch.modules import unwrap
from . import adapters, folders, sharding, whole_weights
from .folders import SHARDS
from .resuming import load_edits, load_optimizers
from .saves import Saves, finish_commit, together

_CHECKPOINT_FILES = (
    r"(model|pytorch_model|adapter_model)(-\d{5}-of-\d{5})?\.(safetensors|bin)(\.index\.json)?"
    rf"|(optimizer|scheduler|scaler)\.pt|rng_state(_\d+)?\.pth|{folders.SHARD_FILES}"
)


class _Saving(Trainer):
    """What the two classes share."""

    args: Any
    model: Any
    optimizer: Any
    lr_scheduler: Any
    accelerator: Any
    _zero_saves: Saves
    _zero_in_background: bool
    _zero_overridden: set[str]  # by the user's class
    _zero_weights: dict[str, Any] | None = None  # while a model is being saved
    _zero_lacks_weights = False  # a checkpoint is being resumed, and its weights are still to come from the shards
    _zero_run = _zero_staged_run = ""  # while a checkpoint is staged: the run's folder, and its hidden stand-in

    @contextlib.contextmanager
    def _zero_staging(self, trial: Any) -> Iterator[None]:
        """Inside, Trainer writes a checkpoint to a hidden folder. It is committed once its shards are."""
        run, name = self._get_output_dir(trial), f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}"
        folder, limit = Path(os.path.abspath(run), name), self.args.save_total_limit
        best = None

        def publish(hidden: Path) -> None:
            if (hidden / name).exists():
                folders.commit(hidden / name, folder, _CHECKPOINT_FILES)
            folders.move_entries(hidden, folder.parent)
            _rotate(folder.parent, limit, {folder.name, best and Path(best).name})

        def place() -> Path:
            return folder.with_name(folders.PARTIAL)

        with self._zero_saves.staging(self.accelerator._all_ranks(), "a checkpoint", place, publish) as hidden:
            self._zero_run, self._zero_staged_run = run, str(hidden)
            try:
                yield
            finally:
                self._zero_run = self._zero_staged_run = ""
            best = self.state.best_model_checkpoint
        if self.args.push_to_hub:
            self._push_from_checkpoint(os.path.join(run, name))

    def _zero_load(self, checkpoint: Path, optimizer: Any) -> None:
        """Loads the shards, and then what an override, a callback or a person has changed in Trainer's own files."""
        deepcompile.load(checkpoint / SHARDS, self.model, optimizer)
        if any((checkpoint / name).exists() for name in (SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME)):
            load_edits(checkpoint, self.model)
        for adapter, file in adapters.files_in(checkpoint, self.model).items():
            if file.exists():
                load_edits(file, self.model, functools.partial(adapters.names_in_file, adapter))
        self._zero_lacks_weights = False

    def _zero_correct_dtype(self, folder: Path) -> None:
        """Writes the saved weights' dtype into the config, where save_pretrained() has noted param_dtype."""
        model = unwrap(self.model)
        if isinstance(model, PreTrainedModel) and not adapters.has_adapters(model):
            first = next(param for param in model.parameters() if param.is_floating_point())
            if (dtype := sharding.original(first).dtype) not in (first.dtype, model.config.dtype):
                model.config.dtype = dtype
                model.config.save_pretrained(folder)

    @contextlib.contextmanager
    def _zero_whole_weights(self) -> Iterator[None]:
        """Gathers the weights on rank 0, for `_save` and for any saver that calls state_dict() by itself."""
        before, model = self._zero_weights, self.model
        if not sharding.state_of(model):
            yield
            return
        self._zero_weights = sharding.weights_to_save(model)
        prompts = getattr(model, "prompt_encoder", None)  # PEFT runs it while saving
        try:
            with (
                deepcompile.gathered(prompts) if prompts else contextlib.nullcontext(),
                whole_weights.showing(model, self._zero_weights),
            ):
                yield
        finally:
            self._zero_weights = before


class StagedSaves(_Saving):
    """Does what must hold even if an override skips super(), and so stands before the user's class."""

    def _get_output_dir(self, trial: Any) -> str:
        return self._zero_staged_run or super()._get_output_dir(trial)

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        # A background save is still hidden when super() returns, so an override's own files must go there too.
        with self._zero_staging(trial) if self._zero_in_background else contextlib.nullcontext():
            super()._save_checkpoint(model, trial)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        if not self._zero_staged_run:
            super()._push_from_checkpoint(checkpoint_folder)

    def save_model(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        """Saves whole weights. At stage 3 or under param_dtype, every rank calls it."""
        may_skip_super = "save_model" in self._zero_overridden
        with self._zero_whole_weights() if may_skip_super else contextlib.nullcontext():
            super().save_model(output_dir, *args, **kwargs)

    def _save(self, output_dir: str | None = None, state_dict: dict | None = None) -> None:
        if not self.args.should_save:  # newer versions come here on all ranks, and only rank 0 has the weights
            return
        if not self._zero_staged_run:
            self._zero_saves.wait_alone()  # it may be filling the same folder
        super()._save(output_dir, state_dict=self._zero_weights if state_dict is None else state_dict)
        self._zero_correct_dtype(Path(output_dir or self.args.output_dir))

    def _finalize_training(self, trial: Any, *args: Any, **kwargs: Any) -> Any:
        self._zero_saves.wait(self.accelerator._all_ranks(), "the end of training")
        handler = self.callback_handler
        if sharding.is_sharded(self.model):
            vars(handler)["on_train_end"] = functools.partial(self._zero_serving_savers, handler.on_train_end)
        try:
            return super()._finalize_training(trial, *args, **kwargs)
        finally:
            vars(handler).pop("on_train_end", None)

    def _zero_serving_savers(self, on_train_end: Any, *args: Any, **kwargs: Any) -> Any:
        """Runs the callbacks, of which one may save the model on rank 0 alone, as those of W&B and DVCLive do."""
        with whole_weights.reading(self.model), together(self.accelerator._all_ranks(), "on_train_end()"):
            return on_train_end(*args, **kwargs)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, *args: Any, **kwargs: Any) -> None:
        self._zero_saves.wait(ranks := self.accelerator._all_ranks(), "resuming")
        finish_commit(ranks, Path(resume_from_checkpoint), "resuming")
        # The weights come later and straight into the shards, unless an override may want to see or edit them.
        is_overridden = "_load_from_checkpoint" in self._zero_overridden
        self._zero_lacks_weights = Path(resume_from_checkpoint, SHARDS).exists() and not is_overridden
        if not self._zero_lacks_weights:
            with together(ranks, "resuming"):
                if ranks.rank == 0 and any(param.is_meta for param in self.model.parameters()):
                    raise RuntimeError(
                        f"Trainer reads the weights of {resume_from_checkpoint} whole, but the model is on meta on "
                        "rank 0, where they would be lost. Build it on the CPU there."
                    )
            super()._load_from_checkpoint(resume_from_checkpoint, *args, **kwargs)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint and self._zero_lacks_weights and "_load_optimizer_and_scheduler" in self._zero_overridden:
            self._zero_load(Path(checkpoint), None)  # the override may skip super()
        super()._load_optimizer_and_scheduler(checkpoint)


class ShardedSaves(_Saving):
    """Does with shards what Trainer does with whole tensors. It stands behind the user's class."""

    _zero_has_shards = False  # in the checkpoint that is being saved

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        # In a checkpoint a barrier follows, at which the other ranks would not hear of a failure. At stage 3 they
        # must also serve rank 0, which may run the model for its model card.
        ranks = (self._zero_staged_run or sharding.is_sharded(self.model)) and self.accelerator._all_ranks()
        with self._zero_whole_weights(), together(ranks, "save_model()") if ranks else contextlib.nullcontext():
            super().save_model(*args, **kwargs)

    def _save(self, output_dir: str | None = None, state_dict: dict | None = None) -> None:
        folder = Path(output_dir or self.args.output_dir)
        is_export = not self._zero_staged_run
        with folders.exporting(folder) if is_export else contextlib.nullcontext(folder) as hidden:
            if is_export and (card := folder / "README.md").is_file() and adapters.has_adapters(self.model):
                shutil.copy(card, hidden)  # PEFT adds to it
            super()._save(str(hidden), state_dict=state_dict)
            self._zero_correct_dtype(hidden)

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        with contextlib.nullcontext() if self._zero_staged_run else self._zero_staging(trial):
            self._zero_fill_checkpoint(model, trial)

    def _zero_fill_checkpoint(self, model: nn.Module, trial: Any) -> None:
        staged = Path(self._zero_staged_run, f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}")
        self._zero_has_shards = False
        with together(self.accelerator._all_ranks(), "a checkpoint"):
            super()._save_checkpoint(model, trial)
            if step := self.state.best_global_step:  # Trainer has looked for it in the hidden folder
                best = os.path.join(self._zero_run, f"{PREFIX_CHECKPOINT_DIR}-{step}")
                if step == self.state.global_step or os.path.exists(best):
                    self.state.best_model_checkpoint = best
                if self.args.should_save:
                    self.state.save_to_json(str(staged / TRAINER_STATE_NAME))
        if self.args.load_best_model_at_end and not self._zero_has_shards:
            self._zero_save_shards(staged, None)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        self._zero_save_shards(Path(output_dir), self.optimizer)
        if self.args.should_save:
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))

    def _zero_save_shards(self, checkpoint: Path, optimizer: Any) -> None:
        background = self._zero_in_background and bool(self._zero_staged_run)
        options = {"trainable_only": adapters.has_adapters(self.model), "background": background}
        with sharding.requiring_grad(adapters.not_from_base(self.model, self.accelerator._all_ranks()), True):
            self._zero_saves.save_shards(checkpoint / SHARDS, self.model, optimizer, **options)
        self._zero_has_shards = True

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None:
            return
        shards, schedule = Path(checkpoint, SHARDS), Path(checkpoint, SCHEDULER_NAME)  # none under save_only_model
        if self._zero_lacks_weights:
            self._zero_load(Path(checkpoint), self.optimizer if schedule.exists() else None)
        elif shards.exists():
            if schedule.exists():
                load_optimizers(shards, self.model, self.optimizer)
        elif (whole := Path(checkpoint, OPTIMIZER_NAME)).exists():  # from DDP. Trainer would put all of it on the GPU
            self.optimizer.load_state_dict(torch.load(whole, map_location="cpu", weights_only=True))
        elif schedule.exists() or any(Path(checkpoint).glob("global_step*")):
            raise FileNotFoundError(
                f"{checkpoint} has neither {SHARDS}/ nor {OPTIMIZER_NAME}. Optimizer state of DeepSpeed or FSDP "
                "can't be read. Load the weights with from_pretrained(), and train without resume_from_checkpoint."
            )
        if schedule.exists():
            self.lr_scheduler.load_state_dict(torch.load(schedule, weights_only=True))

    def _load_best_model(self) -> None:
        ranks, best = self.accelerator._all_ranks(), Path(str(self.state.best_model_checkpoint))
        finish_commit(ranks, best, "loading the best model")
        if (best / SHARDS).exists():
            self._zero_load(best, None)
        else:
            super()._load_best_model()

    def _finalize_training(self, trial: Any, *args: Any, **kwargs: Any) -> Any:
        if self.args.should_save and self.args.save_total_limit == 1 and (best := self.state.best_model_checkpoint):
            _rotate(Path(self._get_output_dir(trial)), 1, {Path(best).name})  # Trainer would, file by file
        return super()._finalize_training(trial, *args, **kwargs)


def _rotate(run: Path, limit: int | None, kept: set[Any]) -> None:
    """Discards the oldest checkpoints beyond the limit, but none that is named in `kept`."""
    if limit and limit > 0:
        saved = [Path(each) for each in sort_checkpoints(str(run), use_mtime=True)]
        for folder in [each for each in saved if each.name not in kept][: max(len(saved) - limit, 0)]:
            folders.discard(folder)
