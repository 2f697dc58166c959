"""An Accelerator that calls prepare() where the stock one would wrap a model in DDP."""

import contextlib
import inspect
import os
import re
import types
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import accelerate
import torch
from accelerate.utils import DistributedType, DynamoBackend, recursively_apply
from torch import Tensor, nn
from torch.optim import Optimizer

import deepcompile

from ..._interface import optimizer_list
from ..._torch.modules import is_split, unwrap
from ..._zero.ranks import launch_order
from ..._zero.ranks.ranks import Ranks, ranks_of
from . import folders, sharding, whole_weights
from .buffers import Broadcasts
from .folders import SHARDS
from .resuming import Parameters, load_optimizers
from .saves import Saves, finish_commit, together

_STATE_FILES = (
    r"(model|pytorch_model|optimizer|scheduler|sampler|dl_state_dict|scaler|random_states|custom_checkpoint)(_\d+)?"
    rf"\.(safetensors|bin|pt|pkl)|{folders.SHARD_FILES}"
)
_COMPILERS = {DynamoBackend.INDUCTOR: "inductor", DynamoBackend.EAGER: "eager", DynamoBackend.AOT_EAGER: "eager"}


class Accelerator(accelerate.Accelerator):
    """Accelerate's Accelerator with ZeRO in place of DDP. `zero` holds the options of `deepcompile.prepare`."""

    def __init__(self, *args: Any, zero: Mapping[str, Any] | None = None, **accelerator_options: Any) -> None:
        options = sharding.checked_options(zero or {}, "zero=")
        launch_order.request()
        parallelism = accelerator_options.pop("parallelism_config", None)  # the stock checks ask for FSDP
        super().__init__(*args, **accelerator_options)
        self._mesh = self._data_mesh(parallelism or self.parallelism_config)
        self._refuse_other_setups()
        if self.ddp_handler and (megabytes := self.ddp_handler.to_kwargs().get("bucket_cap_mb")):
            options.setdefault("bucket_mb", megabytes)
        self._options = sharding.under_autocast(options, self.native_amp) | {"device": self.device}
        self._compile_settings = self._read_dynamo_plugin()
        self._roots: dict[nn.Module, nn.Module] = {}  # for models that share an optimizer, their container
        self._is_collecting = False
        self._copies = 1  # during gather_for_metrics(), the neighbouring ranks that have the same batch
        self._saving: contextlib.ExitStack | None = None  # during save_state()
        self._ranks: Ranks | None = None  # once a model is prepared
        self._saves, self._broadcasts = Saves(), Broadcasts()
        self._to_save: dict[nn.Module, Parameters] = {}  # by root; a background save's host buffers live as long

    def _refuse_other_setups(self) -> None:
        kind = self.distributed_type
        if kind == DistributedType.NO and int(os.environ.get("WORLD_SIZE") or 1) > 1:
            raise RuntimeError(
                "several ranks were launched without a GPU, and Accelerate would let each train alone. Pass "
                "Accelerator(cpu=True) or a Trainer's use_cpu=True, or export ACCELERATE_USE_CPU=1."
            )
        refused = {
            kind.value: kind not in (DistributedType.NO, DistributedType.MULTI_CPU, DistributedType.MULTI_GPU),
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

    def _data_mesh(self, config: Any) -> Any:
        """The (replicate, shard) mesh of a parallelism_config, which Accelerate's data loaders then follow too."""
        if config is None or config.total_size == 1:
            return None
        if config.cp_enabled or config.sp_enabled or config.total_size != self.num_processes:
            raise ValueError(
                "parallelism_config may have dp_replicate_size, dp_shard_size and tp_size, whose product must be the "
                f"{self.num_processes} ranks. For cp_size or sp_size, use torch's context_parallel() with prepare()."
            )
        self.state.parallelism_config, self.state.device_mesh = config, config.get_device_mesh(self.device.type)
        sizes = {"replicate": config.dp_replicate_size, "shard": config.dp_shard_size, "tp": config.tp_size}
        mesh = torch.distributed.init_device_mesh(self.device.type, (*sizes.values(),), mesh_dim_names=(*sizes,))
        return mesh["replicate", "shard"]

    def _prepare_tp(self, *args: Any) -> Any:
        return args  # the stock one makes DTensors of all parameters, for FSDP

    def _options_for(self, model: nn.Module) -> dict[str, Any]:
        """Adds the mesh, unless transformers has loaded the model with one."""
        loaded = [each.tp_size for each in model.modules() if vars(each).get("_mesh_manager")]
        tp_size = self.parallelism_config.tp_size if self.parallelism_config else 1
        if {*loaded} - {tp_size} or (tp_size > 1 and not is_split(model)):
            raise ValueError(
                f"parallelism_config has tp_size={tp_size}, which says what ranks share a batch, but the model is not "
                "split that way. Give it the tp_size of the model's DistributedConfig, or call parallelize_module() "
                'with accelerator.torch_device_mesh["tp"].'
            )
        return self._options if loaded or self._mesh is None else self._options | {"mesh": self._mesh}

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

    def _take_dtensors(self, model: nn.Module) -> None:
        """Gives a split model its plain parameters ahead of prepare(), for code that remembers or groups them."""
        if is_split(model):
            from ..._features.mesh.dtensors import take_dtensors

            take_dtensors(unwrap(model), optimizer_list(self._optimizers), is_told=self._mesh is not None)

    def prepare_model(self, model: nn.Module, device_placement: Any = None, evaluation_mode: bool = False) -> nn.Module:
        self._take_dtensors(model)
        sharding.compile_once(model, **self._compile_settings)
        if self.native_amp and not getattr(model, "_is_accelerate_prepared", False):
            _make_forward_a_method(model)
        # This adds autocast alone. What it returns may be compiled with another backend.
        super().prepare_model(model, device_placement=False, evaluation_mode=True)
        vars(model)["_is_accelerate_prepared"] = True
        if evaluation_mode:
            sharding.prepare_for_inference(model, self._options_for(model))
        self._shard()
        return model

    def prepare_optimizer(self, optimizer: Optimizer, device_placement: Any = None) -> Optimizer:
        wrapper = super().prepare_optimizer(optimizer, device_placement=False)
        self._shard()
        return wrapper

    def _shard(self) -> None:
        if self._is_collecting:
            return
        for model in self._models:
            self._take_dtensors(model)
        for optimizer in self._optimizers:
            models = [model for model in self._models if _trains(optimizer, model)]
            if len({self._root_of(model) for model in models}) > 1:
                self._join(models)
        for root, optimizers in self._optimizers_by_root().items():
            if self.scaler is not None and optimizers:
                sharding.refuse_fp16_gradients(root, self._options)
            models = [model for model in self._models if self._root_of(model) is root]
            new_optimizers = [each for each in optimizers if not sharding.is_attached(each)]
            sharding.prepare(root, models, optimizers, self._options_for(root))
            for model in models:
                if state := sharding.state_of(model):
                    self._ranks = state.job
                    if new_optimizers and getattr(self.ddp_handler, "broadcast_buffers", True):
                        self._broadcasts.add(model, state, optimizer_list(optimizers), watch_forward=True)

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
        self._roots, self._to_save = {}, {}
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

    @contextlib.contextmanager
    def join_uneven_inputs(self, joinables: Any, even_batches: bool | None = None) -> Iterator[None]:
        if self.num_processes > 1 and (even_batches is False or not self.even_batches):
            raise ValueError(
                "join_uneven_inputs can't let a rank stop early, since every rank takes part in each step. Leave "
                "even_batches at True, which gives all ranks equally many batches."
            )
        yield

    def wait_for_everyone(self) -> None:
        self._meet("wait_for_everyone()")
        super().wait_for_everyone()

    def gather(self, *args: Any, **kwargs: Any) -> Any:
        self._meet("gather()")
        gathered, copies = super().gather(*args, **kwargs), self._copies
        if copies == 1:
            return gathered
        return recursively_apply(lambda x: x.unflatten(0, (self.num_processes, -1))[::copies].flatten(0, 1), gathered)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        """Counts a batch once. The stock one counts it for each tensor-parallel rank, and drops the wrong padding."""
        try:
            recursively_apply(lambda tensor: tensor, input_data, error_on_other_type=True)
        except TypeError:
            use_gather_object = True
        self._copies = self.parallelism_config.tp_size if self.parallelism_config else 1
        try:
            is_left_out = use_gather_object and self.process_index % self._copies
            return super().gather_for_metrics([] if is_left_out else input_data, use_gather_object)
        finally:
            self._copies = 1

    def reduce(self, *args: Any, **kwargs: Any) -> Any:
        self._meet("reduce()")
        return super().reduce(*args, **kwargs)

    def pad_across_processes(self, *args: Any, **kwargs: Any) -> Any:
        self._meet("pad_across_processes()")
        return super().pad_across_processes(*args, **kwargs)

    def _meet(self, call: str) -> None:
        """Serves a rank that still reads stage-3 weights, and raises if one is at another call, such as a save."""
        if self._ranks and self._ranks.has_group:
            self._ranks.meet(f"accelerator.{call}")

    def _all_ranks(self) -> Ranks:
        return self._ranks or ranks_of(None, self.device)

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> dict[str, Any]:
        """Whole weights, on the CPU. At stage 3 or under param_dtype, every rank calls it."""
        if not sharding.state_of(model):
            return super().get_state_dict(model, unwrap)
        weights = sharding.whole_state_dict(model, rank0_only=self._saving is not None)
        if self._saving is not None:  # hooks follow, and those of diffusers' scripts ignore these weights
            self._saving.enter_context(whole_weights.showing(model, weights))
        return weights

    def save_model(self, model: nn.Module, save_directory: Any, *args: Any, **kwargs: Any) -> None:
        if not self.is_main_process or os.path.isfile(save_directory):
            self.get_state_dict(model)  # rank 0 needs this rank's shards
            return
        self._saves.wait_alone()  # it may be filling the same folder
        with folders.exporting(Path(save_directory)) as hidden:
            super().save_model(model, hidden, *args, **kwargs)

    def save_state(self, output_dir: Any = None, *args: Any, background: bool = False, **kwargs: Any) -> Path:
        """Saves a checkpoint. Every rank calls it. With `background` the shards are written beside training."""
        ranks, project = self._all_ranks(), self.project_configuration
        purpose = "save_state(), which all ranks must call"
        is_numbered = project.automatic_checkpoint_naming
        if is_numbered:
            output_dir = Path(self.project_dir, "checkpoints", f"checkpoint_{self.save_iteration}")
        folder = Path(output_dir).absolute()
        surplus: list[Path] = []

        def place() -> Path:
            if not is_numbered:
                return folders.hidden_for(folder)
            if project.total_limit is not None:
                surplus.extend(_numbered(folder.parent)[::-1][max(project.total_limit - 1, 0) :])
            if folder.exists() and folder not in surplus:
                raise ValueError(f"{folder} already exists. Set project_configuration.iteration to a later number.")
            return folder.with_name(folders.PARTIAL)

        def publish(hidden: Path) -> None:
            folders.commit(hidden, folder, _STATE_FILES)
            for old in surplus:
                if old != folder:
                    folders.discard(old)

        with self._saves.staging(ranks, purpose, place, publish) as hidden:
            with together(ranks, purpose):
                self._save_all_but_shards(str(hidden), *args, **kwargs)
            for name, (root, optimizers) in self._trained().items():
                if root not in self._to_save:
                    self._to_save[root] = Parameters(root)
                held = self._to_save[root]
                self._saves.save_shards(hidden / name, held, optimizers, trainable_only=True, background=background)
        return Path(output_dir)

    def _save_all_but_shards(self, *args: Any, **kwargs: Any) -> None:
        project = self.project_configuration
        is_numbered, project.automatic_checkpoint_naming = project.automatic_checkpoint_naming, False
        try:
            with self._hiding_sharded_optimizers(), contextlib.ExitStack() as self._saving:
                super().save_state(*args, **kwargs)
        finally:
            self._saving, project.automatic_checkpoint_naming = None, is_numbered

    def wait_for_save(self) -> None:
        """Returns when a background save is complete and in its place, or raises. Every rank calls it."""
        self._saves.wait(self._all_ranks(), "wait_for_save()")

    def end_training(self) -> None:
        self._saves.wait_alone()
        super().end_training()

    def load_state(self, input_dir: Any = None, *args: Any, **kwargs: Any) -> None:
        self._saves.wait(self._all_ranks(), "load_state()")
        if input_dir is None and self.project_configuration.automatic_checkpoint_naming:
            if not (saved := _numbered(parent := Path(self.project_dir, "checkpoints"))):
                raise FileNotFoundError(f"{parent} holds no checkpoint.")
            input_dir = saved[-1]
        if input_dir is not None:
            finish_commit(self._all_ranks(), Path(input_dir).expanduser(), "load_state()")
        trained, every_optimizer = self._trained(), self._optimizers

        def load(models: list[nn.Module], folder: str) -> None:
            for number, model in enumerate(models):  # by their places after the user's hooks, as they were saved
                _load_weights(folder, number, model, kwargs.get("strict", True))
            models.clear()  # the stock loader would ask for the storage of each sharded weight
            if not Path(folder, SHARDS).exists():  # a checkpoint of DDP, with whole optimizer state
                self._optimizers[:] = every_optimizer
                return
            for name, (root, optimizers) in trained.items():
                load_optimizers(Path(folder, name), root, optimizers)

        with self._hiding_sharded_optimizers(), self.register_load_state_pre_hook(load):
            super().load_state(input_dir and os.fspath(input_dir), *args, **kwargs)

    def _trained(self) -> dict[str, tuple[nn.Module, list[Optimizer]]]:
        """The trained models with their optimizers, by the name of their folder in a checkpoint."""
        pairs = [(root, optimizers) for root, optimizers in self._optimizers_by_root().items() if optimizers]
        return {f"{SHARDS}_{number}" if number else SHARDS: pair for number, pair in enumerate(pairs)}

    @contextlib.contextmanager
    def _hiding_sharded_optimizers(self) -> Iterator[None]:
        optimizers: list[Optimizer] = self._optimizers
        self._optimizers: list[Optimizer] = [each for each in optimizers if not sharding.is_attached(each)]
        try:
            yield
        finally:
            self._optimizers = optimizers


def _make_forward_a_method(model: nn.Module) -> None:
    """Makes forward a bound method. Accelerate's autocast would tie anything else to this model, even in copies."""
    if isinstance(model.forward, types.MethodType):
        return

    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self._deepcompile_forward(*args, **kwargs)

    given = inspect.signature(model.forward)  # Trainer picks a dataset's columns by it
    first = inspect.Parameter("_model", inspect.Parameter.POSITIONAL_ONLY)
    vars(forward)["__signature__"] = given.replace(parameters=[first, *given.parameters.values()])
    vars(model)["_deepcompile_forward"] = model.forward
    model.forward = types.MethodType(forward, model)


def _numbered(parent: Path) -> list[Path]:
    """The checkpoints that Accelerate has named, oldest first."""
    found = [each for each in parent.glob("checkpoint_*") if re.fullmatch(r"checkpoint_\d+", each.name)]
    return sorted(found, key=lambda each: int(each.name.partition("_")[2]))


def _trains(optimizer: Optimizer, model: nn.Module) -> bool:
    held = {id(param) for group in optimizer.param_groups for param in group["params"]}
    return not held.isdisjoint(map(id, model.parameters()))


def _load_weights(folder: str, number: int, model: nn.Module, strict: bool) -> None:
    stem = f"model_{number}" if number else "model"
    if (file := Path(folder, f"{stem}.safetensors")).exists():
        deepcompile.load(file, model, None, strict=strict)
    else:
        weights = torch.load(Path(folder, f"pytorch_{stem}.bin"), map_location="cpu", weights_only=True, mmap=True)
        unwrap(model).load_state_dict(weights, strict=strict)
