"""Runs the user's optimizer on this rank's shards.

Outside step() the optimizer holds the model's own parameters, so schedulers, zero_grad() and GradScaler
see what they expect.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Protocol

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._base import observed
from .._model import debug
from .._model.state import ModelState
from .._model.weights import with_edits
from .anatomy import as_one_step, family_of, known_class, states_of
from .fused_adam import FusedAdam, has_kernel, is_plain_adam
from .lending import Lender, stand_in
from .offload import Offload
from .probe import Guard, needs_closure
from .state import OptimizerState, Work

TO_ADD_PARAMETERS = (
    "Add it before that call. In mid-run, build a new model that has it, load this one's "
    "deepcompile.full_state_dict() into that, and prepare it with a new optimizer."
)
Update = Callable[[dict[int, Work]], None]  # changes the shards of these buckets


class Replanner(Protocol):
    """Chooses where the state lives, and may change that before an update."""

    offload: Offload

    def wants_replan(self) -> bool: ...
    def replan(self) -> None: ...


class ShardOptimizer(OptimizerState):
    def __init__(self, optimizer: Optimizer, state: ModelState, planner: Replanner, keeps_places: bool = True) -> None:
        self.is_known = known_class(optimizer) is not None
        self.lender = Lender(state.device, keeps_places and not self.is_known)
        self._guard = None if self.is_known else self._make_guard(optimizer, state)
        super().__init__(optimizer, state, planner.offload)
        self._planner = planner
        self.adam = FusedAdam(self)
        self.shows_settings = False

    def _make_guard(self, optimizer: Optimizer, state: ModelState) -> Guard | None:
        return Guard(optimizer, state.device, parts=True, keeps_places=True) if state.config.shards_state else None

    @functools.cached_property
    def needs_closure(self) -> bool:
        return not self.is_known and needs_closure(self.optimizer, self.state.device)

    @torch.no_grad()
    def step(self, own_step: Callable[[], object], purpose: str) -> None:
        state, runtime = self.state, self.state.runtime
        if state.gradients.flush(purpose, not observed.recording() and self._planner.wants_replan()):
            self._planner.replan()
        state.weights.refuse_inside_gathered("optimizer.step()")
        state.weights.reclaim()
        runtime.note("step")
        if state.steps == 0:
            torch.cuda.empty_cache()  # or new state would pin the large blocks that backward has freed
        work = self._find_work()
        if self._guard:
            self._refuse_on_all_ranks(self._guard.objection(self.optimizer, own_step))
        is_adam = is_plain_adam(self.optimizer)
        if is_adam and all(has_kernel(state.layout.buckets[bucket], state.device) for bucket in work):
            self._update(work, self._run_fused_adam, by_bucket=True)
        else:
            runtime.apply_scale()
            self._update_with_own_code(work, own_step, "step", by_bucket=is_adam)
        state.gradients.norms.clear()
        state.end_step()
        runtime.note("step done")
        if state.config.debug:
            debug.check_weights(state)

    def _refuse_on_all_ranks(self, objection: str | None) -> None:
        ranks = self.state.ranks
        (objecting,) = ranks.maximum([ranks.rank if objection else -1], "the trial of optimizer.step()")
        if objecting >= 0:
            name = type(self.optimizer).__name__
            cause = objection or f"{name} failed its trial on rank {objecting}, which has the cause."
            raise RuntimeError(f"{cause} This step has changed nothing.")

    @torch.no_grad()
    def move_weights(self, method: Callable[[], object], name: str) -> None:
        """Runs a method other than step() on the shards. Collective above stage 0."""
        if self.state.config.shards_state:
            self.state.ranks.meet(f"optimizer.{name}()")
        self.state.weights.refuse_inside_gathered(f"optimizer.{name}()")
        self.state.weights.reclaim()
        self._update_with_own_code(self._find_work(), method, name, by_bucket=False)

    def slots_with_state(self) -> set[int]:
        """Those that may have some on any rank."""
        items = (item for entries in states_of(self.optimizer) for item in entries.items())
        params = {id(key) for key, entry in items if isinstance(key, Tensor) and entry}
        return {self.state.slot_of[param] for param in params & self.state.slot_of.keys()}

    def has_state(self) -> bool:
        return any(any(entries.values()) for entries in states_of(self.optimizer))

    @contextlib.contextmanager
    def showing_settings(self) -> Iterator[None]:
        """Inside, state_dict() and load_state_dict() are not refused. The caller has put the state aside."""
        self.shows_settings = True
        try:
            yield
        finally:
            self.shows_settings = False

    def _find_work(self) -> dict[int, Work]:
        state, groups = self.state, {}
        for number, group in enumerate(self.optimizer.param_groups):
            for param in group["params"]:
                if id(param) not in state.slot_of:
                    raise RuntimeError(
                        f"parameter group {number} holds a parameter of shape {tuple(param.shape)} that was not the "
                        f"model's at prepare(). {TO_ADD_PARAMETERS}"
                    )
                groups[state.slot_of[id(param)]] = number
        wanted = state.runtime.has_grads()
        if not self.is_known:  # it may also move weights that have no gradient this time, as Lookahead does
            started = self.slots_with_state()
            wanted = [
                has_grad or state.params[slot].requires_grad or slot in started for slot, has_grad in enumerate(wanted)
            ]
        work = {
            index: [(slot, groups[slot]) for slot in bucket.slots if wanted[slot] and slot in groups]
            for index, bucket in reversed(list(enumerate(state.layout.buckets)))
        }
        return {bucket: slots for bucket, slots in work.items() if slots}

    def _update(self, work: dict[int, Work], update: Update, by_bucket: bool) -> None:
        """With `by_bucket`, each bucket's all-gather starts while the next is updated."""
        state = self.state

        def update_and_send(batch: dict[int, Work]) -> None:
            update(batch)
            for bucket in batch:
                state.runtime.shard_changed(bucket)

        for bucket in work:
            state.weights.ensure_master(bucket)
        resident = {bucket: slots for bucket, slots in work.items() if bucket not in self.offload.buckets}
        for batch in [{bucket: slots} for bucket, slots in resident.items()] if by_bucket else [resident]:
            if batch or not work:
                update_and_send(batch)
        self._update_offloaded({bucket: work[bucket] for bucket in work if bucket not in resident}, update_and_send)
        self._finish(work)

    def _finish(self, work: dict[int, Work]) -> None:
        state = self.state
        for bucket in work:
            state.runtime.wait_allgather(bucket)
        updated = [slot for slots in work.values() for slot, _ in slots]
        state.weights.homes.copy_out(updated)
        # Autograd can then tell that a graph from before the step is out of date.
        torch.autograd.graph.increment_version(
            [tensors[slot] for tensors in (state.params, state.handles) for slot in updated]
        )

    def _update_offloaded(self, work: dict[int, Work], update: Update) -> None:
        order = list(work)
        on_host = {bucket: self.joined(bucket) for bucket in order}
        arriving = self.offload.fetch(on_host[order[0]]) if order else None
        for position, bucket in enumerate(order):
            assert arriving
            self.rebind(bucket, self.offload.arrive(arriving))
            arriving = self.offload.fetch(on_host[order[position + 1]]) if order[position + 1 :] else None
            update({bucket: work[bucket]})
            staged, flats = self.joined(bucket, self.state.device), on_host[bucket]
            flats |= {key: self.offload.place(flat, bucket) for key, flat in staged.items() if key not in flats}
            self.offload.send_back(staged, flats)
            self.rebind(bucket, flats)
        self.offload.finish_step()

    def _run_fused_adam(self, work: dict[int, Work]) -> None:
        for bucket, slots in work.items():
            self.adam.update(bucket, slots)

    def _update_with_own_code(
        self, work: dict[int, Work], method: Callable[[], object], name: str, by_bucket: bool
    ) -> None:
        with as_one_step(self.optimizer) as rewind:

            def update(batch: dict[int, Work]) -> None:
                rewind()
                self._run_own_code(batch, method, name)

            self._update(work, update, by_bucket)

    def _run_own_code(self, work: dict[int, Work], method: Callable[[], object], name: str) -> None:
        state = self.state
        has_grads = state.runtime.has_grads() if name == "step" else [False] * len(state.params)
        pieces: dict[int, Tensor] = {}
        parts: dict[int, Tensor] = {}
        grads: dict[int, Tensor] = {}
        for bucket, slots in work.items():
            shard = state.weights.shard(bucket)
            if bucket in state.weights.masters:
                shard = state.weights.masters[bucket].copy_(with_edits(state.weights.masters[bucket], shard))
            if any(has_grads[slot] for slot, _ in slots):
                grads[bucket] = state.runtime.bucket(bucket).reduced.to(shard.dtype)
            for slot, _ in slots:
                parts[slot] = self.piece(slot, shard)
                grad = self.piece(slot, grads[bucket]) if has_grads[slot] else None
                pieces[slot] = stand_in(state.params[slot], parts[slot], grad)
        self._call(method, pieces)
        if not self.is_known:
            self._keep_edits_of_grads({slot: piece.grad for slot, piece in pieces.items() if has_grads[slot]}, grads)
        for slot, part in parts.items():
            piece = pieces[slot]
            if piece.data_ptr() != part.data_ptr():  # the optimizer has assigned to .data
                part.copy_(piece)
        for bucket in work.keys() & state.weights.masters.keys():
            state.weights.shard(bucket).copy_(state.weights.masters[bucket])

    def _keep_edits_of_grads(self, left: dict[int, Tensor | None], shown: dict[int, Tensor]) -> None:
        """A step may clear its gradients itself. `left` is by slot, and `shown` has the shards that it was given."""
        state = self.state
        for slot, grad in left.items():
            if grad is None:
                state.params[slot].grad = None
            elif grad.data_ptr() != (part := self.piece(slot, shown[state.layout.slots[slot].bucket])).data_ptr():
                part.copy_(grad)
        for bucket, shard in shown.items():
            state.runtime.bucket(bucket).reduced.copy_(shard)  # does nothing unless the dtypes differ

    def _call(self, method: Callable[[], object], stand_ins: dict[int, Tensor]) -> None:
        """Runs the optimizer's own code, while its parameters have the values of these tensors, by slot."""
        optimizer, state = self.optimizer, self.state
        lent: dict[Tensor, Tensor] = {state.params[slot]: tensor for slot, tensor in stand_ins.items()}
        with self.lender.lending(optimizer, lent, blanks=not self.is_known):
            for member in [optimizer] if self.is_known else family_of(optimizer):
                for group in (group for group in member.param_groups if group.get("fused") or group.get("capturable")):
                    for entry in filter(None, map(member.state.get, group["params"])):
                        if isinstance(entry.get("step"), Tensor) and entry["step"].device != state.device:
                            entry["step"] = entry["step"].to(state.device)
            method()
