"""Runs the user's optimizer on this rank's shards.

Outside step() the optimizer holds the model's own parameters, so schedulers, zero_grad() and GradScaler
see what they expect.
"""

import contextlib
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .. import _compat
from .._state import ModelState, adopt_edits, step_purpose
from .fused_adam import FusedAdam, has_kernel, is_plain_adam
from .probe import unhooked_step
from .state import OptimizerState, Work


class ShardOptimizer(OptimizerState):
    def __init__(self, optimizer: Optimizer, state: ModelState) -> None:
        super().__init__(optimizer, state)
        self._adam = FusedAdam(self)
        self._pieces: dict[int, Tensor] = {}  # by slot; the same objects each step, as a wrapped optimizer's keys
        state.optimizers.add(self)
        self._take_over(optimizer)

    def _take_over(self, optimizer: Any) -> None:
        optimizer._deepcompile = self
        optimizer._step_supports_amp_scaling = False  # GradScaler then unscales and skips by itself
        step: Any = Optimizer.profile_hook_step(_step)
        if hasattr(optimizer.step, "_wrapped_by_lr_sched"):
            step._wrapped_by_lr_sched = True
        optimizer.step = types.MethodType(torch.compiler.disable(step), optimizer)
        optimizer.zero_grad = types.MethodType(_zero_grad, optimizer)
        if self.state.config.zero_stage > 0:
            optimizer.register_state_dict_pre_hook(_refuse_state_dict)
            optimizer.register_load_state_dict_pre_hook(_refuse_state_dict)
        elif self.state.masters:
            optimizer.load_state_dict = types.MethodType(_load_state_dict, optimizer)

    @torch.no_grad()
    def step(self) -> None:
        state, runtime = self.state, self.state.runtime
        assert state.planner
        if state.settle(step_purpose(self.optimizer), state.planner.wants_replan()):
            state.planner.replan()
        state.refuse_inside_gathered("optimizer.step()")
        state.reclaim_weights()
        runtime.note("step", -1)
        work = self._find_work()
        for bucket in work:
            state.ensure_master(bucket)
        is_adam = is_plain_adam(self.optimizer)
        fused = is_adam and all(has_kernel(state.layout.buckets[bucket], state.device) for bucket in work)
        if not fused:
            runtime.apply_scale()
        resident = {bucket: slots for bucket, slots in work.items() if bucket not in self.offload.buckets}
        # Each bucket's all-gather starts while the next is updated, but an unknown step is called once for all.
        for batch in [{bucket: slots} for bucket, slots in resident.items()] if is_adam else [resident]:
            self._update(batch, fused)
        self._update_offloaded({bucket: slots for bucket, slots in work.items() if bucket not in resident}, fused)
        for bucket in work:
            runtime.wait_allgather(bucket)
        updated = [slot for slots in work.values() for slot, _ in slots]
        # Autograd can then tell that a graph from before the step is out of date.
        torch.autograd.graph.increment_version(
            [tensors[slot] for tensors in (state.params, state.handles) for slot in updated]
        )
        state.grad_norms.clear()
        state.steps += 1
        runtime.note("step done", -1)
        if state.config.debug:
            state.check_replicas()

    def _find_work(self) -> dict[int, Work]:
        state, groups = self.state, {}
        for number, group in enumerate(self.optimizer.param_groups):
            for param in group["params"]:
                if id(param) not in state.slot_of:
                    raise RuntimeError(
                        f"parameter group {number} holds a parameter of shape {tuple(param.shape)} that was not the "
                        "model's at prepare(). Add it to the model before that call."
                    )
                groups[state.slot_of[id(param)]] = number
        has_grads = state.runtime.has_grads()
        work = {
            index: [(slot, groups[slot]) for slot in bucket.slots if has_grads[slot] and slot in groups]
            for index, bucket in reversed(list(enumerate(state.layout.buckets)))
        }
        return {bucket: slots for bucket, slots in work.items() if slots}

    def _update(self, work: dict[int, Work], fused: bool) -> None:
        if fused:
            for bucket, slots in work.items():
                self._adam.update(bucket, slots)
        else:
            self._run_stock_step(work)
        for bucket in work:
            self.state.runtime.publish(bucket)

    def _update_offloaded(self, work: dict[int, Work], fused: bool) -> None:
        order = list(work)
        homes = {bucket: self.joined(bucket) for bucket in order}
        arriving = self.offload.fetch(homes[order[0]]) if order else None
        for position, bucket in enumerate(order):
            assert arriving
            self.rebind(bucket, self.offload.arrive(arriving))
            arriving = self.offload.fetch(homes[order[position + 1]]) if order[position + 1 :] else None
            self._update({bucket: work[bucket]}, fused)
            staged, home = self.joined(bucket, self.state.device), homes[bucket]
            home |= {key: self.offload.place(flat, bucket) for key, flat in staged.items() if key not in home}
            self.offload.send_home(staged, home)
            self.rebind(bucket, home)
        self.offload.finish_step()

    def _run_stock_step(self, work: dict[int, Work]) -> None:
        state, optimizer = self.state, self.optimizer
        pieces: list[dict[int, Tensor]] = [{} for _ in optimizer.param_groups]
        homes: dict[int, Tensor] = {}
        for bucket, slots in work.items():
            shard = state.weight_shard(bucket)
            if bucket in state.masters:
                shard = state.masters[bucket].copy_(adopt_edits(state.masters[bucket], shard))
            grads = state.runtime.bucket(bucket).reduced.to(shard.dtype)
            for slot, group in slots:
                homes[slot] = self.piece(slot, shard)
                pieces[group][slot] = self._stand_in(slot, homes[slot], self.piece(slot, grads))
                entry = optimizer.state.get(state.params[slot], {})
                if "step" in entry and any(optimizer.param_groups[group].get(flag) for flag in ("fused", "capturable")):
                    entry["step"] = entry["step"].to(state.device)
        with self.holding(pieces):
            unhooked_step(optimizer)(optimizer)
        for slot, home in homes.items():
            piece = self._pieces[slot]
            if piece.data_ptr() != home.data_ptr():  # the optimizer has assigned to .data
                home.copy_(piece)
            piece.grad, piece.data = None, home.new_empty(0)
        for bucket in work.keys() & state.masters.keys():
            state.weight_shard(bucket).copy_(state.masters[bucket])

    def _stand_in(self, slot: int, values: Tensor, grad: Tensor) -> Tensor:
        """What the optimizer gets in place of a parameter, with the attributes that the user gave that."""
        if slot not in self._pieces:
            self._pieces[slot] = values.new_empty(0).requires_grad_()
        piece = self._pieces[slot]
        vars(piece).update(vars(self.state.params[slot]), _is_param=False)
        piece.data = values
        piece.grad = grad
        return piece

    @contextlib.contextmanager
    def holding(self, pieces: list[dict[int, Tensor]]) -> Iterator[None]:
        """Inside, each parameter group holds these tensors in place of its parameters."""
        optimizer, params = self.optimizer, self.state.params
        originals = [group["params"] for group in optimizer.param_groups]
        for group, by_slot in zip(optimizer.param_groups, pieces, strict=True):
            group["params"] = list(by_slot.values())
            optimizer.state.update(
                {
                    piece: optimizer.state.pop(params[slot])
                    for slot, piece in by_slot.items()
                    if params[slot] in optimizer.state
                }
            )
        try:
            yield
        finally:
            for group, original, by_slot in zip(optimizer.param_groups, originals, pieces, strict=True):
                group["params"] = original
                optimizer.state.update(
                    {
                        params[slot]: optimizer.state.pop(piece)
                        for slot, piece in by_slot.items()
                        if piece in optimizer.state
                    }
                )


