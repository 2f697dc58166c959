"""What the calls into torch.distributed.checkpoint that are under way have been asked for.

Torch passes none of it on to a state_dict() or a tensor, so it is read from the callers' variables.
"""

import sys
import traceback
from typing import Any


def dcp_calls() -> dict[str, Any]:
    """The frames of torch.distributed.checkpoint's functions that are under way on this thread, by name."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return {f.f_code.co_name: f for f in frames if "torch/distributed/checkpoint/" in f.f_code.co_filename}


def _variable(name: str, *functions: str) -> Any:
    frames = (frame for function, frame in dcp_calls().items() if function in functions)
    return next((frame.f_locals[name] for frame in frames), None)


def state_dict_options() -> Any:
    """The StateDictOptions of get_state_dict() or its kin, or None outside them."""
    return _variable("info", "_get_model_state_dict", "_get_optim_state_dict")


def saving_ranks() -> int | None:
    """How many ranks write one index in this dcp.save(), or None outside it."""
    if (ranks := _variable("distW", "_save_state_dict")) is None:
        return None
    return ranks.get_world_size() if _variable("use_collectives", "_save_state_dict") else 1


def saves_safetensors() -> bool:
    kind = getattr(_variable("storage_writer", "_save_state_dict"), "serialization_format", None)
    return getattr(kind, "value", None) == "safetensors"
