"""A minimal ZeRO backend for torch.compile. The names in __all__ are the whole public interface."""

from . import _backend, experimental
from ._api import clip_grad_norm_, full_grads, full_state_dict, gathered, no_sync
from ._distributed import init_distributed
from ._prepare import prepare

__all__ = [
    "clip_grad_norm_",
    "experimental",
    "full_grads",
    "full_state_dict",
    "gathered",
    "init_distributed",
    "no_sync",
    "prepare",
]

_backend.register_if_not_installed()
