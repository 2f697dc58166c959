"""What a DeepSpeed config means under Trainer and Accelerate, which have their own mixed precision."""

from collections.abc import Mapping
from typing import Any

from accelerate.utils import GradScalerKwargs
from torch import nn

from .._deepspeed.config import Settings
from .._deepspeed.startup import keywords_for, matching_parameters


def options_of(
    settings: Settings, world_size: int, model: nn.Module | None, given: Mapping[str, Any]
) -> dict[str, Any]:
    """The options of prepare(): the config's, and over them those that the user has given."""
    options = keywords_for(settings, world_size)
    if not (settings["bf16.enabled"] and settings.raw.keys() & {"bf16", "bfloat16"}):
        del options["param_dtype"]  # the framework's mixed precision is autocast alone, and so is fp16
    if (patterns := settings["data_types.keep_in_fp32_modules"]) and "keep_fp32" not in given:
        if model is None:
            raise ValueError(
                "data_types.keep_in_fp32_modules needs the model, which doesn't exist yet. Give the names as "
                "keep_fp32=, or as --keep-fp32 to deepcompile run."
            )
        options["keep_fp32"] = matching_parameters(model, patterns)
    return options | dict(given)


def loss_scaler(settings: Settings) -> GradScalerKwargs:
    """The config's settings for torch's scaler. Marks as ignored the keys that this lacks."""
    if not settings["fp16.enabled"]:
        return GradScalerKwargs()
    lacking = {"hysteresis", "consecutive_hysteresis", "min_loss_scale"}
    settings.ignored += [f"fp16.{key}" for key in settings.raw.get("fp16") or () if key in lacking]
    if settings["fp16.loss_scale"]:
        raise ValueError("Accelerate's loss scale is always dynamic. Set fp16.loss_scale to 0 in the config.")
    return GradScalerKwargs(
        2.0 ** settings["fp16.initial_scale_power"], growth_interval=settings["fp16.loss_scale_window"]
    )
