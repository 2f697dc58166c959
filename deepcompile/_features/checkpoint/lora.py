"""Finds a pretrained base's weights in a model that peft has wrapped with LoRA, which renames them."""

import re
from collections.abc import Collection
from typing import Any

from torch import nn

from ..._zero.specs import WRAPPERS

_ADAPTER = re.compile(r"\.lora_(embedding_)?[AB]\.")


def base_keys(model: nn.Module, keys: Collection[str], stored: Collection[str]) -> dict[str, str] | None:
    """The base's key for each of the model's but its adapters'. None if the `stored` keys are not a base's."""
    base = {key: WRAPPERS.sub("", key.removeprefix("base_model.model.")) for key in keys if not _ADAPTER.search(key)}
    if not any(".base_layer." in key and base[key] in stored for key in base):
        return None
    if not (configs := getattr(model, "peft_config", {}).values()) or not all(map(_is_plain_lora, configs)):
        raise RuntimeError(
            "a base's weights can be read only into peft's model with plain LoRA: other adapters may have been made "
            "from the weights that were there. Use from_pretrained() on rank 0 before adding the adapters."
        )
    return base


def _is_plain_lora(config: Any) -> bool:
    return config.peft_type == "LORA" and not config.use_dora and config.init_lora_weights in (True, False, "gaussian")
