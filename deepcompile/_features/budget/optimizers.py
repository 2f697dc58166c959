"""The memory model of a model with its optimizers."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..._zero.config import Config
from ..._zero.state import ModelState
from ..._zero.step.fused_adam import has_kernel, is_plain_adam
from ..._zero.step.optimizers import is_elementwise, parameters_of
from ..optimizers.choice import needs_of, owners_for
from ..optimizers.probe import Needs, probe
from .memory import MemoryModel
from .options import BudgetOptions


def memory_model(state: ModelState, options: BudgetOptions, optimizers: Sequence[Optimizer]) -> MemoryModel:
    has_kernels = all(has_kernel(bucket, state.device) for bucket in state.layout.buckets if bucket.trainable)
    model = MemoryModel(state.layout, state.config, options, {}, has_kernels, pools_buckets=state.device.type == "cpu")
    needs = {
        each: needs_of.get(each) or probe(each, state.config, state.device, state.ranks.size) for each in optimizers
    }
    return with_optimizers(model, state.params, needs)


def with_optimizers(model: MemoryModel, params: Sequence[Tensor], needs: Mapping[Optimizer, Needs]) -> MemoryModel:
    """The model with the state of these optimizers. `params` are by slot."""
    bucket_of = {id(param): slot.bucket for param, slot in zip(params, model.layout.slots, strict=True)}
    on_parts, sizes = {each: need for each, need in needs.items() if not need.whole}, dict(model.state_sizes)
    for optimizer, need in on_parts.items():
        held = {bucket_of.get(id(param)) for group in optimizer.param_groups for param in group["params"]}
        sizes |= {index: max(sizes.get(index, 0), math.ceil(need.state_size)) for index in held if index is not None}
    owners = [owners_for(each, need, model.layout, params) for each, need in needs.items() if need.whole]
    one_pass = model.one_pass_step and all(map(is_plain_adam, on_parts))
    return replace(model, state_sizes=sizes, one_pass_step=one_pass, owners=(*model.owners, *owners))


def stages_for(optimizers: Sequence[Optimizer], elementwise: bool, must_offload: bool) -> tuple[list[int], bool]:
    """The stages that zero_stage="auto" may take with these optimizers, and whether their state may be offloaded.

    Stage 1 is none of them: stage 2 with all its buckets local is the same.
    """

    def can_shard(offloads: bool) -> bool:
        try:
            for each in itertools.filterfalse(is_elementwise, optimizers):
                device = next((p.device for p in parameters_of(each) if not p.is_meta), torch.device("cpu"))
                probe(each, Config(zero_stage=3), device, 2, elementwise, offloads)
        except ValueError:
            return False
        return True

    if must_offload:
        return [2, 3], True
    may_offload = can_shard(offloads=True)
    return [0, 2, 3] if may_offload or can_shard(offloads=False) else [0], may_offload
