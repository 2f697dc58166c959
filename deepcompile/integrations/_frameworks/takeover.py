"""Patches Trainer and Accelerator, so that an unedited script gets this package's. Only `deepcompile run` does that."""

import contextlib
import functools
import importlib.abc
import importlib.machinery
import json
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any

import torch.distributed as dist
from torch import nn

from ..._zero.ranks import launch_order
from ..._zero.ranks.ranks import Ranks
from . import sharding, whole_weights


class Takeover:
    """Each class is patched when the script imports it, since a script may first set variables that libraries read."""

    def __init__(self, options: dict[str, Any]) -> None:
        self.options = options  # prepare()'s
        self.has_model = self._has_spoken = False
        self.is_paused = False  # while a Trainer makes an Accelerator, which with_zero() then replaces
        self._ranks: Ranks | None = None  # at stage 3, until they have met at the end
        self._undo = contextlib.ExitStack()
        self._launched_with_deepspeed = False

    @contextlib.contextmanager
    def patched(self) -> Iterator[None]:
        launch_order.request()  # before the script makes its process group
        # `accelerate launch` sets this, and the libraries would import DeepSpeed.
        self._launched_with_deepspeed = os.environ.pop("ACCELERATE_USE_DEEPSPEED", "").lower() == "true"
        patches = {
            "accelerate.accelerator": self._patch_accelerator,
            "transformers.trainer": self._patch_trainer,
            "transformers.training_args": self._patch_arguments,
        }
        with self._undo, _AfterImport(patches).watching():
            yield

    def note_model(self, class_name: str, model: nn.Module) -> None:
        """Says what has been taken over, once the first model is prepared."""
        if not (state := sharding.state_of(model)):
            return
        if not self._has_spoken and state.job.rank == 0:
            how = f"ZeRO stage {state.config.zero_stage}, world size {state.job.size}"
            print(f"deepcompile: took over {class_name}; {type(model).__name__} runs at {how}.", file=sys.stderr)
        self._has_spoken = True
        if state.config.shards_weights:
            self._ranks = state.job

    def serve_until_all_end(self) -> None:
        """Keeps this rank's stage-3 shards at hand for one that still saves the model by itself."""
        ranks, self._ranks = self._ranks, None
        if ranks and dist.is_initialized():
            ranks.meet("the end of the script")

    def config_of_launcher(self) -> Mapping[str, Any] | None:
        from accelerate.utils import DeepSpeedPlugin

        return DeepSpeedPlugin().deepspeed_config if self._launched_with_deepspeed else None

    def _patch_accelerator(self, module: ModuleType) -> None:
        def replacement(cls: type) -> type:
            from .accelerator import Accelerator
            from .taken_over import accelerator_class

            return cls if issubclass(cls, Accelerator) else accelerator_class(cls, self)

        self._redirect(module.Accelerator, replacement)

    def _patch_trainer(self, module: ModuleType) -> None:
        def replacement(cls: type) -> type:
            from .taken_over import trainer_class

            return cls if hasattr(cls, "_zero_options") else trainer_class(cls, self)

        self._redirect(module.Trainer, replacement)

    def _redirect(self, base: Any, replacement: Callable[[type], type]) -> None:
        """Makes each new instance of `base` one of a subclass. Not while saving: W&B makes a Trainer only for that."""
        replacement = functools.cache(replacement)

        def new(cls: type, *_: Any, **__: Any) -> Any:
            return object.__new__(cls if self.is_paused or whole_weights.are_shown() else replacement(cls))

        base.__new__ = staticmethod(new)
        # Deleting it would leave a slot that hands the constructor's arguments to object.
        self._undo.callback(setattr, base, "__new__", staticmethod(lambda cls, *_, **__: object.__new__(cls)))

    def _patch_arguments(self, module: ModuleType) -> None:
        original = module.TrainingArguments.__post_init__

        def post_init(args: Any) -> None:
            """Hides the config while transformers would start DeepSpeed. with_zero() then finds it."""
            config, args.deepspeed = args.deepspeed, None
            original(args)
            args.deepspeed = json.loads(config) if isinstance(config, str) and config.startswith("{") else config

        module.TrainingArguments.__post_init__ = post_init
        self._undo.callback(setattr, module.TrainingArguments, "__post_init__", original)


class _AfterImport(importlib.abc.MetaPathFinder):
    """Calls a function on each of some modules, as soon as it has been imported."""

    def __init__(self, callbacks: Mapping[str, Callable[[ModuleType], None]]) -> None:
        self._callbacks = callbacks

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        for name in self._callbacks.keys() & sys.modules.keys():
            self._callbacks[name](sys.modules[name])
        sys.meta_path.insert(0, self)
        try:
            yield
        finally:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Any, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if name not in self._callbacks or not (spec := importlib.machinery.PathFinder.find_spec(name, path)):
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_call(module: ModuleType) -> None:
            execute(module)
            self._callbacks[name](module)

        loader.exec_module = execute_and_call
        return spec
