"""Steps an optimizer that the core doesn't know on flat parts, or at stage 0 on the tensors themselves."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ... import _hooks
from ..._torch import compat
from ..._zero import kernels
from ..._zero.runtime import refuse_cuda_graph
from ..._zero.state import ModelState
from ..._zero.step.lending import is_lent
from ..._zero.step.optimizers import family_of, tables_of
from ..._zero.step.state import Work
from ..._zero.step.update import Method, ShardOptimizer
from .anatomy import add_hook_tables, as_one_step, known_class
from .lender import Lender
from .probe import Guard, Needs, made_state, refusal_of_closure


class CustomOptimizer(ShardOptimizer):
    """Steps unknown code, which may count its calls, edit gradients, and move weights that have none."""

    def __init__(self, optimizer: Optimizer, state: ModelState, needs: Needs | None) -> None:
        self.is_known, self._guard = known_class(optimizer) is not None, None
        self.lender = Lender(state.device, not self.is_known and (not needs or needs.keeps_places))
        # A lone owner that gets everything in one call does as eager does.
        if needs and not self.is_known and not (needs.at_once and needs.whole and state.layout.shards == 1):
            self._guard = Guard(optimizer, state.device, needs)
        add_hook_tables(optimizer)
        super().__init__(optimizer, state)

    def more_methods(self) -> dict[str, Callable[..., Any]]:
        methods = dict(inspect.getmembers_static(type(self.optimizer), inspect.isfunction))
        runs_on_parts = self.state.config.shards_state or self.state.weights.masters
        return {name: _on_parts(methods[name], name) for name in ("train", "eval") if name in methods and runs_on_parts}

    def check_closure(self) -> None:
        if self._closure_refusal:
            raise RuntimeError(self._closure_refusal)

    @functools.cached_property
    def _closure_refusal(self) -> str | None:
        return None if self.is_known else refusal_of_closure(self.optimizer, self.state.device)

    def dtype_for(self, slot: int, key: str, value: Tensor) -> torch.dtype:
        """The dtype for state that was made for other weights: the masters', unless the optimizer chose its own."""
        usual = super().dtype_for(slot, key, value)
        if value.dtype in (usual, torch.float32):
            return usual
        return value.dtype if any(each[:2] == (key, value.dtype) for each in self._made_state) else usual

    def is_counter(self, key: str) -> bool:
        return key == "step" or any(each[::2] == (key, True) for each in self._made_state)

    @functools.cached_property
    def _made_state(self) -> set[tuple[str, torch.dtype, bool]]:
        return made_state(self.optimizer, self.state.device)

    def slots_with_state(self) -> set[int]:
        """The slots that may have state on any rank."""
        items = (item for entries in tables_of(self.optimizer) for item in entries.items())
        params = {id(key) for key, entry in items if isinstance(key, Tensor) and entry}
        return {self.state.slot_of[param] for param in params & self.state.slot_of.keys()}

    def find_work(self, wanted: list[bool]) -> Work:
        if not self.is_known:  # it may also move weights that have no gradient this time, as Lookahead does
            params, started = self.state.params, self.slots_with_state()
            wanted = [each or params[slot].requires_grad or slot in started for slot, each in enumerate(wanted)]
        return super().find_work(wanted)

    def update(self, work: Work, own_step: Method) -> None:
        if self._guard:
            ranks, objection = self.state.ranks, self._guard.objection(self.optimizer, own_step)
            (rank,) = ranks.maximum([ranks.rank if objection else -1], "the trial of optimizer.step()")
            if rank >= 0:
                elsewhere = f"{type(self.optimizer).__name__} failed its trial on rank {rank}, which has the cause."
                raise RuntimeError(f"{objection or elsewhere} This step has changed nothing.")
        self.state.runtime.apply_scale()
        self.run_own_code(work, own_step, "step")

    @torch.no_grad()
    def move_weights(self, method: Method, name: str) -> None:
        """Runs a method other than step() on the shards. Collective above stage 0."""
        if self.state.config.shards_state:
            self.state.ranks.meet(f"optimizer.{name}()")
        self.state.weights.refuse_inside_gathered(f"optimizer.{name}()")
        self.state.weights.reclaim()
        self.run_own_code(self.find_work(self.state.runtime.has_grads()), method, name)

    def run_own_code(self, work: Work, method: Method, name: str) -> None:
        with as_one_step(self.optimizer) as rewind:

            def update(batch: Work) -> None:
                rewind()
                self.run_on_parts(batch, method, with_grads=name == "step")

            self.update_in_batches(work, update, by_bucket=False)

    def call(self, method: Method, stand_ins: dict[int, Tensor]) -> None:
        """Calls the method on the stand-ins, and keeps what it has done to their gradients too."""
        state, grads = self.state, {slot: each.grad.data for slot, each in stand_ins.items() if each.grad is not None}
        for slot in self.call_in_place(method, stand_ins):
            state.params[slot].grad = None
            del grads[slot]
        for slot, grad in grads.items() if not self.is_known else ():
            self.grad_part(slot).copy_(grad)  # does nothing unless the dtypes differ

    def call_in_place(self, method: Method, stand_ins: dict[int, Tensor]) -> set[int]:
        """Calls the method, with its results in the stand-ins' own memory. Returns the slots whose .grad it cleared."""
        given = {slot: (each.data, None if each.grad is None else each.grad.data) for slot, each in stand_ins.items()}
        lent: dict[Tensor, Tensor] = {self.state.params[slot]: tensor for slot, tensor in stand_ins.items()}
        with self.lender.lending(self.optimizer, lent, blanks=not self.is_known):
            for member in family_of(self.optimizer):
                self.move_step_counts(member)
            method()
        for slot, each in stand_ins.items():
            for old, new in zip(given[slot], (each, each.grad), strict=True):
                if old is None or new is None or (old.data_ptr(), old.stride()) == (new.data_ptr(), new.stride()):
                    continue
                old.copy_(new.clone())  # the code has assigned to .data or .grad
        return {slot for slot, (_, grad) in given.items() if grad is not None and stand_ins[slot].grad is None}

    def grad_part(self, slot: int) -> Tensor:
        return self.piece(slot, self.state.runtime.bucket(self.state.layout.slots[slot].bucket).reduced)


def _on_parts(method: Callable[..., Any], name: str) -> Callable[..., Any]:
    """Has a method run as the step does. A schedule-free optimizer's train() and eval() move the weights."""

    @functools.wraps(method)
    def run(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        held, results = optimizer._deepcompile, []
        if is_lent(optimizer) or not held.has_state():
            return method(optimizer, *args, **kwargs)
        refuse_cuda_graph()
        if _hooks.observer:
            _hooks.observer.note_step(optimizer)
        with torch.inference_mode(False), compat.no_autocast(), kernels.on_device(held.state.device):
            held.move_weights(lambda: results.append(method(optimizer, *args, **kwargs)), name)
        return results[-1]

    return torch.compiler.disable(run)
