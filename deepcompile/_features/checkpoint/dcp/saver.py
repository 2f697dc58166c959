"""The core's Saver hook for torch.distributed.checkpoint."""

from .optimizers import keep_memory, start_state, state_dict
from .weights import run_without_whole, show_masters

__all__ = ["keep_memory", "run_without_whole", "show_masters", "start_state", "state_dict"]
