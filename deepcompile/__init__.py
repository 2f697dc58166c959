"""A minimal ZeRO backend for torch.compile. The names in __all__ are the whole public interface."""

import importlib
import os
from typing import TYPE_CHECKING, Any

from . import _backend
from ._interface import compile_blocks, prepare
from ._zero.loop import clip_grad_norm_, gathered, no_sync
from ._zero.ranks.start import init_distributed

if TYPE_CHECKING:
    from . import experimental
    from ._features.capture.decision import capture
    from ._features.checkpoint.api import load, save
    from ._features.tools.explain.report import explain
    from ._zero.state_dict import full_grads, full_state_dict
    from .integrations._deepspeed import accelerator, add_config_arguments, comm, get_accelerator, initialize, ops, zero

_LOADED_ON_FIRST_USE = {
    "._features.capture.decision": "capture",
    "._features.checkpoint": "load save",
    "._features.tools.explain.report": "explain",
    "._zero.state_dict": "full_grads full_state_dict",
    ".integrations._deepspeed": "accelerator add_config_arguments comm get_accelerator initialize ops zero",
}
__all__ = [
    "accelerator", "add_config_arguments", "capture", "clip_grad_norm_", "comm", "compile_blocks", "experimental",
    "explain", "full_grads", "full_state_dict", "gathered", "get_accelerator", "init_distributed", "initialize", "load",
    "no_sync", "ops", "prepare", "save", "zero",
]  # fmt: skip
# DeepSpeed's scripts import modules by name, as in `from deepcompile.ops.adam import FusedAdam`.
__path__.append(os.path.join(__path__[0], "integrations", "_deepspeed", "top_level"))


def __getattr__(name: str) -> Any:
    if name in ("experimental", "integrations"):
        return importlib.import_module(f".{name}", __name__)
    for module, names in _LOADED_ON_FIRST_USE.items():
        if name in names.split():
            return globals().setdefault(name, getattr(importlib.import_module(module, __name__), name))
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


_backend.install()
