"""What a Trainer's arguments and a DeepSpeed config ask for, and which of that can't be done."""

import types
from typing import Any

from accelerate.utils import GradScalerKwargs
from transformers import TrainingArguments
from transformers.training_args import OptimizerNames

from .._deepspeed import auto
from .._deepspeed.config import Settings

# Argument: what to do in its place.
_REFUSED = {
    "deepspeed": "Pass the file as with_zero(..., config=) instead.",
    "fsdp": "Remove it: with_zero() does the sharding.",
    "parallelism_config": "Remove it: only data parallelism is supported.",
    "auto_find_batch_size": "Ranks can't recover together from running out of memory. Set the batch size yourself.",
    "bf16_full_eval": "Use bf16=True, which covers evaluation too.",
    "fp16_full_eval": "Use fp16=True, which covers evaluation too.",
    "enable_jit_checkpoint": "All ranks must save at the same step. Use save_steps.",
    "save_on_each_node": "Remove it, and give all nodes one shared output_dir.",
}
_REFUSED_AT_STAGE_3 = {"use_vllm": "It reads whole weights on one rank. Use zero_stage=2."}
_STATED_TWICE = [key for key in auto.FROM_ARGS if ".params." not in key]


def check_arguments(args: TrainingArguments, stage: int) -> None:
    refused = _REFUSED | (_REFUSED_AT_STAGE_3 if stage == 3 else {})
    problems = [f"{name}: {remedy}" for name, remedy in refused.items() if getattr(args, name, None)]
    optim = OptimizerNames(args.optim).value
    if "lomo" in optim or "layerwise" in optim:
        problems.append(f'optim="{optim}": It updates weights before their gradients are averaged. Choose another.')
    if args.n_gpu > 1:
        problems.append(f"{args.n_gpu} GPUs in one process: Start a process for each, with torchrun.")
    if problems:
        raise ValueError("\n  ".join(["with_zero() can't honour these arguments:", *problems]))


def read_config(config: Any, args: TrainingArguments, steps: int = 1) -> Settings:
    """Reads the config for a run of `steps`. The arguments fill what is "auto" or left out, and must equal the rest."""
    known = types.SimpleNamespace(**vars(args) | {"max_steps": steps})
    defaults = {key: auto.value_of(key, known) for key in _STATED_TWICE}
    settings = Settings(config, args.world_size, known, defaults=defaults)
    stated = {key: settings[key] for key in _STATED_TWICE}
    for section in ("optimizer.params", "scheduler.params"):
        stated |= {f"{section}.{name}": value for name, value in settings[section].items()}
    problems = [
        f"{key} is {stated[key]}, but {' and '.join(names)} {'are' if names[1:] else 'is'} {auto.value_of(key, known)}."
        for key, names in auto.FROM_ARGS.items()
        if key in stated and stated[key] != auto.value_of(key, known)
    ]
    if problems:
        headline = 'The config and the Trainer\'s arguments differ. Make them equal, or write "auto" in the config:'
        raise ValueError("\n  ".join([headline, *problems]))
    return settings


def loss_scaler(settings: Settings) -> GradScalerKwargs:
    """The config's settings for torch's scaler. Marks as ignored the keys that this lacks."""
    if not settings["fp16.enabled"]:
        return GradScalerKwargs()
    lacking = {"hysteresis", "consecutive_hysteresis", "min_loss_scale"}
    settings.ignored += [f"fp16.{key}" for key in settings.raw.get("fp16") or () if key in lacking]
    if settings["fp16.loss_scale"]:
        raise ValueError("Trainer's loss scale is always dynamic. Set fp16.loss_scale to 0 in the config.")
    return GradScalerKwargs(
        2.0 ** settings["fp16.initial_scale_power"], growth_interval=settings["fp16.loss_scale_window"]
    )