def _step(optimizer: Any, closure: Callable[[], Any] | None = None) -> Any:
    optimizer._opt_called = True  # for schedulers
    with torch.enable_grad():
        loss = closure() if closure else None
    with _compat.no_autocast():
        optimizer._deepcompile.step()
    return loss


@torch.compiler.disable
def _zero_grad(optimizer: Any, *args: Any, **kwargs: Any) -> None:
    type(optimizer).zero_grad(optimizer, *args, **kwargs)
    optimizer._deepcompile.state.runtime.notice_user_changes()  # frees the gradients now


def _load_state_dict(optimizer: Any, state_dict: dict[str, Any]) -> None:
    """Loading casts state to each parameter's dtype, so it is shown fp32 ones."""
    held = optimizer._deepcompile
    stand_ins = [
        {
            held.state.slot_of[id(param)]: param.new_empty(0, dtype=torch.promote_types(param.dtype, torch.float32))
            for param in group["params"]
        }
        for group in optimizer.param_groups
    ]
    with held.holding(stand_ins):
        type(optimizer).load_state_dict(optimizer, state_dict)


def _refuse_state_dict(optimizer: Optimizer, *_: Any) -> None:
    raise RuntimeError(
        "at stages 1 to 3 an optimizer's state_dict() would hold only this rank's parts. "
        "Use deepcompile.save() and deepcompile.load()."
    )
