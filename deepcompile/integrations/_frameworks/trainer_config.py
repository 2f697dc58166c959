"""What a Trainer's arguments and a DeepSpeed config ask for, and which of that can't be done."""

import types
from typing import Any

from transformers import TrainingArguments
from transformers.training_args import OptimizerNames

from .._deepspeed import auto
from .._deepspeed.config import Settings

# Argument: what to do in its place.
_REFUSED = {
    "deepspeed_plugin": "Give the config to with_zero(..., config=) alone, or use `deepcompile run` without that.",
    "fsdp": "Remove it: with_zero() does the sharding.",
    "auto_find_batch_size": "Ranks can't recover together from running out of memory. Set the batch size yourself.",
    "bf16_full_eval": "Use bf16=True, which covers evaluation too.",
    "fp16_full_eval": "Use fp16=True, which covers evaluation too.",
    "enable_jit_checkpoint": "All ranks must save at the same step. Use save_steps.",
    "save_on_each_node": "Remove it, and give all nodes one shared output_dir.",
}
_STATED_TWICE = [key for key in auto.FROM_ARGS if ".params." not in key]


def check_arguments(args: TrainingArguments) -> None:
    problems = [f"{name}: {remedy}" for name, remedy in _REFUSED.items() if getattr(args, name, None)]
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
