"""`save`, `load` and `export`.

The reader and the writer are imported on use: torch.distributed.checkpoint would double the package's import time.
"""

import contextlib
import io
import os
import pickle
import random
import secrets
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from typing import Any

import numpy
import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from ..._interface import optimizer_list
from ..._torch import compat
from ..._torch.modules import unwrap
from ..._zero import kernels
from ..._zero.ranks.peers import Peers
from ..._zero.registry import states_of
from .background import BackgroundSave, wait_for_writer
from .dcp.ranges import FlatRange
from .files import local_path, write_weights
from .folder import locked
from .manifest import MANIFEST
from .optimizer_state import OptimizerEntries
from .staging import staging_for
from .weights import Weights
from .writer_peers import WriterPeers

Optimizers = Optimizer | Sequence[Optimizer] | None


@contextlib.contextmanager
def _begin(
    purpose: str, model: nn.Module, optimizer: Optimizers
) -> Iterator[tuple[Peers, Weights, list[OptimizerEntries]]]:
    params, given = list(unwrap(model).parameters()), optimizer_list(optimizer)
    states = [state for state in states_of(params) if state.prepared]
    device = next((param.device for param in params if param.is_cuda), torch.device("cpu"))
    # The largest of the groups that the model's parts were prepared on, or else the default group.
    groups = [state.job for state in states if state.job.size > 1 or state.job.has_group]
    peers: Peers = max(groups, key=lambda ranks: ranks.size) if groups else Peers(dist.group.WORLD, device)
    for state in states:
        state.ranks.meet(purpose)
    with kernels.on_device(device):  # pinned memory and the random state use the current one
        with peers.together():
            weights = Weights(unwrap(model), states)
            optimizers = [OptimizerEntries(each, number, weights) for number, each in enumerate(given)]
        yield peers, weights, optimizers


@torch.no_grad()
def save(
    path: str | os.PathLike,
    model: nn.Module,
    optimizer: Optimizers,
    extra: Any = None,
    *,
    trainable_only: bool = False,
    background: bool = False,
) -> Future[None] | None:
    """Writes a checkpoint into the folder `path`, completely or not at all. Collective.

    `extra` is anything small made of tensors, numbers, strings and containers; each rank keeps its own.
    `trainable_only` leaves out the frozen parameters that still have their pretrained values. With `background` it
    returns a future as soon as the state is copied, and a thread writes it. Any save first waits for that thread, and
    raises its failure unless result() has.
    """
    from .plan import local_runs, offer, plan_save
    from .writer import Snapshot, explaining_failure, write_checkpoint

    folder = local_path(path).absolute()  # the script may change its directory while the thread writes
    with _begin("save()", model, optimizer) as (peers, weights, optimizers):
        shards, facts, local = _collect(peers, weights, optimizers, trainable_only, background)
        data = folder / peers.gather(f"data-{secrets.token_hex(8)}")[0]
        offers, runs = zip(*peers.gather((offer(shards), local_runs(shards))), strict=True)
        staging = staging_for(weights.module, peers.device, keep=background)
        with explaining_failure(folder), peers.together():
            plan = plan_save(shards, list(offers), runs)
            with staging.copying(weights.precise({key: shards[key] for key in plan.keys[peers.rank]})) as copies:
                snapshot = Snapshot(data, plan.index, copies, _serialize(local | {"extra": extra}), facts)
        if not background:
            write_checkpoint(snapshot, peers)
            return None
        writers = WriterPeers(peers, data.name)

    def write() -> None:
        with writers.closing():
            write_checkpoint(snapshot, writers)

    return BackgroundSave(folder, write)


def _collect(
    peers: Peers, weights: Weights, optimizers: list[OptimizerEntries], trainable_only: bool, background: bool
) -> tuple[dict[str, FlatRange], dict[str, Any], dict[str, Any]]:
    """This rank's shards, the manifest's facts and the rank's small state, if all ranks save the same."""
    with peers.together():
        wait_for_writer()
        own = weights.beyond_base() if trainable_only else set()
    wanted = set[str]().union(*peers.gather(own))
    with peers.together():
        shards, facts = weights.collect(wanted if trainable_only else None)
        digests, checksums = weights.buffer_digests(), weights.checksums(shards, peers.size)
        outlines = dict(enumerate(each.outline() for each in optimizers))
    by_rank = peers.gather((digests, outlines))
    with peers.together():
        buffer_shards, own_buffers = weights.collect_buffers(digests, by_rank[0][0])
        shards |= buffer_shards
        local: dict[str, Any] = {"random": _random_state(), "buffers": own_buffers, "optimizers": []}
        for number, each in enumerate(optimizers):
            optimizer_shards, summary = each.collect([theirs[number] for _, theirs in by_rank if number in theirs])
            shards |= optimizer_shards
            local["optimizers"].append(summary)
    lines = [line for each in optimizers for line in each.describe()]
    lines += [f"{key} left out by trainable_only" for key in facts["omitted"]]
    lines += [f"{alias} tied to {key}" for alias, key in facts["tied"].items()]
    lines += [f"{key} as {shard.describe()}" for key, shard in shards.items()]
    options = [f"{len(optimizers)} optimizers", f"background={bool(background)}"]
    if difference := peers.first_difference([*options, *sorted(lines)]):
        raise RuntimeError(
            f"Nothing was saved: {difference}. Pass the same model, optimizers and options on every rank."
        )
    _refuse_different_copies(peers.gather(checksums))
    return shards, facts, local


