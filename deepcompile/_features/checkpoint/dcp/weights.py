"""A model's side of torch's get_state_dict() and set_state_dict(): this rank's parts, at master precision."""

import dataclasses
from typing import Any

import torch
from torch import Tensor, nn

from ...._torch import dcp_callers
from ...._zero.registry import state_of
from ...._zero.sharded.param import ShardedParam
from ...._zero.sharded.tensor import ShardedTensor
from ...._zero.state import ModelState
from ...._zero.weights import with_edits
from .ranges import Block, FlatRange, range_of
from .tensor import RangeTensor, aten


@dataclasses.dataclass
class LiveWeight(FlatRange):
    """A parameter's part, which follows its training as a state_dict() does. `values` has only the length and dtype."""

    state: ModelState
    slot: int

    def _master(self) -> Tensor:
        return self.state.weights.master(self.state.layout.slots[self.slot].bucket)[self.state.shard.parts[self.slot]]

    def current(self) -> FlatRange:
        """The master itself, or a copy if the weight has been edited since the last step."""
        state, master = self.state, self._master()
        if state.config.shards_weights:
            weights = state.weights.part(self.slot)
        else:
            weights = state.shard.of_param(self.slot, state.params[self.slot].detach())
        on_device = master.to(weights.device)
        is_intact = weights.dtype == master.dtype or on_device.to(weights.dtype).equal(weights)
        return self.holding(master if is_intact else with_edits(on_device, weights))

    def targets(self) -> list[Block]:
        """The master and the 16-bit weight, which is whole below stage 3. So a load needs no exchange afterwards."""
        state, master, param = self.state, self._master(), self.state.params[self.slot]
        if not state.config.shards_weights:
            return [*self.holding(master).blocks(), (torch.Size([0] * param.dim()), param.detach())]
        state.weights.refuse_inside_gathered("dcp.load()")
        state.runtime.shard_changed(state.layout.slots[self.slot].bucket)  # drops a gathered copy
        torch.autograd.graph.increment_version([param, state.handles[self.slot]])
        weights = state.weights.part(self.slot)
        parts = [master] if weights.dtype == master.dtype else [master, weights]
        return [block for part in parts for block in self.holding(part).blocks()]

    def is_view_of(self, tensor: Tensor) -> bool:
        return tensor is self.state.params[self.slot]

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Gives a stager the values, and not the model, to copy."""
        return FlatRange, (self.current().values, self.start, self.shape, self.order)


def as_tensor(state: ModelState, slot: int, held: FlatRange) -> Tensor:
    """This rank's range of a slot's weight or state, as dcp takes it."""

    def gather(own: FlatRange) -> Tensor:
        spec = state.layout.slots[slot].spec
        with torch.inference_mode(False):  # the runtime writes to it outside that mode
            flat = torch.zeros(spec.numel, dtype=own.values.dtype, device=state.device)
        flat[state.shard.in_params[slot]] = own.current().values
        if state.layout.shards > 1 and spec.numel:
            state.ranks.meet(f"a read of {spec.name} from a state dict")
            state.in_replica.sum(flat.view(torch.uint8), spec.name)  # exact: one rank has each byte
        return flat.as_strided(spec.size, spec.stride)

    # A tensor without elements has no block, and would be missing from the files.
    return RangeTensor.of(held, state.layout.shards, gather, state.device) if held.shape.numel() else gather(held)


def as_asked(state: ModelState, tensor: Tensor) -> Tensor:
    """The whole tensor if the options say full_state_dict, which torch heeds only for its own sharded tensors."""
    options = dcp_callers.state_dict_options()
    if not (isinstance(tensor, RangeTensor) and options and options.full_state_dict):
        return tensor
    whole = tensor.make_whole(tensor.held).contiguous()  # broadcast_from_rank0 sends memory without its strides
    if not options.cpu_offload:
        return whole
    is_dropped = torch.distributed.is_initialized() and torch.distributed.get_rank()  # torch keeps only rank 0's
    return tensor if is_dropped else whole.cpu()


def show_masters(module: nn.Module, entries: dict[str, Any], prefix: str) -> None:
    """Replaces the entries of the module's own parameters, where they are sharded or rounded."""
    for name, param in module.named_parameters(recurse=False, remove_duplicate=False):
        if not (state := state_of(param)) or not state.prepared or not _is_alias(entries.get(prefix + name), param):
            continue
        slot = state.slot_of[id(param)]
        bucket = state.layout.slots[slot].bucket
        if param.requires_grad:
            state.weights.ensure_master(bucket)
        if state.config.shards_weights or state.weights.has_master(bucket):
            outline = range_of(state, slot, dtype=state.weights.master(bucket).dtype)
            live = LiveWeight(**vars(outline), state=state, slot=slot)
            entries[prefix + name] = as_asked(state, as_tensor(state, slot, live))


def _is_alias(entry: Any, param: Tensor) -> bool:
    """Whether the entry is param.detach(). With keep_vars, inside gathered() or after a hook it is something else."""
    if entry is param or not isinstance(entry, Tensor):
        return False
    if isinstance(param, ShardedParam):
        return isinstance(entry, ShardedParam) and entry.handle is param.handle and entry.geometry == param.geometry
    return type(entry) is Tensor and entry.is_set_to(param) and entry.dtype == param.dtype


def run_without_whole(param: ShardedParam, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Spares a stage-3 parameter the copy into itself in set_state_dict(), and the whole gradient of a dummy step."""
    if op is aten.copy_.default and isinstance(args[1], RangeTensor) and args[1].held.is_view_of(param):
        return param
    if op is aten.zeros_like.default and "_init_optim_state" in dcp_callers.dcp_calls():
        return param.new_zeros((), dtype=kwargs.get("dtype")).expand(param.shape)
    return ShardedTensor.run_without_gather(param, op, args, kwargs)
