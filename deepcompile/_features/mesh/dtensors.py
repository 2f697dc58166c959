"""Makes ZeRO the data-parallel dimension of a model that DTensor has split.

Each local tensor is sharded over the data-parallel ranks that hold the same one. Here they are 0, 2, 4 and 6:

    rank                   0   1   2   3   4   5   6   7
    a column-wise weight   a   b   a   b   a   b   a   b     a is sharded over 0, 2, 4, 6
    four ranks' experts    a   b   c   d   a   b   c   d     a is sharded over 0, 4: its *spread* is 2
"""

import math
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from ... import _hooks
from ..._torch.modules import bucketed_parameters, wrapper_of
from ..._zero import kernels
from ..._zero.gradients import Gradients
from ..._zero.layout import Spec
from ..._zero.prepare import Draft
from ..._zero.ranks.ranks import Ranks, ranks_of
from ..._zero.state import ModelState
from ..optimizers.choice import needs_of
from . import local, transformers_plans
from .replicas import groups_of
from .split import Split


def take_dtensors(model: nn.Module, optimizers: list[Optimizer], is_told: bool) -> Any:
    """Gives the model and its optimizers plain parameters. Returns its own data-parallel mesh, unless one `is_told`."""
    if any(hasattr(each, "peft_config") for each in model.modules()):
        raise ValueError("PEFT's adapters are not supported beside DTensor parameters. Load the model without a mesh.")
    mesh = transformers_plans.take_over(model)
    if wrapper_of(model) in ("DTensor", None):  # or prepare() is about to refuse that wrapper
        if mesh is None and not is_told:
            raise ValueError(
                "this model has DTensor parameters, so prepare() must be told which ranks get different batches. Pass "
                'them as mesh=, such as mesh["dp"], even if that has a single rank.'
            )
        local.localize(model, transformers_plans.runs_locally)
        for optimizer in optimizers:
            local.follow(optimizer, model)
    return None if is_told else mesh


class Splits(_hooks.Feature):
    """Tells the layout which ranks hold the same local tensors. It comes before the features that read the layout."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model

    def draft(self, draft: Draft) -> None:
        for name, each in [*self._model.named_parameters(), *self._model.named_buffers()]:
            if each.is_meta or isinstance(each, DTensor):
                raise ValueError(
                    f"{name} is on the meta device, or a DTensor buffer. A model with DTensor parameters can have "
                    "neither. Call to_empty() and initialise or load it before prepare(), and keep buffers plain."
                )
        draft.specs = with_splits(draft.specs, self._model, draft.ranks)


def with_splits(specs: list[Spec], model: nn.Module, ranks: Ranks) -> list[Spec]:
    """The specs, each with its split and spread. `ranks` are the data-parallel ones. Collective."""
    specs, params, known = list(specs), bucketed_parameters(model).values(), local.splits_of(model)
    holders = [known.get(id(each)) or (None, Split(each.shape, each.stride())) for each in params]
    members, job = dist.get_process_group_ranks(ranks.group), _job_of(ranks, [split for _, split in holders])
    lines = [
        f"{spec.name} of shape {tuple(split.shape)}, {split.placements}, requires_grad={spec.trainable}"
        for spec, (_, split) in zip(specs, holders, strict=True)
    ]
    if difference := job.first_difference(lines):
        raise RuntimeError(f"the models differ between ranks: {difference}. Prepare the same model on every rank.")
    leaders, runs_by_rank = zip(*job.gather((members[0], [split.runs for _, split in holders])), strict=True)
    for slot, ((module, split), runs) in enumerate(zip(holders, zip(*runs_by_rank, strict=True), strict=True)):
        split.is_first = leaders[runs.index(split.runs)] == members[0]
        split.largest = max((tuple(sum(n for _, n in dim) for dim in each) for each in set(runs)), key=math.prod)
        spread = _spread_of(specs[slot].name, module, split, members, [runs[rank] for rank in members])
        specs[slot] = replace(specs[slot], split=split, spread=spread)
    return specs


class SameLayouts(_hooks.Feature):
    """Gives all data-parallel groups one stage and size of buckets. It comes after the features that choose those."""

    def draft(self, draft: Draft) -> None:
        job = ranks_of(None, draft.ranks.device)
        stage, bucket_mb = job.gather((draft.config.zero_stage, draft.config.bucket_mb))[0]
        # Plain gradients would give torch's clipping the norm of a part. Stage 1 with one shard is stage 0 otherwise.
        draft.config = replace(draft.config, zero_stage=max(stage, 1), bucket_mb=bucket_mb)
        draft.shards = draft.shards if stage else 1
        draft.groups = groups_of(draft.ranks, draft.shards)

    def review(self, state: ModelState, optimizers: list[Optimizer]) -> None:
        refuse_owners({each: needs_of[each] for each in optimizers if each in needs_of})
        if not state.prepared:
            for spread in sorted({bucket.spread for bucket in state.layout.buckets}):
                state.groups[spread] = groups_of(state.ranks, state.layout.shards, spread)
            state.job = ranks_of(None, state.device)
            state.gradients = WholeNorms(state)
            state.broadcast_copies(range(len(state.params)))
        for each in optimizers:
            each.register_state_dict_pre_hook(_refuse_dcp)


def refuse_owners(needs: dict[Optimizer, Any]) -> None:
    for each in (each for each, need in needs.items() if need.whole):
        raise ValueError(
            f"{type(each).__name__} needs whole tensors, each on one owner, which a model with DTensor parameters "
            "can't give it. Use one such as AdamW, or pass elementwise=True if it is that."
        )


def _refuse_dcp(_: Optimizer) -> None:
    if _hooks.saver():
        raise RuntimeError(local.NO_DCP)


def _job_of(ranks: Ranks, splits: list[Split]) -> Ranks:
    """The world, which the model's meshes must make up with the data-parallel one. Collective."""
    meshes = {id(split.mesh): split.mesh for split in splits if split.mesh}.values()
    own = {dist.get_rank(), *(rank for mesh in meshes for rank in mesh.mesh.flatten().tolist())}
    if (count := len(set().union(*ranks.gather(own)))) < dist.get_world_size() and not ranks.is_fake:
        raise ValueError(
            f"mesh= and the parameters' own meshes span {count} of the {dist.get_world_size()} ranks. They must span "
            "all: pipeline parallelism is not supported. Put every other dimension into mesh=."
        )
    return ranks_of(None, ranks.device)


