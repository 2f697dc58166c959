"""A DeepSpeed-style engine, and the other names that DeepSpeed scripts use, over the public functions."""

import sys

from . import accelerator, comm, config, engine, loss_scale, ops, warmup, zero
from .accelerator import get_accelerator
from .startup import add_config_arguments, initialize

__all__ = ["accelerator", "add_config_arguments", "comm", "get_accelerator", "initialize", "ops", "zero"]

# Scripts import these modules by their public names, as in `from deepcompile.ops.adam import FusedAdam`.
for _module in (accelerator, comm, ops, ops.adam, zero):
    sys.modules[_module.__name__.replace(__name__, "deepcompile")] = _module
# Pickles of engines and schedulers may name these.
sys.modules["deepcompile._engine"] = sys.modules[__name__]
for _module in (config, engine, loss_scale, warmup):
    sys.modules[_module.__name__.replace(__name__, "deepcompile._engine")] = _module
