"""One forward and backward on fake tensors, through the real partitioner and passes.

The parameters are sharded, so that one trace serves all stages: the others save the same activations.
"""

import contextlib
import gc
import logging
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule
from torch.utils.weak import WeakIdKeyDictionary

from ..._backend.compilers import Options, compile_eagerly
from ..._backend.passes.graphs import aten
from ..._backend.records import GraphRecord
from ..._module_hooks import install_casts
from ..._torch import compat, extras
from ..._torch.ops import dc
from ..._zero.config import Config
from ..._zero.layout import Spec
from ..._zero.sharded.param import ShardedParam
from ..._zero.sharded.tensor import Geometry
from .calls import Activations, Call
from .recompute import Cut, Leanest, activations_at
from .variants import LevelRewriter, options_of

_MOST_POSITIONS = 2**24


class DryRun(extras.FakeTensorMode):
    """Measures a step's activations and reads of weights. It sees every operator, so eager code counts too."""

    def __init__(self, recomputes: bool = False) -> None:
        super().__init__(allow_non_fake_inputs=True)
        logging.getLogger(extras.FakeTensorMode.__module__).disabled = True  # or a bad shape prints its traceback
        self.reads: list[list[int]] = [[]]  # the slots that forward needs, in order, then those of backward
        self._recomputes, self._weights = recomputes, 0
        self._graphs: list[tuple[int, GraphRecord]] = []  # each run of one, with the bytes alive before it
        self.early_gradients = 0  # made before backward needs any weight
        self._held = 0  # bytes alive between forward and backward
        self._slots: dict[torch.UntypedStorage, int] = {}  # by handle
        self._positions = WeakIdKeyDictionary()  # real tensors of integers, made from arange() alone
        self._depth = 0  # of operators, which call others
        self._alive: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()

    def train(
        self,
        model: nn.Module,
        batch: tuple[Sequence[Any], dict[str, Any]],
        specs: Sequence[Spec],
        dtype: torch.dtype | None,
        loss_of: Callable[[Any], Tensor],
        is_compiled: bool = False,  # block by block; if not, it is compiled whole here
    ) -> None:
        """Runs one forward and backward of a model and batch on the meta device. That uses the model up."""
        self._weights = sum(spec.numel for spec in specs)
        batch = compat.tree_map_only(Tensor, lambda x: x.to(dtype) if dtype and x.is_floating_point() else x, batch)
        install_casts(model, Config(param_dtype=dtype, cast_inputs=False))
        with self, _attention_as_on_gpus():
            fakes: dict[Tensor, Tensor] = dict(zip(model.parameters(), map(self._new_param, specs), strict=True))

            def fake(tensor: Tensor) -> Tensor:
                if tensor not in fakes:
                    fakes[tensor] = torch.empty_like(tensor, device="cpu", requires_grad=tensor.requires_grad)
                return fakes[tensor]

            for module in model.modules():
                for members in (vars(module), vars(module)["_parameters"], vars(module)["_buffers"]):
                    members |= {name: fake(each) for name, each in members.items() if isinstance(each, Tensor)}
            args, kwargs = compat.tree_map_only(Tensor, fake, batch)
            compiled = model if is_compiled else torch.compile(model, dynamic=False)
            torch.compiler.reset()  # an earlier run's graphs would make the batch's size symbolic
            with torch.compiler.set_stance(force_backend=self._backend):
                loss = loss_of(compiled(*args, **kwargs))
            self._held = sum(self._alive.values())
            self.reads.append([])
            loss.backward()

    def calls(self) -> Iterator[tuple[Call, list[Mapping[str, int]]]]:
        """The graphs' calls, each with what its options recompute. Calls in between hold what eager code keeps."""
        held = 0
        for before, record in self._graphs:
            levels = options_of(record)
            yield Call([Activations(saved=before - held)]), [{}]
            yield Call(options := activations_at(levels), may_park=True), [each.footprint.recomputed for each in levels]
            held = before + options[0].saved
        yield Call([Activations(saved=self._held - held)]), [{}]

    def dispatch(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        run = super().dispatch if self._depth else self._dispatch_with_positions
        self._depth += 1
        try:
            result = run(op, types, args, kwargs)
        finally:
            self._depth -= 1
        is_read = op in (dc.allgather_param.default, dc.read_param.default)
        if is_read:
            self.reads[-1].append(self._slots[args[0].untyped_storage()])
        elif op in (dc.reduce_grad.default, dc.reduce_grad_mm.default) and not self.reads[-1]:
            self.early_gradients += 1
        for tensor in compat.tree_leaves(result):
            is_made_here = compat.is_fake(tensor) or (isinstance(tensor, Tensor) and tensor in self._positions)
            if is_made_here and not isinstance(tensor, ShardedParam) and not tensor.is_sparse:
                self._alive.setdefault(tensor.untyped_storage(), 0 if is_read else tensor.untyped_storage().nbytes())
        return result

    def _dispatch_with_positions(self, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
        """Runs an operator on fakes, but computes positions: unless it can read them, transformers builds a mask."""
        tensors = [each for each in compat.tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        follows = all(each in self._positions for each in tensors) if tensors else op.overloadpacket is aten.arange
        if follows and op is aten._local_scalar_dense.default:
            return op(*args)
        if not follows or compat.schema_of(op).is_mutable:
            return super().dispatch(op, types, args, kwargs)
        fake = super().dispatch(op, types, *compat.tree_map_only(Tensor, self.from_tensor, (args, kwargs)))
        if not isinstance(fake, Tensor) or fake.is_floating_point() or fake.numel() > _MOST_POSITIONS:
            return fake
        self._positions[result := op(*args, **kwargs or {})] = None
        return result

    def _new_param(self, spec: Spec) -> Tensor:
        handle, form = torch.empty(1, dtype=torch.int64), Geometry(spec.size, spec.stride, 0, spec.dtype)
        self._slots[handle.untyped_storage()] = len(self._slots)
        return nn.Parameter(ShardedParam.wrap(handle, form, form), spec.trainable)

    def _backend(self, graph: GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        names = {index: f"input {index}" for index, value in enumerate(inputs) if isinstance(value, nn.Parameter)}
        record = GraphRecord("plan")
        cut = Leanest.of(inputs, self._weights) if self._recomputes and names else Cut()
        decompositions = compat.inductor().decompositions() | {extras.cpu_attention: _gpu_attention}
        compiled = compile_eagerly(
            graph, inputs, LevelRewriter(cut, True, names, (), Options(), "plan", record), decompositions
        )

        def run(*args: Any) -> Any:
            if len(self.reads) == 1:
                if not any(each is record for _, each in self._graphs):
                    gc.collect()  # compiling leaves cycles that hold tensors, which would count as alive
                self._graphs.append((sum(self._alive.values()), record))
            return compiled(*args)

        return run


def _gpu_attention(query: Tensor, key: Tensor, value: Tensor, _: float = 0, causal: bool = False, **__: Any) -> Any:
    """Puts a GPU's attention in place of a CPU's, which torch's partitioner takes for free and recomputes first."""
    return extras.flash_attention(query, key, value, 0.0, causal)[:2]


@contextlib.contextmanager
def _attention_as_on_gpus() -> Iterator[None]:
    """Switches attention's dropout off. For that a CPU stores the whole matrix, where a GPU stores only a seed."""

    def without_dropout(
        query: Tensor, key: Tensor, value: Tensor, mask: Any = None, dropout: float = 0, *rest: Any, **options: Any
    ) -> Any:
        return torch.ops.aten.scaled_dot_product_attention.default.decompose(
            query, key, value, mask, 0.0, *rest, **options
        )

    with extras.scoped_library("aten", "IMPL") as library:
        library.impl("scaled_dot_product_attention", without_dropout, "AutogradCPU")
        yield
