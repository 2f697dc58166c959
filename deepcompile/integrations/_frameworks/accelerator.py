"""An Accelerator that calls prepare() where the stock one would wrap a model in DDP."""

import contextlib
import os
import re
import shutil
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import accelerate
import torch
from accelerate.utils import DistributedType, DynamoBackend
from torch import Tensor, nn
from torch.optim import Optimizer

import deepcompile

from .._after_save import AfterSave
from . import sharding

FOLDER = "deepcompile"  # inside a framework's checkpoint
_COMPILERS = {DynamoBackend.INDUCTOR: "inductor", DynamoBackend.EAGER: "eager", DynamoBackend.AOT_EAGER: "eager"}


class Accelerator(accelerate.Accelerator):
    """`zero` holds the options of `deepcompile.prepare`. The other arguments are Accelerate's."""

    def __init__(self, *args: Any, zero: Mapping[str, Any] | None = None, **accelerator_options: Any) -> None:
        options = sharding.checked_options(zero or {}, "zero=")
        super().__init__(*args, **accelerator_options)
        self._refuse_other_setups()
        if self.ddp_handler and (megabytes := self.ddp_handler.to_kwargs().get("bucket_cap_mb")):
            options.setdefault("bucket_mb", megabytes)
        dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}[self.mixed_precision] if self.native_amp else None
        self._options = sharding.under_autocast(options, dtype) | {"device": self.device}
        self._compile_settings = self._read_dynamo_plugin()
        self._roots: dict[nn.Module, nn.Module] = {}  # for models that share an optimizer, their container
        self._is_collecting = self._is_saving = False
        self._after_save = AfterSave()

    def _refuse_other_setups(self) -> None:
        kind = self.distributed_type
        if kind == DistributedType.NO and int(os.environ.get("WORLD_SIZE") or 1) > 1:
            raise RuntimeError(
                "several ranks were launched without a GPU, and Accelerate would let each train alone. Pass "
                "Accelerator(cpu=True), or use_cpu=True in a Trainer's arguments."
            )
        refused = {
            kind.value: kind not in (DistributedType.NO, DistributedType.MULTI_CPU, DistributedType.MULTI_GPU),
            "parallelism_config": self.parallelism_config is not None,
            'mixed_precision="fp8"': self.mixed_precision == "fp8",
            "a DDP comm_hook": self.ddp_handler
            and self.ddp_handler.comm_hook != accelerate.DDPCommunicationHookType.NO,
            "save_on_each_node": self.project_configuration.save_on_each_node,
        }
        if names := [name for name, is_set in refused.items() if is_set]:
            raise ValueError(
                f"deepcompile can't be combined with {' or '.join(names)}. Remove that from the arguments, and from "
                "the configuration of accelerate launch."
            )

    def _read_dynamo_plugin(self) -> dict[str, Any]:
        plugin = self.state.dynamo_plugin
        if plugin.backend == DynamoBackend.NO:
            return {}
        if plugin.backend not in _COMPILERS:
            name = plugin.backend.value.lower()
            raise ValueError(f'the compile backend must be "inductor", "aot_eager" or "eager", not "{name}".')
        settings = {key: value for key, value in plugin.to_kwargs().items() if key != "backend" and value != "default"}
        if _COMPILERS[plugin.backend] == "eager":
            settings["options"] = settings.get("options", {}) | {"compiler": "eager"}
        return settings

    def prepare(self, *args: Any, **kwargs: Any) -> Any:
        self._is_collecting = True  # a model and its optimizer are best laid out together
        try:
            result = super().prepare(*args, **kwargs)
        finally:
            self._is_collecting = False
        self._shard()
        return result

    def prepare_model(self, model: nn.Module, device_placement: Any = None, evaluation_mode: bool = False) -> nn.Module:
        sharding.compile_once(model, **self._compile_settings)
        # This adds autocast alone. What it returns may be compiled with another backend.
        super().prepare_model(model, device_placement=False, evaluation_mode=True)
        vars(model)["_is_accelerate_prepared"] = True
        if evaluation_mode:
            sharding.prepare_for_inference(model, self._options)
        self._shard()
        return model

    def prepare_optimizer(self, optimizer: Optimizer, device_placement: Any = None) -> Optimizer:
        wrapper = super().prepare_optimizer(optimizer, device_placement=False)
        self._shard()
        return wrapper

    def _shard(self) -> None:
        if self._is_collecting:
            return
        for optimizer in self._optimizers:
            models = [model for model in self._models if _trains(optimizer, model)]
            if len({self._root_of(model) for model in models}) > 1:
                self._join(models)
        for root, optimizers in self._optimizers_by_root().items():
            if self.scaler is not None and optimizers:
                sharding.refuse_fp16_gradients(root, self._options)
            models = [model for model in self._models if self._root_of(model) is root]
            sharding.prepare(root, models, optimizers, self._options)

    def _join(self, models: list[nn.Module]) -> None:
        if any(map(sharding.is_prepared, models)):
            raise RuntimeError("these models share an optimizer. Pass them and it to one accelerator.prepare() call.")
        roots = {self._root_of(model) for model in models}
        members = [model for model in self._models if self._root_of(model) in roots]
        self._roots |= dict.fromkeys(members, nn.ModuleList(members))

    def _root_of(self, model: nn.Module) -> nn.Module:
        return self._roots.get(model, model)

    def _optimizers_by_root(self) -> dict[nn.Module, list[Optimizer]]:
        roots = map(self._root_of, self._models)
        return {root: [each for each in self._optimizers if _trains(each, root)] for root in roots}

    def free_memory(self, *objects: Any) -> Any:
        self._roots = {}
        return super().free_memory(*objects)

    @contextlib.contextmanager
    def no_sync(self, model: nn.Module) -> Iterator[None]:
        with deepcompile.no_sync(model):
            yield

    def clip_grad_norm_(self, parameters: Iterable[Tensor] | Tensor, max_norm: float, norm_type: float = 2) -> Tensor:
        params = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        given = {id(param) for param in params if param.requires_grad}
        for root in map(self._root_of, self._models):
            if norm_type == 2 and given == {id(param) for param in root.parameters() if param.requires_grad}:
                self.unscale_gradients()
                return deepcompile.clip_grad_norm_(root, max_norm)
        return super().clip_grad_norm_(params, max_norm, norm_type)

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> dict[str, Any]:
        """Whole weights, on the CPU. Every rank calls it."""
        if not sharding.is_prepared(model):
            return super().get_state_dict(model, unwrap)
        return sharding.whole_state_dict(model, rank0_only=self._is_saving)

    def save(self, obj: Any, f: Any, safe_serialization: bool = False) -> None:
        """Accelerate would take the weights of one bucket for tied ones, and keep only the first."""
        if safe_serialization and isinstance(obj, OrderedDict) and self.is_main_process:
            places = {key: (value.data_ptr(), value.shape) for key, value in obj.items() if isinstance(value, Tensor)}
            copies = {place: obj[key].to("cpu", copy=True) for key, place in places.items()}
            obj = obj | {key: copies[place] for key, place in places.items()}
        super().save(obj, f, safe_serialization)

    def save_state(self, output_dir: Any = None, *args: Any, background: bool = False, **kwargs: Any) -> Any:
        """With `background` the shards are written beside training, and the files appear once they are complete."""
        self._after_save.wait()
        trained = self._trained()
        if background:
            return self._save_in_background(trained, output_dir, *args, **kwargs)

        def save(models: Any, weights: Any, folder: str) -> None:
            for name, (root, optimizers) in trained.items():
                deepcompile.save(Path(folder, name), root, optimizers, trainable_only=True)

        with self.register_save_state_pre_hook(save):
            return self._save_all_but_shards(output_dir, *args, **kwargs)

    def _save_all_but_shards(self, *args: Any, **kwargs: Any) -> Any:
        self._is_saving = True
        try:
            with self._hiding_sharded_optimizers():
                return super().save_state(*args, **kwargs)
        finally:
            self._is_saving = False

    def _save_in_background(self, trained: dict[str, Any], output_dir: Any, *args: Any, **kwargs: Any) -> Path:
        """Accelerate would remove old checkpoints first, and show the new one while it lacks its shards."""
        project = self.project_configuration
        numbered, limit = project.automatic_checkpoint_naming, project.total_limit
        if numbered:
            folder = Path(self.project_dir, "checkpoints", f"checkpoint_{self.save_iteration}").resolve()
            hidden = Path(self.project_dir, ".checkpoint.partial").resolve()  # load_state() reads all in checkpoints/
        else:
            folder = Path(output_dir).resolve()
            hidden = folder.with_name(f".{folder.name}.partial")
        if self.is_main_process:
            shutil.rmtree(hidden, ignore_errors=True)  # left by a killed job
        self.wait_for_everyone()  # rank 0 has also moved the last checkpoint into place
        if numbered and folder.exists():
            raise ValueError(f"{folder} already exists. Set project_configuration.iteration to a later number.")
        project.automatic_checkpoint_naming = False
        try:
            self._save_all_but_shards(str(hidden), *args, **kwargs)
        finally:
            project.automatic_checkpoint_naming = numbered
        self.wait_for_everyone()
        save = None
        for name, (root, optimizers) in trained.items():  # each waits for the one before
            place = folder if (folder / name).exists() else hidden  # only save() replaces shards all or nothing
            save = deepcompile.save(place / name, root, optimizers, trainable_only=True, background=True)
        self._after_save = AfterSave(save)
        if self.is_main_process:
            self._after_save.then(lambda: move_into_place(hidden, folder))
            if numbered and limit is not None:
                self._after_save.then(lambda: _remove_oldest(folder, limit))
        return folder

    def wait_for_save(self) -> None:
        """Returns when a background save is complete and in its place, or raises. Every rank calls it."""
        self._after_save.wait()
        self.wait_for_everyone()

    def end_training(self) -> None:
        self._after_save.wait()
        super().end_training()

    def load_state(self, *args: Any, **kwargs: Any) -> None:
        self.wait_for_save()
        trained, every_optimizer = self._trained(), self._optimizers

        def load(models: list[nn.Module], folder: str) -> None:
            while models:  # the stock loader would ask for the storage of each sharded weight
                _load_weights(folder, self._models.index(models[-1]), models.pop())
            if not Path(folder, FOLDER).exists():  # a checkpoint of DDP, with whole optimizer state
                self._optimizers[:] = every_optimizer
                return
            for name, (root, optimizers) in trained.items():
                deepcompile.load(Path(folder, name), root, optimizers)

        with self._hiding_sharded_optimizers(), self.register_load_state_pre_hook(load):
            super().load_state(*args, **kwargs)

    def _trained(self) -> dict[str, tuple[nn.Module, list[Optimizer]]]:
        """By the name of their folder in a checkpoint."""
        pairs = [(root, optimizers) for root, optimizers in self._optimizers_by_root().items() if optimizers]
        return {f"{FOLDER}_{number}" if number else FOLDER: pair for number, pair in enumerate(pairs)}

    @contextlib.contextmanager
    def _hiding_sharded_optimizers(self) -> Iterator[None]:
        optimizers: list[Optimizer] = self._optimizers
        self._optimizers: list[Optimizer] = [each for each in optimizers if not sharding.is_attached(each)]
        try:
            yield
        finally:
            self._optimizers = optimizers


