"""prepare() and compile_blocks() as users call them: the core's, with the features that their arguments ask for."""

import sys
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, Literal, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from . import _hooks
from ._backend import alone, blocks
from ._torch.modules import is_split, unwrap
from ._zero import checks
from ._zero import prepare as core
from ._zero.config import Config, debug_from_environment
from ._zero.limits import plain
from ._zero.ranks.ranks import Ranks, ranks_of
from ._zero.state import ModelState
from ._zero.step.optimizers import is_elementwise

Model = TypeVar("Model", bound=nn.Module)
Optimizers = TypeVar("Optimizers", bound=Optimizer | Sequence[Optimizer] | None)
Keywords = dict[str, Any]
_MEMORY_OPTIONS = "offload_optimizer", "offload_params", "offload_activations", "recompute"

_prepared_with: weakref.WeakKeyDictionary[ModelState, Keywords] = weakref.WeakKeyDictionary()


def prepare(
    model: Model,
    optimizer: Optimizers,
    *,
    zero_stage: int | Literal["auto"] = 2,
    param_dtype: torch.dtype | None = None,
    cast_inputs: bool = True,
    keep_fp32: Collection[str] = (),
    reduce_dtype: torch.dtype | None = None,
    bucket_mb: float | None = None,
    mesh: dist.DeviceMesh | None = None,
    process_group: dist.ProcessGroup | None = None,
    shard_size: int | Literal["node"] | None = None,
    grad_transform: Callable[[Tensor], Tensor] | None = None,
    elementwise: bool = False,
    memory_budget: int | str | None = None,
    offload_optimizer: bool | Literal["auto"] | None = None,
    offload_params: bool | Literal["auto"] | None = None,
    offload_activations: Literal[False, "auto"] | None = None,
    recompute: Literal[False, "auto"] | None = None,
    device: torch.device | str | None = None,
    init_fn: Callable[[nn.Module], None] | None = None,
    debug: bool = False,
) -> tuple[Model, Optimizers]:
    """Sets up ZeRO for a model and its optimizers, and returns the same objects. Collective.

    Every rank gets rank 0's weights and buffers. A second call with the same keywords adds optimizers.
    See docs/api.md for the keywords.
    """
    debug, is_auto = debug or debug_from_environment(), isinstance(zero_stage, str) and zero_stage == "auto"
    stage = 3 if is_auto else cast(int, zero_stage)
    config = Config(stage, param_dtype, reduce_dtype, bucket_mb, grad_transform, debug, cast_inputs, keep_fp32)
    keywords = vars(config) | {
        "zero_stage": plain(zero_stage),
        "shard_size": plain(shard_size),
        "memory_budget": plain(memory_budget),
        "offload_optimizer": plain(offload_optimizer),
        "offload_params": plain(offload_params),
        "offload_activations": plain(offload_activations),
        "recompute": plain(recompute),
    }
    module, optimizers = unwrap(model), optimizer_list(optimizer)
    features = list(_features_for(keywords, optimizers, plain(elementwise)))
    if is_split(module):
        from ._features.mesh.dtensors import SameLayouts, Splits, take_dtensors

        mesh = take_dtensors(module, optimizers, mesh is not None or process_group is not None) or mesh
        features = [Splits(module), *features, SameLayouts()]
    if state := checks.earlier_state(module, optimizers):
        checks.check_same_keywords(_prepared_with[state], keywords)
        core.add_optimizers(state, module, optimizers, features)
    else:
        checks.check_job(module, optimizers)
        device = checks.choose_device(module, device, init_fn)
        if mesh is None:
            ranks = ranks_of(process_group, device)
        else:
            from ._features.mesh.replicas import Replicas, ranks_in

            ranks, shards = ranks_in(mesh, device, process_group is not None or shard_size is not None)
            features.insert(0, Replicas(shards))
        alike = keywords | {"elementwise": elementwise, "memory_budget": "unset" if memory_budget is None else "set"}
        checks.check_ranks_agree(ranks, module, optimizers, config, alike)
        state = core.prepare(module, optimizers, config, ranks, [*_loading(module, ranks, init_fn), *features])
        if grad_transform:
            from ._backend.passes.reduced_graph import ReducedGraph

            state.reduced_graph = ReducedGraph(state.layout, grad_transform, ())
        _prepared_with[state] = keywords
        alone.watch_for_new_parameters()
    for outer in _listed(optimizer):
        if outer is not _without_wrapper(outer) and getattr(outer, "scaler", None):
            outer.__setstate__({})  # Accelerate's wrapper then looks up step() again
    return model, optimizer


