"""The classes that a script gets under `deepcompile run`, in place of its Trainer and its Accelerator."""

from __future__ import annotations

import inspect
import os
import types
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import accelerate
from torch import Tensor

from .._deepspeed.config import Settings
from . import deepspeed_config
from .accelerator import Accelerator

if TYPE_CHECKING:
    from .takeover import Takeover


def trainer_class(original: Any, takeover: Takeover) -> type:
    from .trainer import with_zero

    base: Any = with_zero(original, **takeover.options)

    class TakenOver(base):
        _zero_accelerator_class = type(
            "Accelerator", (_Reporting,), {"_takeover": takeover, "_name": original.__name__}
        )

        def create_accelerator_and_postprocess(self) -> None:
            self._zero_config = None if self.args.deepspeed else takeover.config_of_launcher()
            takeover.is_paused = True
            try:
                super().create_accelerator_and_postprocess()
            finally:
                takeover.is_paused = False

    return type(original.__name__, (TakenOver,), {})


def accelerator_class(original: type, takeover: Takeover) -> type:
    """A subclass that trains with ZeRO. The script's own stands in front, and its overrides reach ZeRO by super()."""
    users = () if original is accelerate.Accelerator else (original,)
    return type(original.__name__, (*users, _Configured), {"_takeover": takeover, "_name": original.__name__})


class _Reporting(Accelerator):
    """Tells the takeover of its models, and of its end."""

    _takeover: Takeover
    _name: str  # of the class that the script has asked for

    def _shard(self) -> None:
        self._takeover.has_model |= bool(self._models)  # before prepare(), which may try the optimizer out
        super()._shard()
        for model in self._models:
            self._takeover.note_model(self._name, model)

    def end_training(self) -> None:
        self._takeover.serve_until_all_end()
        super().end_training()


class _Configured(_Reporting):
    """Takes the options of the command, and those of a DeepSpeed plugin."""

    _max_norm = 0.0  # the config's gradient_clipping
    _norm: Any = None  # before the latest such clipping

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        arguments = inspect.signature(accelerate.Accelerator.__init__).bind(self, *args, **kwargs).arguments
        del arguments["self"]
        plugin = arguments.pop("deepspeed_plugin", None) or arguments.pop("deepspeed_plugins", None)
        if isinstance(plugin, Mapping):
            raise ValueError("deepcompile run takes one DeepSpeed plugin, for all models. Pass only the trained one's.")
        config = plugin.deepspeed_config if plugin else self._takeover.config_of_launcher()
        options = self._apply(config, arguments) if config else {}
        super().__init__(zero=options | self._takeover.options, **arguments)

    def _apply(self, config: Mapping[str, Any], arguments: dict[str, Any]) -> dict[str, Any]:
        """Changes the arguments as the config says, and returns prepare()'s options."""
        if sections := [name for name in ("optimizer", "scheduler") if name in config]:
            raise ValueError(
                f"deepcompile run can't build the config's {' and '.join(sections)} for an Accelerate script. Remove "
                "that from the config, and pass torch's own to accelerator.prepare()."
            )
        precision = arguments.get("mixed_precision") or os.environ.get("ACCELERATE_MIXED_PRECISION")
        known = types.SimpleNamespace(bf16=precision == "bf16", fp16=precision == "fp16")
        # The script's loader gives the batch, and "auto" leaves accumulating and clipping to the script.
        stated = {key: value for key, value in config.items() if value != "auto" and key != "train_batch_size"}
        world_size = int(os.environ.get("WORLD_SIZE") or 1)
        settings = Settings(stated | {"train_micro_batch_size_per_gpu": 1}, world_size, known)
        for name in ("bf16", "fp16"):
            if settings[f"{name}.enabled"]:
                arguments["mixed_precision"] = name
        if settings["fp16.enabled"]:
            handlers = arguments.get("kwargs_handlers") or ()
            others = [each for each in handlers if not isinstance(each, accelerate.GradScalerKwargs)]
            arguments["kwargs_handlers"] = [*others, deepspeed_config.loss_scaler(settings)]
        if "gradient_accumulation_steps" in stated and not arguments.get("gradient_accumulation_plugin"):
            arguments["gradient_accumulation_steps"] = settings["gradient_accumulation_steps"]
        if "gradient_clipping" in stated:
            self._max_norm = settings["gradient_clipping"]
        return deepspeed_config.options_of(settings, world_size, None, self._takeover.options)

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        super().backward(loss, **kwargs)
        if self._max_norm and self.sync_gradients:
            params = [param for model in self._models for param in model.parameters()]
            self._norm = super().clip_grad_norm_(params, self._max_norm)

    def clip_grad_norm_(self, *args: Any, **kwargs: Any) -> Tensor:
        """Clips, unless the config has said how to. As under DeepSpeed, backward() has then done it."""
        return self._norm if self._max_norm else super().clip_grad_norm_(*args, **kwargs)