def _spread_of(name: str, module: nn.Module | None, split: Split, members: list[int], parts: list[Any]) -> int:
    """How many different parts of a parameter the data-parallel `members` hold."""
    for dim, placement in enumerate(split.placements):
        is_crossed = len({*members} & {*dist.get_process_group_ranks(split.mesh.get_group(dim))}) > 1
        if is_crossed and (placement.is_replicate() or isinstance(module, nn.Linear | nn.Embedding)):
            raise ValueError(
                f"{name} is tensor-parallel over ranks that mesh= says get different batches. Leave that dimension "
                "out of mesh=. Only experts, which take other ranks' tokens, may be split along it."
            )
    spread = len({*members} & {*split.mesh.mesh.flatten().tolist()}) if split.mesh else 1
    if parts != parts[:spread] * (len(parts) // spread):
        raise ValueError(f"neighbouring ranks hold the same part of {name}. Make its dimension the mesh's last one.")
    return spread


class WholeNorms(Gradients):
    """Takes norms over the whole model, in which one rank counts each element."""

    highest_order = math.inf

    def __init__(self, state: ModelState) -> None:
        super().__init__(state.shard, state.job, state.config, state.device)
        rank, shards, specs = state.ranks.rank, state.layout.shards, [slot.spec for slot in state.layout.slots]
        self._counts = [spec.split.is_first and rank < max(shards, spec.spread) for spec in specs]

    def _counted(self, shards: list[Tensor]) -> list[Tensor]:
        parts = (self.runtime.wait_grad(slot) for slot, counts in enumerate(self._counts) if counts)
        return [part for part in parts if part.numel()]

    def norm(self, slot: int, order: float) -> Tensor:
        key = self.runtime.backwards, order
        if key not in self.norms:
            self._ranks.meet(f"the norm of {self._layout.slots[slot].name}.grad")
            parts, zero = map(self.runtime.wait_grad, range(len(self._counts))), torch.zeros(1, device=self._device)
            own = [part if counts and len(part) else zero for part, counts in zip(parts, self._counts, strict=True)]
            norms = kernels.norms(own, order).double()
            if order == math.inf:
                dist.all_reduce(norms, dist.ReduceOp.MAX)
            self.norms = {key: norms if order == math.inf else self._total(norms**order) ** (1 / order)}
        return self.norms[key][slot].clone()
