"""A minimal ZeRO backend for torch.compile. The names in __all__ are the whole public interface."""

from . import _backend, _step_guard, experimental
from ._api import clip_grad_norm_, full_grads, full_state_dict, gathered, no_sync
from ._checkpoint import load, save
from ._distributed import init_distributed
from ._explain import explain
from ._prepare import prepare
from .integrations._deepspeed import add_config_arguments, initialize

__all__ = [
    "add_config_arguments",
    "clip_grad_norm_",
    "experimental",
    "explain",
    "full_grads",
    "full_state_dict",
    "gathered",
    "init_distributed",
    "initialize",
    "load",
    "no_sync",
    "prepare",
    "save",
]

_backend.register_if_not_installed()
_step_guard.install()