def _refuse_different_copies(checksums: list[dict[tuple[str, Any], int]]) -> None:
    seen: dict[tuple[str, Any], int] = {}
    for rank, own in enumerate(checksums):
        for (key, start), value in own.items():
            if seen.setdefault((key, start), value) != value:
                raise RuntimeError(
                    f"Nothing was saved: rank {rank} has other values of {key} than a lower rank, and a checkpoint "
                    "holds one copy. Prepare the whole model on one process group, or save each prepared part by "
                    "itself, with a folder for each of its groups. With shard_size, look for an edit of it or of its "
                    "gradient that differs by rank."
                )


@torch.no_grad()
def load(path: str | os.PathLike, model: nn.Module, optimizer: Optimizers, *, strict: bool = True) -> Any:
    """Loads a checkpoint and returns its `extra`, or loads safetensors weights and returns None. Collective.

    Everything is read and checked before anything changes. Without `strict`, keys that only the file or only the
    model has are skipped, with a warning.
    """
    from .reader import Checkpoint, open_source

    folder, failed = local_path(path), f"Can't load {path}: "
    with _begin("load()", model, optimizer) as (peers, weights, optimizers), contextlib.ExitStack() as turn:
        with peers.together(failed):
            wait_for_writer(folder)
            if peers.rank == 0:
                turn.enter_context(locked(folder, shared=True))
        with peers.together(failed):
            source = open_source(folder, peers.rank, peers.size)
        if len(set(peers.gather(source.manifest["data"] if isinstance(source, Checkpoint) else None))) > 1:
            raise RuntimeError(
                f"The ranks see different checkpoints; rank {peers.rank} was given {path}. Use one folder, and try "
                "again if a save has just replaced it."
            )
        if not isinstance(source, Checkpoint):
            with peers.together(failed):
                values = weights.read_pretrained(source, strict)
            weights.restore(values, is_pretrained=True)
            return None

        same_world = source.manifest["world_size"] == peers.size
        if "crc32" not in source.manifest:  # keys that don't fit the model may be the manifest's fault
            failed = f"Can't load {path}, whose {MANIFEST} has no checksum: "
        with peers.together(failed):
            local = source.local(peers.rank if same_world else 0)
            values = weights.read(source, local["buffers"], source.manifest["omitted"], strict)
            summaries = local["optimizers"]
            if len(optimizers) not in (0, len(summaries)):
                raise RuntimeError(
                    f"it holds {len(summaries)} optimizers, not {len(optimizers)}. Pass None for weights alone."
                )
            for each, summary in zip(optimizers, summaries, strict=False):
                each.read(source, summary)
        turn.close()
        for each in optimizers:
            each.make_masters()
        weights.restore(values, is_pretrained=not optimizers and not source.manifest["omitted"])
        for each in optimizers:
            each.restore()
        if same_world and len(optimizers) == len(summaries):  # the run resumes, not just its weights
            _set_random_state(local["random"])
        return local["extra"]


def export(checkpoint: str | os.PathLike, out: str | os.PathLike) -> None:
    """Writes a checkpoint's weights as one file that the plain model loads. Needs no process group or GPU."""
    from .reader import Checkpoint

    folder, file = local_path(checkpoint), local_path(out)
    if file.suffix not in (".safetensors", ".pt", ".pth", ".bin") or file.is_dir():
        raise ValueError(f"{out} must be a file whose name ends in .safetensors or .pt.")
    wait_for_writer(folder)
    with locked(folder, shared=True):
        source = Checkpoint(folder)
        if file.name in source.manifest["files"] and file.parent.resolve().name == source.manifest["data"]:
            raise ValueError(f"{out} is a file of the checkpoint. Choose another name.")
        tied = source.manifest["tied"]
        weights = {key: source.weight(key) for key in source.shapes if key not in tied}
        weights |= {alias: weights[key] for alias, key in tied.items()} | source.local(0)["buffers"]
    write_weights(file, weights)


def _serialize(local: dict[str, Any]) -> bytes:
    """Pickles a rank's small state, and refuses now what `load` would refuse later."""
    stream = io.BytesIO()
    try:
        # Schedulers often leave numpy scalars, which torch doesn't load safely.
        torch.save(compat.tree_map_only(numpy.generic, lambda scalar: scalar.item(), local), stream)
        if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(stream.getvalue())):
            raise pickle.PicklingError(", ".join(sorted(unsafe)))  # shorter than torch.load's message
        torch.load(io.BytesIO(stream.getvalue()), map_location="cpu", weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError) as error:
        raise RuntimeError(
            f"extra or the optimizer holds something that can't be loaded safely ({error}). Save tensors, "
            "numbers, strings and plain containers, allow other classes with torch.serialization.add_safe_globals() "
            "before save() and load(), or pass optimizer=None to save the weights alone."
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
