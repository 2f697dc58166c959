"""Loads optimizer state from shards, after a framework and its user's hooks have loaded the weights."""

import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import deepcompile

from ..._checkpoint.manifest import read_manifest
from ..._checkpoint.weights import Weights, slot_of
from ..._model.registry import states_of
from . import sharding


class Parameters(nn.Module):
    """A model's parameters under the names that they were prepared with, and nothing else of it.

    Shards that are saved from this don't depend on what pruning or a hook has since made of the model's keys.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        for current, param in model.named_parameters():
            for key in sharding.original(param).keys or [current]:
                *path, name = key.split(".")
                holder: Any = self
                for part in path:
                    holder = vars(holder)["_modules"].setdefault(part, nn.Module())
                vars(holder)["_parameters"][name] = param


@torch.no_grad()
def load_optimizers(folder: Path, model: nn.Module, optimizers: Any) -> None:
    """Leaves the weights as they are, and gives those that nobody has edited their masters back. Collective."""
    held = Parameters(model)
    weights = Weights(held, states_of(held.parameters()))
    stored = weights.entries.keys() - read_manifest(folder)["omitted"]
    given = _own_parts(weights, stored)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"load\(\) skipped")  # buffers, and weights that no optimizer has
        deepcompile.load(folder, held, optimizers, strict=False)
    for key, master in _own_parts(weights, stored).items():
        param = weights.entries[key]
        rounded = master.to(min(param.dtype, sharding.original(param).dtype, key=lambda dtype: dtype.itemsize))
        given[key] = torch.where(rounded == given[key], master, given[key])
    weights.restore(given, is_pretrained=False)


def _own_parts(weights: Weights, keys: set[str]) -> dict[str, Tensor]:
    """Copies of this rank's parts of these parameters, at master precision."""
    shards = weights.collect(keys)[0]
    parts = ((key.removeprefix("model."), shard.values) for key, shard in weights.precise(shards))
    return {key: values.to("cpu", copy=True) for key, values in parts if slot_of(weights.entries[key])}
