"""`save`, `load` and `export`."""

import io
import os
import pickle
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .. import _compat
from .._prepare import optimizer_list
from .files import gather, rank_and_world, together, write_weights
from .optimizer_state import OptimizerState
from .reader import Checkpoint, open_source
from .shard import Shard
from .weights import Weights
from .writer import write_checkpoint

Optimizers = Optimizer | Sequence[Optimizer] | None


def _begin(purpose: str, model: nn.Module, optimizer: Optimizers) -> tuple[Weights, list[OptimizerState]]:
    weights = Weights(model)
    for state in weights.states:
        state.ranks.meet(purpose)
        state.reclaim_weights()
    return weights, [OptimizerState(each, number, weights) for number, each in enumerate(optimizer_list(optimizer))]


@torch.no_grad()
def save(
    path: str | os.PathLike, model: nn.Module, optimizer: Optimizers, extra: Any = None, *, trainable_only: bool = False
) -> None:
    """Writes a checkpoint into the folder `path`, completely or not at all. Collective.

    `extra` is anything small made of tensors, numbers, strings and containers; each rank keeps its own.
    `trainable_only` leaves out the frozen parameters.
    """
    weights, optimizers = _begin("save()", model, optimizer)
    rank, _ = rank_and_world(weights.group)
    with together(weights.group):
        digests = weights.buffer_digests()
    first = gather(digests, weights.group)[0]
    with together(weights.group):
        shards, facts = weights.collect(trainable_only)
        local: dict[str, Any] = {"extra": extra, "random": _random_state(), "buffers": {}, "optimizers": []}
        for key, value in weights.buffers.items():
            if key not in digests or digests[key] != first.get(key):
                local["buffers"][key] = value.clone() if isinstance(value, Tensor) else value
            elif rank == 0:
                shards[f"model.{key}"] = Shard.whole(value)
        for each in optimizers:
            optimizer_shards, summary = each.collect()
            shards |= optimizer_shards
            local["optimizers"].append(summary)
        data = _serialize(local)
    write_checkpoint(Path(path), shards, data, facts, weights.group)


@torch.no_grad()
def load(path: str | os.PathLike, model: nn.Module, optimizer: Optimizers) -> Any:
    """Loads a checkpoint and returns its `extra`, or loads safetensors weights and returns None. Collective.

    Everything is read and checked before anything changes.
    """
    weights, optimizers = _begin("load()", model, optimizer)
    rank, world = rank_and_world(weights.group)
    with together(weights.group, f"Can't load {path}: "):
        source = open_source(Path(path), rank, world)
    manifest = source.manifest if isinstance(source, Checkpoint) else {}
    if len(set(gather(manifest.get("data"), weights.group))) > 1:
        raise RuntimeError(f"The ranks see different checkpoints; rank {rank} was given {path}. Use one folder.")
    same_world = manifest.get("world_size") == world
    with together(weights.group, f"Can't load {path}: "):
        local = source.local(rank if same_world else 0) if isinstance(source, Checkpoint) else {}
        values = weights.read(source, local.get("buffers", {}), manifest.get("omitted", []))
        if not isinstance(source, Checkpoint):
            optimizers = []
        elif optimizers:
            if (count := len(local["optimizers"])) != len(optimizers):
                raise RuntimeError(f"it holds {count} optimizers, not {len(optimizers)}. Pass None for weights alone.")
            for each, summary in zip(optimizers, local["optimizers"], strict=True):
                each.read(source, summary)
    weights.restore(values)
    for each in optimizers:
        each.restore()
    if same_world and len(optimizers) == len(local["optimizers"]):  # the run resumes, not just its weights
        _set_random_state(local["random"])
    return local.get("extra")


def export(checkpoint: str | os.PathLike, out: str | os.PathLike) -> None:
    """Writes a checkpoint's weights as one file that the plain model loads. Needs no process group or GPU."""
    if Path(out).suffix not in (".safetensors", ".pt", ".pth", ".bin") or Path(out).is_dir():
        raise ValueError(f"{out} must be a file whose name ends in .safetensors or .pt.")
    source = Checkpoint(Path(checkpoint))
    tied = source.manifest["tied"]
    weights = {key: source.weight(key) for key in source.shapes if key not in tied}
    weights |= {alias: weights[key] for alias, key in tied.items()}
    write_weights(Path(out), weights | source.local(0)["buffers"])


def _serialize(local: dict[str, Any]) -> bytes:
    """Refuses now what `load` would refuse later."""
    stream = io.BytesIO()
    try:
        # Schedulers often leave numpy scalars, which torch doesn't load safely.
        torch.save(_compat.tree_map_only(numpy.generic, lambda scalar: scalar.item(), local), stream)
        if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(stream.getvalue())):
            raise pickle.PicklingError(", ".join(sorted(unsafe)))  # shorter than torch.load's message
        torch.load(io.BytesIO(stream.getvalue()), map_location="cpu", weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError) as error:
        raise RuntimeError(
            f"extra or the optimizer holds something that can't be loaded safely ({error}). Save tensors, "
            "numbers, strings and containers, or call torch.serialization.add_safe_globals()."
        ) from error
    return stream.getvalue()


def _random_state() -> dict[str, Any]:
    name, keys, *rest = numpy.random.get_state()
    return {
        "python": random.getstate(),
        "numpy": (name, numpy.asarray(keys).tolist(), *rest),
        "cpu": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None,
    }


def _set_random_state(state: dict[str, Any]) -> None:
    random.setstate(state["python"])
    numpy.random.set_state(state["numpy"])
    torch.set_rng_state(state["cpu"])
    if state["cuda"] is not None and torch.cuda.is_initialized():
        torch.cuda.set_rng_state(state["cuda"])
