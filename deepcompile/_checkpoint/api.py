"""`save`, `load` and `export`.

The reader and the writer are imported on use: torch.distributed.checkpoint would double the package's import time.
"""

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
from .files import write_weights
from .optimizer_state import OptimizerEntries
from .peers import Peers
from .shard import Shard
from .weights import Weights

Optimizers = Optimizer | Sequence[Optimizer] | None


def _begin(purpose: str, model: nn.Module, optimizer: Optimizers) -> tuple[Peers, Weights, list[OptimizerEntries]]:
    weights = Weights(model)
    for state in weights.states:
        state.ranks.meet(purpose)
    optimizers = [OptimizerEntries(each, number, weights) for number, each in enumerate(optimizer_list(optimizer))]
    return Peers(weights.group), weights, optimizers


@torch.no_grad()
def save(
    path: str | os.PathLike, model: nn.Module, optimizer: Optimizers, extra: Any = None, *, trainable_only: bool = False
) -> None:
    """Writes a checkpoint into the folder `path`, completely or not at all. Collective.

    `extra` is anything small made of tensors, numbers, strings and containers; each rank keeps its own.
    `trainable_only` leaves out the frozen parameters.
    """
    from .writer import write_checkpoint

    peers, weights, optimizers = _begin("save()", model, optimizer)
    with peers.together():
        digests = weights.buffer_digests()
    first = peers.gather(digests)[0]
    with peers.together():
        shards, facts = weights.collect(trainable_only)
        local: dict[str, Any] = {"extra": extra, "random": _random_state(), "buffers": {}, "optimizers": []}
        for key, value in weights.buffers.items():
            if key not in digests or digests[key] != first.get(key):
                local["buffers"][key] = value.clone() if isinstance(value, Tensor) else value
            elif peers.rank == 0:
                shards[f"model.{key}"] = Shard.whole(value)
        for each in optimizers:
            optimizer_shards, summary = each.collect()
            shards |= optimizer_shards
            local["optimizers"].append(summary)
        data = _serialize(local)
    write_checkpoint(Path(path), shards, data, facts, peers)


@torch.no_grad()
def load(path: str | os.PathLike, model: nn.Module, optimizer: Optimizers) -> Any:
    """Loads a checkpoint and returns its `extra`, or loads safetensors weights and returns None. Collective.

    Everything is read and checked before anything changes.
    """
    from .reader import Checkpoint, open_source

    peers, weights, optimizers = _begin("load()", model, optimizer)
    failed = f"Can't load {path}: "
    with peers.together(failed):
        source = open_source(Path(path), peers.rank, peers.size)
    if len(set(peers.gather(source.manifest["data"] if isinstance(source, Checkpoint) else None))) > 1:
        raise RuntimeError(f"The ranks see different checkpoints; rank {peers.rank} was given {path}. Use one folder.")
    if not isinstance(source, Checkpoint):
        with peers.together(failed):
            values = weights.read(source, {}, [])
        weights.restore(values)
        return None

    same_world = source.manifest["world_size"] == peers.size
    with peers.together(failed):
        local = source.local(peers.rank if same_world else 0)
        values = weights.read(source, local["buffers"], source.manifest["omitted"])
        summaries = local["optimizers"]
        if len(optimizers) not in (0, len(summaries)):
            raise RuntimeError(
                f"it holds {len(summaries)} optimizers, not {len(optimizers)}. Pass None for weights alone."
            )
        for each, summary in zip(optimizers, summaries, strict=False):
            each.read(source, summary)
    for each in optimizers:
        each.make_masters()
    weights.restore(values)
    for each in optimizers:
        each.restore()
    if same_world and len(optimizers) == len(summaries):  # the run resumes, not just its weights
        _set_random_state(local["random"])
    return local["extra"]


def export(checkpoint: str | os.PathLike, out: str | os.PathLike) -> None:
    """Writes a checkpoint's weights as one file that the plain model loads. Needs no process group or GPU."""
    from .reader import Checkpoint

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
