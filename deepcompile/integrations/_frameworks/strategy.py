"""A Lightning strategy that calls prepare() where DDPStrategy would wrap the module."""

import contextlib
import os
import re
import secrets
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins.io import AsyncCheckpointIO, TorchCheckpointIO
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.seed import isolate_rng
from lightning_utilities import apply_to_collection
from torch.optim import Optimizer

import deepcompile

from ..._features.mesh import refuse_split
from ..._interface import optimizer_list
from ..._zero.ranks import launch_order
from ..._zero.ranks.ranks import Ranks, ranks_of
from ..._zero.sharded.tensor import ShardedTensor
from . import folders, optimizer_entries, sharding
from .buffers import Broadcasts
from .resuming import Parameters, load_optimizers
from .saves import Saves, together
from .signals import DeferredSignals

_KEY = "deepcompile_shards"  # in a checkpoint: the name of the folder beside it that holds the optimizers' state


class Strategy(DDPStrategy):
    """ZeRO for `lightning.Trainer(strategy=...)`. It takes DDP's `broadcast_buffers` and the options of `prepare`."""

    strategy_name = "deepcompile"

    def __init__(self, *, broadcast_buffers: bool = True, **prepare_options: Any) -> None:
        super().__init__()
        launch_order.request()
        self._options = sharding.checked_options(prepare_options, "Strategy()")
        self._loaded_from, self._is_sharded = Path(), False
        self._broadcasts = Broadcasts() if broadcast_buffers else None
        self._saves, self._in_background, self._has_failed = Saves(), False, False
        self._to_save: Parameters | None = None  # a background save's host buffers live as long
        self._undo = contextlib.ExitStack()  # what fit() has added to the trainer
        self._last_saved, self._link_names = "", set[str]()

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
        options = sharding.under_autocast(self._options, self.precision_plugin.precision.endswith("-mixed"))
        if is_fitting and getattr(self.precision_plugin, "scaler", None):
            sharding.refuse_fp16_gradients(self.model, options)
        if is_fitting and options.get("param_dtype") in (torch.bfloat16, torch.float16):
            _refuse_averages(trainer)
        refuse_split(self.model, "Lightning's strategy")
        sharding.compile_once(self.model)
        sharding.prepare(self.model, [self.model], self.optimizers * is_fitting, options | {"device": self.root_device})
        self.model_to_device()  # the weights are there; this tells the module, and moves its metrics
        self.setup_precision_plugin()
        self._to_save, self._is_sharded = Parameters(self.model), sharding.is_sharded(self.model)
        if is_fitting:
            self._setup_fitting(trainer)

    def _setup_fitting(self, trainer: Any) -> None:
        assert self.model is not None
        self._in_background = isinstance(self.checkpoint_io, AsyncCheckpointIO)
        if self._broadcasts and (state := sharding.state_of(self.model)):
            self._broadcasts.add(self.model, state, optimizer_list(self.optimizers), watch_forward=False)
        trainer.callbacks.append(signals := DeferredSignals(self._ranks, self._stop_saving_in_background))
        self._undo.callback(lambda: signals in trainer.callbacks and trainer.callbacks.remove(signals))
        # All ranks now hear of SIGTERM at once, and this collective would not serve a rank that reads stage-3 weights.
        self._replace(trainer.fit_loop.epoch_loop, "_broadcast_sigterm_tensor", lambda: None)
        for callback in trainer.checkpoint_callbacks:
            if getattr(callback, "save_last", None) == "link":  # its own would come early, and remove the old one first
                self._link_names.add(callback.CHECKPOINT_NAME_LAST)
                self._replace(callback, "_link_checkpoint", self._link_checkpoint)

    def _replace(self, part: Any, method: str, replacement: Any) -> None:
        vars(part)[method] = replacement
        self._undo.callback(vars(part).pop, method, None)

    @property
    def _ranks(self) -> Ranks:
        return ranks_of(None, self.root_device)

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        self._settle("barrier()")
        super().barrier(*args, **kwargs)

    def broadcast(self, *args: Any, **kwargs: Any) -> Any:
        self._settle("broadcast()")
        return super().broadcast(*args, **kwargs)

    def reduce(self, tensor: Any, group: Any = None, *args: Any, **kwargs: Any) -> Any:
        self._settle("reduce()", group)
        return super().reduce(tensor, group, *args, **kwargs)

    def all_gather(self, tensor: torch.Tensor, group: Any = None, *args: Any, **kwargs: Any) -> torch.Tensor:
        self._settle("all_gather()", group)
        return super().all_gather(tensor, group, *args, **kwargs)

    def _settle(self, call: str, group: Any = None) -> None:
        """Serves the ranks on which a callback still reads stage-3 weights."""
        is_for_all = torch.distributed.is_initialized() and group in (None, torch.distributed.group.WORLD)
        if is_for_all and self._is_sharded:
            self._ranks.meet(f"strategy.{call}")

    @contextlib.contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        assert self.model is not None
        with deepcompile.no_sync(self.model):
            yield

    def lightning_module_state_dict(self) -> dict[str, Any]:
        assert self.model is not None
        if not sharding.state_of(self.model):
            return super().lightning_module_state_dict()
        weights = sharding.whole_state_dict(self.model, rank0_only=True)
        # on_save_checkpoint() runs on every rank, and may look for any key.
        return weights if self.is_global_zero else dict.fromkeys(self.model.state_dict(), torch.empty(0))

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return optimizer_entries.entry_of(optimizer)

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        """Saves the file, and the shards in a new folder that it names. So the file's rename commits both."""
        ranks, purpose, io = self._ranks, "save_checkpoint()", self.checkpoint_io
        if isinstance(io, AsyncCheckpointIO):  # its own thread would not tell when the file is written
            assert io.checkpoint_io is not None
            io = io.checkpoint_io
        entries, file = checkpoint.get("optimizer_states", ()), Path(filepath).absolute()
        with together(ranks, purpose):
            shards = f"{_stem_of_shards(file)}.shards-{secrets.token_hex(8)}"
            shards = shards if any([optimizer_entries.is_in_shards(each) for each in entries]) else ""
            optimizer_entries.for_file(entries)
            if self.is_global_zero:  # a hook may have added stage-3 weights, and training changes the rest
                kind = torch.Tensor if self._in_background else ShardedTensor
                checkpoint = apply_to_collection(checkpoint, kind, lambda each: each.detach().clone())
        if shards := ranks.gather(shards)[0]:
            checkpoint[_KEY] = shards
        if "://" in str(filepath):
            if shards:
                raise ValueError(
                    f"{filepath} is a URL, and the optimizer's shards need a disk that all ranks see. Save to such a "
                    "disk, or save the weights alone."
                )
            return super().save_checkpoint(checkpoint, filepath, storage_options)

        def publish(hidden: Path) -> None:
            if is_stock := type(io).save_checkpoint is TorchCheckpointIO.save_checkpoint:  # it may copy across disks
                io.save_checkpoint(checkpoint, hidden / file.name, storage_options=storage_options)
            folders.flush(hidden)
            folders.move_entries(hidden, file.parent)
            if not is_stock:
                io.save_checkpoint(checkpoint, filepath, storage_options=storage_options)
            _remove_shards(file, but=shards)

        with self._saves.staging(ranks, purpose, lambda: folders.hidden_beside(file), publish) as hidden:
            if shards:
                assert self._to_save is not None
                options = {"trainable_only": True, "background": self._in_background}
                self._saves.save_shards(hidden / shards, self._to_save, self.optimizers, **options)
        self._last_saved = str(filepath)

    def remove_checkpoint(self, filepath: Any) -> None:
        """Removes the file and its shards. A link to it is first pointed at the one that has taken its place."""
        io, newest = getattr(self.checkpoint_io, "checkpoint_io", self.checkpoint_io), self._last_saved

        def remove() -> None:
            for link in [each for name in self._link_names for each in Path(filepath).parent.glob(f"{name}*")]:
                if newest and link.is_symlink() and link.resolve() == Path(filepath).resolve():
                    _link(newest, str(link))
            io.remove_checkpoint(filepath)
            _remove_shards(Path(filepath))

        if self.is_global_zero:
            self._saves.then(remove)

    def _link_checkpoint(self, trainer: Trainer, filepath: str, linkpath: str) -> None:
        if self.is_global_zero:
            self._saves.then(lambda: _link(filepath, linkpath))
        self.barrier()

    def load_checkpoint(self, checkpoint_path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        self._saves.wait(self._ranks, "load_checkpoint()")
        if not (file := Path(checkpoint_path)).exists() and re.fullmatch(r"hpc_ckpt_\d+\.ckpt", file.name):
            # Lightning has read its number off a folder of shards that the first release named.
            saved = file.parent.glob("hpc_ckpt_*.ckpt") if any(file.parent.glob("hpc_ckpt_*.shards-*")) else ()
            checkpoint_path = max(saved, key=lambda each: (len(each.name), each.name), default=checkpoint_path)
        self._loaded_from = Path(checkpoint_path).resolve()  # last.ckpt may be a link
        checkpoint = super().load_checkpoint(checkpoint_path, *args, **kwargs)
        optimizer_entries.for_hooks(checkpoint.get("optimizer_states", ()))
        return checkpoint

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        def load_shards() -> None:
            assert self.model is not None
            if not (folder := self._loaded_from.with_name(checkpoint[_KEY])).is_dir():
                raise FileNotFoundError(
                    f"{self._loaded_from} keeps its optimizer state in {folder}, which is missing. Copy that folder "
                    "along with the file, or start from the weights alone with load_from_checkpoint()."
                )
            with isolate_rng():  # Lightning resumes no random state
                load_optimizers(folder, self.model, self.optimizers)

        optimizer_entries.restore(self.optimizers, checkpoint["optimizer_states"], load_shards)

    def _stop_saving_in_background(self) -> None:
        if self._in_background:
            self._in_background = False
            self._saves.wait(self._ranks, "the end of a background save")

    def on_exception(self, exception: BaseException) -> None:
        self._has_failed = True
        super().on_exception(exception)

    def teardown(self) -> None:
        """Ends a run once its last save is in place. The model stays on its device, where its shards are."""
        self._undo.close()
        has_failed, self._has_failed = self._has_failed, False
        self._in_background = False  # nothing would wait for a later save
        if has_failed:  # the other ranks may not come here
            self._saves.wait_alone()
        else:
            self._saves.wait(self._ranks, "the end of a run")
        for part in (self.cluster_environment, self.precision_plugin, self.accelerator, self.checkpoint_io):
            assert part is not None
            part.teardown()


def _stem_of_shards(file: Path) -> str:
    """How the file's folders of shards begin. Under SLURM, Lightning takes any name with "ckpt_" for a checkpoint."""
    return file.name.replace("ckpt_", "ckpt~")


def _remove_shards(file: Path, but: str = "") -> None:
    for folder in file.parent.glob("*.shards-*"):
        stem, _, token = folder.name.rpartition(".shards-")
        if stem in (file.name, _stem_of_shards(file)) and re.fullmatch("[0-9a-f]{16}", token) and folder.name != but:
            shutil.rmtree(folder)


def _link(file: str, link: str) -> None:
    """Replaces the link in one step. On a disk without links it is a copy, as in Lightning."""
    if os.path.abspath(file) == os.path.abspath(link):
        return
    folders.make_empty(hidden := folders.hidden_beside(Path(link).absolute()))
    try:
        (hidden / Path(link).name).symlink_to(os.path.relpath(file, hidden.parent))
    except OSError:
        shutil.copy(file, hidden / Path(link).name)
    folders.move_entries(hidden, hidden.parent)


def _refuse_averages(trainer: Any) -> None:
    for callback in trainer.callbacks:
        if any(cls.__name__.endswith("WeightAveraging") for cls in type(callback).__mro__):
            raise ValueError(
                f"{type(callback).__name__} would average 16-bit weights, and write them over the fp32 masters. "
                'Leave out param_dtype: precision="bf16-mixed" alone keeps the weights in fp32.'
            )
