"""Joins a checkpoint's shards with the framework's own weights, which the user may have edited."""

import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import deepcompile

from ..._features.checkpoint.manifest import read_manifest
from ..._features.checkpoint.reader import Safetensors
from ..._features.checkpoint.weights import Weights, slot_of, true_shape
from ..._zero.registry import states_of
from . import sharding
from .saves import together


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
    """Loads the optimizers' state, and the masters of the weights that nobody has edited. Collective."""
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


@torch.no_grad()
def load_edits(path: Path, model: nn.Module, names_of: Callable[[str], Iterable[str]] = lambda key: [key]) -> None:
    """After the shards are loaded, takes over what differs in the framework's safetensors. Collective.

    `names_of` says what the file may call a key of the model. What it holds in another layout is left out.
    """
    weights, ranks = Weights(model, states_of(model.parameters())), sharding.ranks_of(model)
    with together(ranks, "loading weights"):
        file, names = Safetensors(path), {}
        for key, value in weights.entries.items():
            for name in names_of(key):
                if isinstance(value, Tensor) and file.shapes.get(name) == true_shape(value):
                    names[weights.keys_of.get(id(value), [key])[0]] = name
        edits = {key: file.weight(name) for key, name in names.items() if not slot_of(weights.entries[key])}
        for key, shard in weights.precise(weights.collect(names.keys() - edits.keys())[0]):
            given = file.weight(names[key := key.removeprefix("model.")], shard).to(shard.values.device)
            if not (is_same := shard.values.to(given.dtype) == given).all():
                edits[key] = torch.where(is_same, shard.values, given).cpu()
    # The file has rank 0's buffers. Unless they were edited, each rank keeps its own.
    buffers = edits.keys() & weights.buffers.keys()
    intact = ranks.gather({key for key in buffers if weights.buffers[key].to(edits[key]).equal(edits[key])})[0]
    weights.restore({key: value for key, value in edits.items() if key not in intact}, is_pretrained=False)


def _own_parts(weights: Weights, keys: set[str]) -> dict[str, Tensor]:
    """Copies of this rank's parts of these parameters, at master precision."""
    shards = weights.collect(keys)[0]
    parts = ((key.removeprefix("model."), shard.values) for key, shard in weights.precise(shards))
    return {key: values.to("cpu", copy=True) for key, values in parts if slot_of(weights.entries[key])}
