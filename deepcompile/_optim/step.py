"""Runs the user's optimizer on this rank's shards.

Outside step() the optimizer holds the model's own parameters, so schedulers, zero_grad() and GradScaler
see what they expect.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Protocol

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._base import observed
from .._model import debug
from .._model.sharded.storage import AbsentStorage
from .._model.state import ModelState
from .._model.weights import with_edits
from .copies import as_one_step, states_of
from .fused_adam import FusedAdam, has_kernel, is_plain_adam
from .offload import Offload
from .probe import KNOWN, needs_closure, with_own_kernels
from .state import OptimizerState, Work
from .watch import NotElementwise, Watch, mark, refusal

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
    def __init__(self, optimizer: Optimizer, state: ModelState, planner: Replanner) -> None:
        super().__init__(optimizer, state, planner.offload)
        self._planner = planner
        self.adam = FusedAdam(self)
        self._pieces: dict[int, Tensor] = {}  # by slot; the same objects each step, as keys of the optimizer's own
        self._placeholders: dict[int, Tensor] = {}  # by slot; empty, to keep the others' positions in their group
        self._watch: Watch | None = None
        self.is_known = type(optimizer) in KNOWN  # so its code needs no watching
        self.keeps_places = not self.is_known  # unknown code may pair the parameters with a list of its own
        self.is_holding = False
        self.shows_settings = False

    @functools.cached_property
    def needs_closure(self) -> bool:
        return not self.is_known and needs_closure(self.optimizer, self.state.device)

    @torch.no_grad()
    def step(self, own_step: Callable[[], object], purpose: str) -> None:
        state, runtime = self.state, self.state.runtime
        if self._watch:  # a method of the optimizer's has called step()
            self._watch.paused = True
        if state.gradients.flush(purpose, not observed.recording() and self._planner.wants_replan()):
            self._planner.replan()
        state.weights.refuse_inside_gathered("optimizer.step()")
        state.weights.reclaim()
        runtime.note("step")
        if state.steps == 0:
            torch.cuda.empty_cache()  # or new state would pin the large blocks that backward has freed
        work = self._find_work()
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

    @torch.no_grad()
    def move_weights(self, method: Callable[[], object], name: str) -> None:
        """Runs a method other than step() on the shards. Collective above stage 0."""
        if self.state.config.shards_state:
            self.state.ranks.meet(f"optimizer.{name}()")
        self.state.weights.refuse_inside_gathered(f"optimizer.{name}()")
        self.state.weights.reclaim()
        self._update_with_own_code(self._find_work(), method, name, by_bucket=False)

    def may_have_state(self, slot: int) -> bool:
        return bool(self.optimizer.state.get(self.state.params[slot]))

    def has_state(self) -> bool:
        return any(any(entries.values()) for entries in states_of(self.optimizer))

    @contextlib.contextmanager
    def showing_settings(self) -> Iterator[None]:
        """Inside, state_dict() is not refused. The caller has put the state aside."""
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
            wanted = [
                has_grad or state.params[slot].requires_grad or self.may_have_state(slot)
                for slot, has_grad in enumerate(wanted)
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
        state, optimizer = self.state, self.optimizer
        watched = state.config.shards_state and not self.is_known
        has_grads = state.runtime.has_grads() if name == "step" else [False] * len(state.params)
        pieces: dict[int, Tensor] = {}
        parts: dict[int, Tensor] = {}
        grads: dict[int, Tensor] = {}
        backups: list[tuple[Tensor, Tensor]] = []
        for bucket, slots in work.items():
            shard = state.weights.shard(bucket)
            if bucket in state.weights.masters:
                shard = state.weights.masters[bucket].copy_(with_edits(state.weights.masters[bucket], shard))
            if watched:
                backups.append((shard, shard.clone()))
            if any(has_grads[slot] for slot, _ in slots):
                grads[bucket] = state.runtime.bucket(bucket).reduced.to(shard.dtype)
            for slot, group in slots:
                parts[slot] = self.piece(slot, shard)
                pieces[slot] = self._stand_in(self._pieces, slot, parts[slot])
                pieces[slot].grad = self.piece(slot, grads[bucket]) if has_grads[slot] else None
                entry = optimizer.state.get(state.params[slot], {})
                if "step" in entry and any(optimizer.param_groups[group].get(flag) for flag in ("fused", "capturable")):
                    entry["step"] = entry["step"].to(state.device)
        try:
            with self.watching(name, pieces) if watched else contextlib.nullcontext(), self.holding(pieces):
                method()
        except Exception:
            for shard, backup in backups:  # a refusal may come halfway through the parameters
                shard.copy_(backup)
            raise
        if not self.is_known:
            self._keep_edits_of_grads({slot: piece.grad for slot, piece in pieces.items() if has_grads[slot]}, grads)
        for slot, part in parts.items():
            piece = pieces[slot]
            if piece.data_ptr() != part.data_ptr():  # the optimizer has assigned to .data
                part.copy_(piece)
            piece.grad, piece.data = None, part.new_empty(0)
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

    def _stand_in(self, made: dict[int, Tensor], slot: int, values: Tensor) -> Tensor:
        """What the optimizer gets in place of a parameter, with the attributes that the user gave that."""
        if slot not in made:
            made[slot] = values.new_empty(0).requires_grad_(values.is_floating_point() or values.is_complex())
        piece = made[slot]
        attributes = vars(self.state.params[slot]).items()
        vars(piece).update((each for each in attributes if not isinstance(each[1], AbsentStorage)), _is_param=True)
        piece.data = values
        return piece

    @contextlib.contextmanager
    def watching(self, method: str, pieces: dict[int, Tensor] | None = None) -> Iterator[None]:
        """Inside, the optimizer's code is refused at the first call that is not elementwise on its parts."""
        state, optimizer = self.state, self.optimizer
        for slot, place in enumerate(state.layout.slots):
            entry = optimizer.state.get(state.params[slot], {})
            parts = [
                value
                for key, value in entry.items()
                # A part of one element can't be told from a counter.
                if isinstance(value, Tensor) and value.numel() != 1 and self.is_per_weight(slot, key, value)
            ]
            if pieces and slot in pieces:
                parts += [each for each in (pieces[slot], pieces[slot].grad) if each is not None]
            for part in parts:
                mark(part, place.name, place.spec.size)
        outer, uncut = self._watch, state.layout.shards == 1 and not state.config.offload_optimizer
        self._watch = Watch(optimizer in with_own_kernels, uncut)
        try:
            with self._watch.running():
                yield
        except NotElementwise as error:
            raise RuntimeError(refusal(f"{type(optimizer).__name__}.{method}()", error.couples, error)) from error
        finally:
            self._watch = outer

    @contextlib.contextmanager
    def holding(self, pieces: dict[int, Tensor]) -> Iterator[None]:
        """Inside, the parameter groups hold these tensors, by slot, in place of their parameters."""
        optimizer, state = self.optimizer, self.state
        keys = ("params",) if self.keeps_places else ("params", "param_names")
        originals = [{key: group[key] for key in keys if key in group} for group in optimizer.param_groups]
        for group in optimizer.param_groups:
            slots = [state.slot_of[id(param)] for param in group["params"]]
            group["params"] = [
                pieces[slot] if slot in pieces else self._placeholder(slot)
                for slot in slots
                if slot in pieces or self.keeps_places
            ]
            if "param_names" in group and not self.keeps_places:
                group["param_names"] = list(itertools.compress(group["param_names"], map(pieces.__contains__, slots)))
        for entries, (slot, piece) in itertools.product(states_of(optimizer), pieces.items()):
            if state.params[slot] in entries:
                entries[piece] = entries.pop(state.params[slot])
        self.is_holding = True
        try:
            yield
        finally:
            self.is_holding = False
            for group, original in zip(optimizer.param_groups, originals, strict=True):
                group.update(original)
            for entries in states_of(optimizer):
                for slot, piece in pieces.items():
                    if piece in entries:
                        entries[state.params[slot]] = entries.pop(piece)
                for placeholder in self._placeholders.values():
                    entries.pop(placeholder, None)

    def _placeholder(self, slot: int) -> Tensor:
        dtype = self.state.layout.buckets[self.state.layout.slots[slot].bucket].master_dtype
        if slot not in self._placeholders:
            self._stand_in(self._placeholders, slot, torch.empty(0, dtype=dtype, device=self.state.device))
        return self._placeholders[slot].requires_grad_(self.state.params[slot].requires_grad)
