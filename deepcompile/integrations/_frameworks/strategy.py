"""A Lightning strategy that calls prepare() where DDPStrategy would wrap the module."""

import contextlib
import functools
import re
import secrets
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins.io import AsyncCheckpointIO
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_warn
from lightning.pytorch.utilities.seed import isolate_rng
from lightning_utilities import apply_to_collection
from torch.optim import Optimizer

import deepcompile

from .._after_save import AfterSave
from . import sharding

_KEY = "deepcompile_shards"  # in a checkpoint: the name of the folder beside it that holds the optimizers' state
_AUTOCAST = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}


class Strategy(DDPStrategy):
    """For `lightning.Trainer(strategy=...)`. The keywords are those of `deepcompile.prepare`."""

    strategy_name = "deepcompile"

    def __init__(self, **prepare_options: Any) -> None:
        super().__init__()
        self._options = sharding.checked_options(prepare_options, "Strategy()")
        self._loaded_from = Path()
        self._in_background, self._after_save = False, AfterSave()

    def setup(self, trainer: Trainer) -> None:
        assert self.accelerator is not None and self.model is not None
        self.accelerator.setup(trainer)
        if not sharding.is_prepared(self.model):
            if self._layer_sync:
                self.model = self._layer_sync.apply(self.model)
            self.precision_plugin.convert_module(self.model)
        is_fitting = trainer.state.fn == TrainerFn.FITTING
        if is_fitting:
            self.setup_optimizers(trainer)
        options = sharding.under_autocast(self._options, _AUTOCAST.get(self.precision_plugin.precision))
        if is_fitting and getattr(self.precision_plugin, "scaler", None):
            sharding.refuse_fp16_gradients(self.model, options)
        if is_fitting and options.get("param_dtype") in (torch.bfloat16, torch.float16):
            _refuse_averages(trainer)
        sharding.compile_once(self.model)
        sharding.prepare(self.model, [self.model], self.optimizers * is_fitting, options | {"device": self.root_device})
        self.model_to_device()  # the weights are there; this tells the module, and moves its metrics
        self.setup_precision_plugin()
        self._in_background = is_fitting and isinstance(self.checkpoint_io, AsyncCheckpointIO) and not _links(trainer)

    @contextlib.contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        assert self.model is not None
        with deepcompile.no_sync(self.model):
            yield

    def lightning_module_state_dict(self) -> dict[str, Any]:
        assert self.model is not None
        if not sharding.is_prepared(self.model):
            return super().lightning_module_state_dict()
        weights = sharding.whole_state_dict(self.model, rank0_only=True)
        # on_save_checkpoint() runs on every rank, and may look for any key.
        return weights if self.is_global_zero else dict.fromkeys(self.model.state_dict(), torch.empty(0))

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return {}

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        """The shards go first, into a new folder, so that a file never names those of another step."""
        assert self.model is not None
        self._after_save.wait()
        save, io = None, self.checkpoint_io
        if checkpoint.get("optimizer_states"):
            folder = self.broadcast(f"{filepath}.shards-{secrets.token_hex(8)}")
            save = deepcompile.save(
                folder, self.model, self.optimizers, trainable_only=True, background=self._in_background
            )
            checkpoint[_KEY] = Path(folder).name
        self._after_save = AfterSave(save)
        if not self.is_global_zero:
            return
        if save:  # the plugin's own thread would not tell when the file is written
            assert isinstance(io, AsyncCheckpointIO) and io.checkpoint_io is not None
            io = io.checkpoint_io
            checkpoint = apply_to_collection(checkpoint, torch.Tensor, lambda each: each.detach().clone())
        self._after_save.then(lambda: io.save_checkpoint(checkpoint, filepath, storage_options=storage_options))
        self._after_save.then(functools.partial(self._remove_shards, filepath, but=checkpoint.get(_KEY)))

    def remove_checkpoint(self, filepath: Any) -> None:
        self._after_save.then(functools.partial(super().remove_checkpoint, filepath))
        self._after_save.then(lambda: self._remove_shards(filepath))

    def _remove_shards(self, filepath: Any, but: str | None = None) -> None:
        file = Path(filepath)
        for folder in file.parent.glob("*.shards-*") if self.is_global_zero else ():
            if folder.name != but and re.fullmatch(re.escape(file.name) + r"\.shards-[0-9a-f]{16}", folder.name):
                shutil.rmtree(folder)

    def load_checkpoint(self, checkpoint_path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        self._wait_for_save()
        self._loaded_from = Path(checkpoint_path).resolve()  # last.ckpt may be a link
        return super().load_checkpoint(checkpoint_path, *args, **kwargs)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        assert self.model is not None
        if _KEY not in checkpoint:  # a checkpoint of DDP, with whole state
            for optimizer, state in zip(self.optimizers, checkpoint["optimizer_states"], strict=True):
                optimizer.load_state_dict(state)
            return
        if not (folder := self._loaded_from.with_name(checkpoint[_KEY])).is_dir():
            raise FileNotFoundError(
                f"{self._loaded_from} keeps its optimizer state in {folder}, which is missing. Copy that folder along "
                "with the file, or start from the weights alone with load_from_checkpoint()."
            )
        with isolate_rng():  # Lightning resumes no random state
            deepcompile.load(folder, self.model, self.optimizers)

    def _wait_for_save(self) -> None:
        self._after_save.wait()
        if self._in_background:
            self.barrier()  # until rank 0 has written the file

    def on_exception(self, exception: BaseException) -> None:
        self._in_background = False  # the other ranks may not reach teardown()'s barrier
        super().on_exception(exception)

    def teardown(self) -> None:
        """Leaves the model on its device, where its shards are."""
        self._wait_for_save()
        self._in_background = False  # nothing would wait for a later save
        for part in (self.cluster_environment, self.precision_plugin, self.accelerator, self.checkpoint_io):
            assert part is not None
            part.teardown()


def _links(trainer: Any) -> bool:
    if links := any(getattr(callback, "save_last", None) == "link" for callback in trainer.checkpoint_callbacks):
        rank_zero_warn(
            'Training stops while the optimizer\'s state is saved, since save_last="link" would point at a file that '
            "is not written yet. Leave save_last out to save in the background."
        )
    return links


def _refuse_averages(trainer: Any) -> None:
    for callback in trainer.callbacks:
        if any(cls.__name__.endswith("WeightAveraging") for cls in type(callback).__mro__):
            raise ValueError(
                f"{type(callback).__name__} would average 16-bit weights, and write them over the fp32 masters. "
                "Pass Strategy(param_dtype=None), which keeps the weights in fp32 under autocast."
            )
