"""What stands in param.grad at stages 1 to 3, and at any stage while the gradient is still local."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..._torch import compat
from ..registry import locate
from ..state import ModelState
from .tensor import Geometry, ShardedTensor, aten

_ONE_BY_ONE: dict[Any, Any] = {
    aten._foreach_norm: lambda grad, order=2, dtype=None: torch.linalg.vector_norm(grad, order, dtype=dtype),
    aten._foreach_zero_: aten.zero_,
    aten._foreach_mul_: aten.mul_,
    aten._foreach_div_: aten.div_,
    aten._foreach_clamp_min_: aten.clamp_min_,
    aten._foreach_clamp_max_: aten.clamp_max_,
}


class ShardedGrad(ShardedTensor):
    """A sharded gradient. Clearing, scaling and clamping are local, and norms take one collective for all."""

    @classmethod
    def for_slot(cls, state: ModelState, slot: int) -> "ShardedGrad":
        spec = state.layout.slots[slot].spec
        widened = spec.dtype == torch.float16 and state.prepared
        form = Geometry(spec.size, spec.stride, 0, torch.float32 if widened else spec.dtype)
        token = state.gradients.tokens[slot] = object()
        return cls.wrap(state.handles[slot], form, form, token)

    def assign(self, value: Tensor) -> None:
        super().assign(value)
        state, slot = locate(self.handle)
        if state.params[slot].grad is self:  # in eager, earlier views keep the old values, so here they expire
            self.token = state.gradients.tokens[slot] = object()

    def _locate(self, flush: bool = True) -> tuple[ModelState, int]:
        state, slot = locate(self.handle)
        name = state.layout.slots[slot].name
        is_cleared = state.params[slot].grad is None and slot not in state.gradients.unused
        if is_cleared or state.gradients.tokens[slot] is not self.token:
            raise RuntimeError(
                f"rank {state.ranks.rank}: this gradient of {name} was cleared or replaced. "
                "To keep a gradient, clone() it or call deepcompile.full_grads()."
            )
        if flush:
            if state.runtime.needs_flush:
                state.gradients.flush(f"a read of {name}.grad")
                state.gradients.unused = {index for index, has in enumerate(state.runtime.has_grads()) if not has}
            state.runtime.apply_scale()
        return state, slot

    def _locate_for_edit(self) -> tuple[ModelState, int]:
        state, slot = self._locate()
        if compat.current_autograd_node() is not None:  # its operands would be this rank's own
            raise RuntimeError(
                f"rank {state.ranks.rank}: {state.layout.slots[slot].name}.grad was edited during backward, but it is "
                "already averaged. Let the custom backward return the gradient, or make the change after backward()."
            )
        return state, slot

    def _part(self) -> Tensor:
        """This rank's elements, to be changed."""
        state, slot = self._locate_for_edit()
        state.gradients.norms.clear()
        return state.runtime.wait_grad(slot)

    @contextlib.contextmanager
    def reading(self) -> Iterator[Tensor]:
        state, slot = self._locate()
        place = state.layout.slots[slot]
        if slot in state.gradients.unused:
            yield self.form.empty(self.device).zero_()
        else:
            state.runtime.receive(place.bucket)
            reduced = state.runtime.bucket(place.bucket).reduced
            yield place.view(state.gather(reduced, place.bucket, f"a read of {place.name}.grad")).to(self.dtype)

    @contextlib.contextmanager
    def editing(self, overwrite: bool, rounded: bool) -> Iterator[Tensor]:
        state, slot = self._locate_for_edit()
        with contextlib.nullcontext(self.form.empty(self.device)) if overwrite else self.reading() as whole:
            yield whole
        if slot not in state.gradients.unused:
            self._part().copy_(state.shard.of_param(slot, whole))

    def run_without_gather(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if isinstance(args[0], list):
            return self._run_on_list(op, args, kwargs)
        if self.geometry == self.form:
            others = [value for value in compat.tree_leaves((args[1:], kwargs)) if isinstance(value, Tensor)]
            if op is aten.zero_.default:
                state, slot = self._locate(flush=False)
                state.gradients.norms.clear()
                state.runtime.zero_grad(slot)
                return self
            is_edit = op.overloadpacket.__name__.endswith("_") and torch.Tag.pointwise in op.tags
            if is_edit and all(value.dim() == 0 for value in others):
                op(self._part(), *args[1:], **kwargs)
                return self
            is_norm = op is aten.linalg_vector_norm.default and len(args) <= 2
            if is_norm and 0 < (order := args[1] if args[1:] else 2) <= locate(self.handle)[0].gradients.highest_order:
                state, slot = self._locate()
                dtype = kwargs.get("dtype") or torch.promote_types(self.dtype.to_real(), torch.float32)
                return state.gradients.norm(slot, order).to(dtype)
        return super().run_without_gather(op, args, kwargs)

    def _run_on_list(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if op is aten._amp_foreach_non_finite_check_and_unscale_.default:
            grads, found_inf, inverse_scale = args
            op([grad._part() if isinstance(grad, ShardedGrad) else grad for grad in grads], found_inf, inverse_scale)
            ranks = self._locate()[0].job
            ranks.meet("GradScaler's check for overflow")
            ranks.collectives.sum(found_inf, "the marks of overflow")
            found_inf.clamp_(max=1)
            return None
        if (single := _ONE_BY_ONE.get(op.overloadpacket)) is None:
            return NotImplemented
        results = [
            single(*(arg[index] if isinstance(arg, list) else arg for arg in args), **kwargs)
            for index in range(len(args[0]))
        ]
        return results if op.overloadpacket is aten._foreach_norm else None
