"""What "auto" stands for: the value that Hugging Face's Trainer would take from its TrainingArguments."""

import math
from collections.abc import Callable
from typing import Any

# Key: the attributes of `args` that give it. `total_steps` and `warmup_steps` give the two lengths of a schedule.
FROM_ARGS = {
    "train_micro_batch_size_per_gpu": ["per_device_train_batch_size"],
    "gradient_accumulation_steps": ["gradient_accumulation_steps"],
    "gradient_clipping": ["max_grad_norm"],
    "fp16.enabled": ["fp16"],
    "bf16.enabled": ["bf16"],
    "optimizer.params.lr": ["learning_rate"],
    "optimizer.params.betas": ["adam_beta1", "adam_beta2"],
    "optimizer.params.eps": ["adam_epsilon"],
    "optimizer.params.weight_decay": ["weight_decay"],
    "scheduler.params.warmup_max_lr": ["learning_rate"],
}

# Failing that, these take the value given. None leaves it to the other keys, or to the optimizer.
FALLBACK = {
    "train_batch_size": None,
    "train_micro_batch_size_per_gpu": None,
    "gradient_accumulation_steps": None,
    "gradient_clipping": 1.0,
    "zero_optimization.stage": "auto",  # prepare() picks it
    "zero_optimization.reduce_bucket_size": None,
    "zero_optimization.allgather_bucket_size": None,
    "data_types.grad_accum_dtype": None,
    "data_types.keep_in_fp32_modules": None,
    "scheduler.params.warmup_min_lr": 0.0,
    "scheduler.params.warmup_max_lr": None,
}


def value_of(key: str, args: Any) -> Any:
    if key in ("fp16.enabled", "bf16.enabled") and getattr(args, f"{key[:4]}_full_eval", False):
        return True
    names = FROM_ARGS.get(key, [])
    found = [getattr(args, name, None) for name in names]
    if found and None not in found:
        return found if len(found) > 1 else found[0]
    if key in FALLBACK:
        return FALLBACK[key]
    raise _unknown(key, f", or pass args with {' and '.join(names)}" if names else "")


def total_steps(key: str, args: Any, steps_per_epoch: int | None) -> int:
    if (getattr(args, "max_steps", None) or 0) > 0:
        return args.max_steps
    if steps_per_epoch and getattr(args, "num_train_epochs", None):
        return math.ceil(args.num_train_epochs * steps_per_epoch)
    raise _unknown(key, ", or pass args with max_steps above 0, or training_data= and args with num_train_epochs")


def warmup_steps(key: str, args: Any, total: Callable[[], int]) -> int:
    """The warm-up's length. `warmup_steps` below 1 is a share of the run, as transformers 4's `warmup_ratio` is."""
    steps, ratio = getattr(args, "warmup_steps", None), getattr(args, "warmup_ratio", None)
    if steps is None and ratio is None:
        raise _unknown(key, ", or pass args with warmup_steps")
    if steps and steps >= 1:
        return int(steps)
    fraction = steps or ratio
    return math.ceil(fraction * total()) if fraction else 0


def _unknown(key: str, remedy: str) -> ValueError:
    return ValueError(f'{key} is "auto", and nothing tells its value. Write the value{remedy}.')
