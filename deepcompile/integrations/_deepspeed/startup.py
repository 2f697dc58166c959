"""`initialize` and its command-line arguments."""

import argparse
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

import deepcompile

from .config import Settings
from .engine import Engine, notify
from .optimizers import build_optimizer, build_scheduler


def add_config_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Adds `--deepspeed` and `--deepspeed_config`, which `initialize(args=...)` reads."""
    group = parser.add_argument_group("DeepSpeed-style engine")
    group.add_argument("--deepspeed", action="store_true", help="a flag for the script's own use")
    group.add_argument("--deepspeed_config", metavar="FILE", help="path of the ds_config.json")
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
) -> tuple[Engine, Optimizer | None, DataLoader | None, Any]:
    """Prepares `model` as a DeepSpeed config says. Returns engine, optimizer, data loader and scheduler.

    Every rank calls it. `optimizer` and `lr_scheduler` are objects or functions that build one, and take
    the place of the config's sections. A process group is made unless one exists, whatever
    `dist_init_required` says.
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
    settings = Settings(sources[0], dist.get_world_size(), args, overridden=passed)
    if settings.ignored:
        notify(f"These config keys have no effect here: {', '.join(settings.ignored)}.")

    if model_parameters is None:
        model_parameters = [p for p in model.parameters() if p.requires_grad]
    if callable(optimizer):
        optimizer = optimizer(model_parameters)
    elif optimizer is None and settings["optimizer.type"]:
        optimizer = build_optimizer(settings["optimizer.type"], settings["optimizer.params"], model_parameters)
    if callable(lr_scheduler):
        lr_scheduler = lr_scheduler(optimizer)
    elif lr_scheduler is None and settings["scheduler.type"]:
        if optimizer is None:
            raise ValueError("The config has a scheduler but no optimizer. Add one, or pass optimizer=.")
        lr_scheduler = build_scheduler(settings["scheduler.type"], settings["scheduler.params"], optimizer)

    engine = Engine(model, optimizer, lr_scheduler, settings, device, collate_fn)
    if hasattr(args, "local_rank"):  # DeepSpeed's launcher passes it as an argument; torchrun doesn't
        args.local_rank = engine.local_rank
    if training_data is not None:
        engine.training_dataloader = engine.deepspeed_io(training_data)
    return engine, engine.optimizer, engine.training_dataloader, lr_scheduler