def move_into_place(hidden: Path, folder: Path) -> None:
    """Renames a finished checkpoint. If `folder` exists, it keeps the files that the checkpoint doesn't replace."""
    if hidden.is_dir() and folder.is_dir():
        for entry in list(hidden.iterdir()):
            move_into_place(entry, folder / entry.name)
        hidden.rmdir()
    else:
        folder.parent.mkdir(parents=True, exist_ok=True)
        hidden.replace(folder)


def _remove_oldest(newest: Path, limit: int) -> None:
    others = [each for each in newest.parent.iterdir() if each != newest and re.fullmatch(r"checkpoint_\d+", each.name)]
    others.sort(key=lambda each: int(each.name.partition("_")[2]), reverse=True)
    for folder in others[max(limit - 1, 0) :]:
        shutil.rmtree(folder)


def _trains(optimizer: Optimizer, model: nn.Module) -> bool:
    held = {id(param) for group in optimizer.param_groups for param in group["params"]}
    return not held.isdisjoint(map(id, model.parameters()))


def _load_weights(folder: str, number: int, model: nn.Module) -> None:
    stem = f"model_{number}" if number else "model"
    if (file := Path(folder, f"{stem}.safetensors")).exists():
        deepcompile.load(file, model, None)
    else:
        weights = torch.load(Path(folder, f"pytorch_{stem}.bin"), map_location="cpu", weights_only=True, mmap=True)
        sharding.uncompiled(model).load_state_dict(weights)
