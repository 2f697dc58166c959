"""The step: updates this rank's shard of each bucket, and sends the new weights on.

Outside step() the optimizer holds the model's own parameters, so schedulers, zero_grad() and GradScaler see what they
expect. Inside, each parameter is lent this rank's flat *part* of its master weight and of its reduced gradient.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.optim import Optimizer

from .. import debug
from ..state import ModelState
from ..weights import with_edits
from .fused_adam import FusedAdam, has_kernel, is_plain_adam
from .lending import lending, showing_only, stand_in
from .state import OptimizerState, Work

TO_ADD_PARAMETERS = (
    "Add it before that call. In mid-run, build a new model that has it, load this one's "
    "deepcompile.full_state_dict() into that, and prepare it with a new optimizer."
)
Method = Callable[[], object]  # the optimizer's own code


class ShardOptimizer(OptimizerState):
    """Steps one of torch's elementwise optimizers on shards. methods.py makes the user's step() call this one."""

    def __init__(self, optimizer: Optimizer, state: ModelState) -> None:
        super().__init__(optimizer, state)
        self.adam = FusedAdam(self)

    @torch.no_grad()
    def step(self, own_step: Method, purpose: str) -> None:
        """Updates the weights. Collective: the ranks raise unless all come with the same `purpose`."""
        state = self.state
        state.begin_step(purpose)  # from here on, every bucket's `reduced` is this rank's shard of the average
        state.weights.refuse_inside_gathered("optimizer.step()")
        state.weights.reclaim()  # in case the user has assigned to a parameter's .data
        state.runtime.note("step")  # for the timeline of explain()
        if state.steps == 0:
            torch.cuda.empty_cache()  # or new state would pin the large blocks that backward has freed
        self.update(self.find_work(state.runtime.has_grads()), own_step)
        state.end_step()
        state.runtime.note("step done")
        if state.config.debug:
            debug.check_weights(state)

    def find_work(self, wanted: list[bool]) -> Work:
        """The wanted slots that this optimizer holds, by bucket, in the order in which forward will need them."""
        state, group_of = self.state, {}
        for number, group in enumerate(self.optimizer.param_groups):
            for param in group["params"]:
                if id(param) not in state.slot_of:
                    raise RuntimeError(
                        f"parameter group {number} holds a parameter of shape {tuple(param.shape)} that was not the "
                        f"model's at prepare(). {TO_ADD_PARAMETERS}"
                    )
                group_of[state.slot_of[id(param)]] = number
        work = {
            index: [(slot, group_of[slot]) for slot in bucket.slots if wanted[slot] and slot in group_of]
            for index, bucket in reversed(list(enumerate(state.layout.buckets)))
        }
        return {bucket: slots for bucket, slots in work.items() if slots}

    def update(self, work: Work, own_step: Method) -> None:
        """Runs our one-pass kernel in place of Adam's step, and any other optimizer's own code."""
        state, is_adam = self.state, is_plain_adam(self.optimizer)
        if is_adam and all(has_kernel(state.layout.buckets[bucket], state.device) for bucket in work):
            self.update_in_batches(work, self.adam.update, by_bucket=True)
        else:
            state.runtime.apply_scale()  # the factor that clipping has left; the kernel applies it by itself
            self.update_in_batches(work, lambda batch: self.run_on_parts(batch, own_step), by_bucket=is_adam)

    def update_in_batches(self, work: Work, update: Callable[[Work], object], by_bucket: bool) -> None:
        """Calls `update` on all buckets at once, or on each in turn so that one travels while the next is updated."""
        state = self.state
        for bucket in work:
            state.weights.ensure_master(bucket)
        for batch in state.weights.placement.batches(self, work, by_bucket):
            update(batch)
            for bucket in batch:
                state.runtime.shard_changed(bucket)  # stages 1 and 2 start its all-gather here
                if bucket in state.gathers_early:  # stage 3 otherwise gathers when a forward needs it
                    state.runtime.gather_if_resident(bucket)
        self.finish(work)

    def finish(self, work: Work) -> None:
        """Makes every later read of a weight see its new value. Stages 1 and 2 wait for their all-gathers here."""
        state = self.state
        for bucket in () if state.config.shards_weights else work:
            state.runtime.wait_allgather(bucket)
        updated = [slot for slots in work.values() for slot, _ in slots]
        state.weights.homes.copy_out(updated)
        changed = [each[slot] for each in (state.params, state.handles) for slot in updated]
        torch.autograd.graph.increment_version(changed)  # so autograd can tell that an earlier graph is out of date

    def run_on_parts(self, work: Work, method: Method, with_grads: bool = True) -> None:
        """Runs the optimizer's own code on this rank's parts of the masters, and rounds them into the weights."""
        state, masters = self.state, self.state.weights.masters
        has_grads = [with_grads and each for each in state.runtime.has_grads()]
        stand_ins: dict[int, Tensor] = {}
        for bucket, slots in work.items():
            shard, grads = state.weights.shard(bucket), None
            if bucket in masters:
                shard = masters[bucket].copy_(with_edits(masters[bucket], shard))
            if any(has_grads[slot] for slot, _ in slots):
                grads = state.runtime.bucket(bucket).reduced.to(shard.dtype)
            for slot, _ in slots:
                grad = self.piece(slot, grads) if grads is not None and has_grads[slot] else None
                stand_ins[slot] = stand_in(state.params[slot], self.piece(slot, shard), grad)
        self.call(method, stand_ins)
        for bucket in work.keys() & masters.keys():
            state.weights.shard(bucket).copy_(masters[bucket])

    def call(self, method: Method, stand_ins: dict[int, Tensor]) -> None:
        """Calls the method while the optimizer holds only these slots' parameters, with their stand-ins' values."""
        lent: dict[Tensor, Tensor] = {self.state.params[slot]: tensor for slot, tensor in stand_ins.items()}
        with showing_only(self.optimizer, lent), lending(lent):
            self.move_step_counts(self.optimizer)
            method()
