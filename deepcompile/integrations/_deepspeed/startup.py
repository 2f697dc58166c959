"""`initialize` and its command-line arguments."""

import argparse
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sized
from typing import Any

import torch
import torch.distributed as dist
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

import deepcompile

from ..._zero.limits import shortened
from ..._zero.ranks import launcher
from .config import Settings
from .engine import Engine, notify
from .optimizers import build_optimizer, build_scheduler


def add_config_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Adds `--deepspeed` and `--deepspeed_config`, which `initialize(args=...)` reads.

    Under a launcher, `args.local_rank` defaults to its local rank: torchrun passes no `--local_rank`.
    """
    group = parser.add_argument_group("DeepSpeed-style engine")
    group.add_argument("--deepspeed", action="store_true", help="a flag for the script's own use")
    group.add_argument("--deepspeed_config", metavar="FILE", help="path of the ds_config.json")
    if (local_rank := launcher.place().local_rank) is not None:
        # The first argument with a dest gives its default, so this one covers a --local_rank that is added later.
        group.add_argument("--deepspeed_local_rank", dest="local_rank", type=int, help=argparse.SUPPRESS)
        parser.set_defaults(local_rank=local_rank)
    return parser


def initialize(
    args: Any = None,
    model: torch.nn.Module | None = None,
    optimizer: Optimizer | Callable[[Any], Optimizer] | None = None,
    model_parameters: Iterable | None = None,
    training_data: Dataset | None = None,
    lr_scheduler: Any = None,
    *,
    config: Mapping[str, Any] | str | os.PathLike | None = None,
    config_params: Mapping[str, Any] | None = None,
    collate_fn: Callable | None = None,
    dist_init_required: bool | None = None,
    mpu: None = None,
    cast_inputs: bool | None = None,
    keep_fp32: Iterable[str] | None = None,
    elementwise: bool = False,
) -> tuple[Engine, Optimizer | None, DataLoader | None, Any]:
    """Prepares `model` as a DeepSpeed config says. Returns engine, optimizer, data loader and scheduler.

    Every rank calls it. `optimizer` and `lr_scheduler` are objects or functions that build one, and take
    the place of the config's sections. A process group is made unless one exists, whatever
    `dist_init_required` says. The last three keywords are `prepare`'s; two take the place of
    the config's `fp16.auto_cast` and `data_types.keep_in_fp32_modules`.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"initialize needs a torch.nn.Module as model=, but got {type(model).__name__}.")
    if mpu is not None:
        raise ValueError("mpu= is not supported: the engine is data parallel only.")
    sources = [s for s in (config, config_params, getattr(args, "deepspeed_config", None)) if s is not None]
    if not sources or any(source != sources[0] for source in sources):
        raise ValueError("Give initialize one config: as config=, or as --deepspeed_config in args=.")

    device = deepcompile.init_distributed()
    passed = [name for name, given in (("optimizer", optimizer), ("scheduler", lr_scheduler)) if given]
    samples = len(training_data) if isinstance(training_data, Sized) else None
    settings = Settings(sources[0], dist.get_world_size(), args, passed, samples)
    keywords = keywords_for(settings, dist.get_world_size())
    keywords |= {"elementwise": elementwise, "cast_inputs": False if cast_inputs is None else cast_inputs}
    if keep_fp32 is None:
        keep_fp32 = matching_parameters(model, settings["data_types.keep_in_fp32_modules"])
    if keep_fp32:
        keywords["keep_fp32"] = keep_fp32

    if model_parameters is None:
        model_parameters = [p for p in model.parameters() if p.requires_grad]
    if callable(optimizer):
        optimizer = optimizer(model_parameters)
    elif optimizer is None and settings["optimizer.type"]:
        optimizer = build_optimizer(settings["optimizer.type"], settings["optimizer.params"], model_parameters, model)
    if callable(lr_scheduler):
        lr_scheduler = lr_scheduler(optimizer)
    elif lr_scheduler is None and settings["scheduler.type"]:
        if optimizer is None:
            raise ValueError("The config has a scheduler but no optimizer. Add one, or pass optimizer=.")
        lr_scheduler = build_scheduler(settings["scheduler.type"], settings["scheduler.params"], optimizer)

    input_dtype = keywords["param_dtype"] if settings["fp16.auto_cast"] and cast_inputs is None else None
    engine = Engine(model, optimizer, lr_scheduler, settings, device, collate_fn, keywords, input_dtype)
    if hasattr(args, "local_rank"):  # DeepSpeed's launcher passes it as an argument; torchrun doesn't
        args.local_rank = engine.local_rank
    if training_data is not None:
        engine.training_dataloader = engine.deepspeed_io(training_data)
    return engine, engine.optimizer, engine.training_dataloader, lr_scheduler


def keywords_for(settings: Settings, world_size: int) -> dict[str, Any]:
    """The keywords for `prepare`. Also tells the user what the config asks for and won't get."""
    if settings.ignored:
        notify(f"These config keys have no effect here: {shortened(', '.join(settings.ignored), 4000)}.")
    keywords = settings.prepare_keywords()
    if "hpz" in (settings.shard_key or "") and keywords["shard_size"] < world_size:
        notify(
            f"{settings.shard_key} shards gradients and optimizer state within each group of ranks too, so this job "
            "needs more memory than under DeepSpeed. If it runs out, remove the key."
        )
    return keywords


def matching_parameters(model: torch.nn.Module, patterns: list[Any]) -> list[str]:
    """The names in which one of DeepSpeed's patterns is found: a regular expression, with `*` for any text."""
    expressions = [re.compile(re.sub(r"\*+", ".*", str(pattern))) for pattern in patterns]
    return [name for name, _ in model.named_parameters() if any(each.search(name) for each in expressions)]
