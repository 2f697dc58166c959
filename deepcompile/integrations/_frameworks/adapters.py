"""What a checkpoint must hold of a model with PEFT's adapters. Its frozen base can be huge, and is left out."""

import contextlib
import re
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from ..._torch.modules import unwrap
from ..._zero.ranks.ranks import Ranks


def has_adapters(model: nn.Module) -> bool:
    return bool(getattr(model, "peft_config", None))


def may_be_saved(model: Any) -> list[Tensor]:
    """The parameters that save_pretrained() may pick from. Without adapters, that is all."""
    if not has_adapters(model):
        return list(model.parameters())
    named = model.named_parameters()
    others = [param for name, param in named if param.requires_grad or name.endswith(".bias")]
    return [*_adapters(model), *_embeddings(model), *others]


def files_in(checkpoint: Path, model: Any) -> dict[str, Path]:
    """Where PEFT saves each adapter."""
    names = getattr(model, "peft_config", None) or ()
    return {name: checkpoint / (name if name != "default" else "") / "adapter_model.safetensors" for name in names}


def names_in_file(adapter: str, key: str) -> list[str]:
    """What an adapter's file may call a key of the model."""
    name = re.sub(rf"\.(modules_to_save\.)?{re.escape(adapter)}(?=\.|$)", "", key)
    name = name.replace("lora_magnitude_vector.weight", "lora_magnitude_vector")
    return [name, f"base_model.model.{name}"]


def not_from_base(model: Any, ranks: Ranks) -> list[Tensor]:
    """The parameters that loading the base doesn't bring back, even if they never train. Collective."""
    if not has_adapters(model := unwrap(model)):
        return []
    ranks.meet("a save")
    return _adapters(model) + (_embeddings(model) if any(ranks.gather(_may_be_resized(model))) else [])


def _adapters(model: Any) -> list[Tensor]:
    named = model.named_parameters()
    return [param for name, param in named if model.peft_config.keys() & name.split(".") and param.is_floating_point()]


def _embeddings(model: Any) -> list[Tensor]:
    params: list[Tensor] = []
    for end in ("get_input_embeddings", "get_output_embeddings"):
        with contextlib.suppress(AttributeError, NotImplementedError):  # not every model has both
            params += getattr(model, end)().parameters()
    return [param for param in params if param.is_floating_point()]


def _may_be_resized(model: Any) -> bool:
    """Whether the vocabulary may differ from the base's. Only a config on the disk can rule that out."""
    with contextlib.suppress(AttributeError, OSError, ValueError):
        if name := model.config.name_or_path:
            base = type(model.config).from_pretrained(name, local_files_only=True)
            return base.get_text_config().vocab_size != model.config.get_text_config().vocab_size
    return True