def _features_for(keywords: Keywords, optimizers: list[Optimizer], elementwise: bool) -> Iterator[_hooks.Feature]:
    stages, is_auto = [keywords["zero_stage"]], keywords["zero_stage"] == "auto"
    defaults: Keywords = dict.fromkeys(_MEMORY_OPTIONS, "auto" if is_auto else False)
    if is_auto:
        from ._features.budget.optimizers import stages_for

        stages, may_offload = stages_for(optimizers, elementwise, must_offload=keywords["offload_optimizer"] is True)
        stages = stages[-1:] if keywords["offload_params"] is True else stages
        defaults |= {"offload_optimizer": may_offload and "auto", "offload_params": 3 in stages and "auto"}
    memory = {name: default if keywords[name] is None else keywords[name] for name, default in defaults.items()}
    budget, offloads = keywords["memory_budget"], (memory["offload_optimizer"], memory["offload_params"])
    is_offloading = any(each is not False for each in offloads)
    if keywords["shard_size"] is not None:
        from ._features.mesh.replicas import Replicas

        yield Replicas(keywords["shard_size"])
    if is_offloading:
        from ._features.offload.feature import Offloading

        yield Offloading(*offloads, max(stages))
    if elementwise is not False or not all(map(is_elementwise, optimizers)):
        from ._features.optimizers.choice import OtherOptimizers

        yield OtherOptimizers(elementwise)
    has_choices = is_auto or any(each == "auto" for each in memory.values())
    if budget is not None or has_choices or any(each is not False for each in memory.values()):
        from ._features.budget.feature import Budget, BudgetOptions, HostBudget

        options = BudgetOptions(budget, keeps_local=is_auto, **memory)
        yield Budget(options, stages) if budget is not None or has_choices else HostBudget(options)


def _loading(module: nn.Module, ranks: Ranks, init_fn: Callable[[nn.Module], None] | None) -> Iterator[_hooks.Feature]:
    """The feature for tensors on the meta device, if any rank has one. Collective."""
    attributes = (value for each in module.modules() for value in vars(each).values() if isinstance(value, Tensor))
    has_meta = any(each.is_meta for each in (*module.parameters(), *module.buffers(), *attributes))
    if ranks.maximum([has_meta], "prepare()")[0]:
        from ._features.loading.materialize import Loading

        yield Loading(module, init_fn)


def compile_blocks(model: Model, **compile_kwargs: Any) -> Model:
    """Compiles the model in place with this backend, each repeated block once, and the head and loss.

    The keywords are torch.compile's. Without any, parts that an earlier call compiled keep their settings.
    """
    adapter = _hooks.BlockAdapter()
    if "transformers" in sys.modules:
        from .integrations._transformers_blocks import TransformersBlocks

        adapter = TransformersBlocks()
    blocks.compile_blocks(unwrap(model), compile_kwargs, adapter)
    return model


def _listed(optimizer: Any) -> list[Any]:
    return [] if optimizer is None else list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]


def _without_wrapper(optimizer: Any) -> Any:
    """The optimizer inside a wrapper of Accelerate's or Lightning's, which only decides when that steps."""
    wraps = {"AcceleratedOptimizer", "LightningOptimizer"} & {cls.__name__ for cls in type(optimizer).__mro__}
    return _without_wrapper(optimizer.optimizer) if wraps else optimizer


def optimizer_list(optimizer: Any) -> list[Optimizer]:
    """The optimizers in what a user has passed: one, several or None."""
    optimizers = [_without_wrapper(each) for each in _listed(optimizer)]
    for each in optimizers:
        if not isinstance(each, Optimizer):
            raise TypeError(
                f"optimizer must be a torch.optim.Optimizer, a list of them or None, not a {type(each).__name__}."
            )
    return optimizers


def find_saver() -> _hooks.Saver | None:
    """The core's saver hook: torch.distributed.checkpoint, while that is among the callers."""
    if "torch.distributed.checkpoint" not in sys.modules:
        return None
    from ._torch.dcp_callers import dcp_calls

    if not dcp_calls():
        return None
    from ._features.checkpoint.dcp import saver

    return saver


_hooks.saver = find_saver
