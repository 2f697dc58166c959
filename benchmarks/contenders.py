"""Each contender's training step, with the same precision, clipping and optimizer for all."""

import contextlib
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from models import SHAPES, Batch, Decoder, Model
from settings import Setting
from torch import Tensor
from torch.utils import flop_counter
from transformers_models import spread

MAX_NORM = 1.0
KEEPS_WEIGHTS = {  # has ZeRO-3 keep an 8B model gathered, which halves its gathers
    "stage3_max_live_parameters": 10**10,
    "stage3_max_reuse_distance": 10**11,
    "stage3_prefetch_bucket_size": 5 * 10**8,
    "stage3_param_persistence_threshold": 10**5,
}


@dataclass
class Trainer:
    backward: Callable[[Batch, bool], Tensor]  # one micro-batch, and whether it is the step's last
    update: Callable[[], object]
    warm_up_steps: int = 3
    facts: Callable[[], dict[str, float]] = dict  # more columns, once it has warmed up
    explain: Callable[[], str] = str  # for its log


def adamw(model: Model, capturable: bool = False) -> torch.optim.AdamW:
    trainable = [each for each in model.parameters() if each.requires_grad]
    return torch.optim.AdamW(trainable, lr=1e-4, fused=True, capturable=capturable)


def compute_dtype(setting: Setting) -> torch.dtype:
    return torch.bfloat16 if setting.device == "cuda" else torch.float32


def stock_compile(function: Any, setting: Setting) -> Any:
    return torch.compile(function, backend="inductor" if setting.compiler == "inductor" else "aot_eager")


def backpropagate(loss: Tensor, setting: Setting) -> Tensor:
    (loss / setting.micro_batches if setting.micro_batches > 1 else loss).backward()
    return loss


def updater(optimizers: Sequence[torch.optim.Optimizer], clip: Callable[[float], object]) -> Callable[[], None]:
    def update() -> None:
        clip(MAX_NORM)
        for optimizer in optimizers:
            optimizer.step()
        for optimizer in optimizers:
            optimizer.zero_grad()

    return update


def stock_updater(model: Model, optimizers: Sequence[torch.optim.Optimizer] = ()) -> Callable[[], None]:
    return updater(optimizers or [adamw(model)], partial(torch.nn.utils.clip_grad_norm_, list(model.parameters())))


def replayed(trainer: Trainer, setting: Setting, capture: Callable[[Any], Any]) -> Trainer:
    """The whole step as one function, which `capture` turns into a CUDA graph."""

    @capture
    def step(batch: Batch) -> Tensor:
        for left in reversed(range(setting.micro_batches)):
            loss = trainer.backward(batch, left == 0)
        trainer.update()
        return loss.detach()

    def backward(batch: Batch, last: bool) -> Tensor:
        return step(batch) if last else batch[0]

    return replace(trainer, backward=backward, update=lambda: None, warm_up_steps=7)


def stock_capture(step: Callable[[Batch], Tensor]) -> Callable[[Batch], Tensor]:
    """Three plain runs and then replays, on the current stream. It checks nothing, and copies no argument."""
    graph, results = torch.cuda.CUDAGraph(), []

    def call(batch: Batch) -> Tensor:
        if len(results) < 3:
            results.append(step(batch))
            return results[-1]
        if len(results) == 3:
            with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
                results.append(step(batch))
        graph.replay()
        return results[-1]

    return call


def floor(model: Model, setting: Setting) -> Trainer:
    """Compiled forward and backward alone: no collective, no clipping, no optimizer."""
    for parameter in model.parameters():
        parameter.data = parameter.data.to(compute_dtype(setting))
    if isinstance(model, Decoder):
        model.compile_by_blocks(partial(stock_compile, setting=setting))
    compiled = model if isinstance(model, Decoder) else stock_compile(model, setting)
    return Trainer(lambda batch, last: backpropagate(compiled(*batch), setting), model.zero_grad)


def recompute_by_hand(model: Any, checkpoint: float, share: float) -> None:
    """Checkpoints this share of the blocks, or has the partitioner keep this share of each graph's activations."""
    torch._functorch.config.activation_memory_budget = share
    if share < 1:  # torch 2.11's partitioner raises on fewer heads of keys than of queries
        count = flop_counter.sdpa_flop_count
        flop_counter.sdpa_flop_count = lambda q, k, v: count(q, (*q[:2], *k[2:]), (*q[:2], *v[2:]))
    if checkpoint:
        model.checkpoint_blocks(checkpoint)


def is_on_meta(model: Model) -> bool:
    return next(model.parameters()).is_meta


def expert_mesh(setting: Setting, ranks: int) -> Any:
    sizes = {"holders": setting.world_size // ranks, "ep": ranks, "tp": 1}
    return dist.init_device_mesh(setting.device, tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def ours(
    model: Model,
    setting: Setting,
    capture: bool = False,
    checkpoint: float = 0,
    share: float = 1.0,
    experts: int = 0,  # the ranks that they are dealt out over
    **options: Any,
) -> Trainer:
    import deepcompile

    recompute_by_hand(model, checkpoint, share)
    if experts:
        model.split_experts(expert_mesh(setting, experts))
        options["mesh"] = dist.init_device_mesh(setting.device, (setting.world_size,))
        if is_on_meta(model):
            model.to_empty(device=setting.device).apply(model.initialize)
    if is_on_meta(model):
        options |= {"device": setting.device, "init_fn": model.initialize}
    optimizers = [adamw(model)]
    deepcompile.prepare(model, optimizers, param_dtype=compute_dtype(setting), **options)
    if setting.link:
        delay_exchanges(model, setting.link.exchange_seconds(setting.world_size))
    compiler = None if setting.compiler == "inductor" else {"compiler": "eager"}
    compile = deepcompile.compile_blocks if isinstance(model, Decoder) else torch.compile
    compiled = compile(model, backend="deepcompile", options=compiler)

    def backward(batch: Batch, last: bool) -> Tensor:
        with contextlib.nullcontext() if last else deepcompile.no_sync(model):
            return backpropagate(compiled(*batch), setting)

    update = updater(optimizers, partial(deepcompile.clip_grad_norm_, model))
    has_budget = {"memory_budget", "recompute"} & options.keys() or options["zero_stage"] == "auto"
    facts = partial(budgets_of, model) if has_budget else dict
    trainer = Trainer(backward, update, 4 if "recompute" in options else 3, facts)
    trainer.explain = lambda: deepcompile.explain(model).summary()
    return replayed(trainer, setting, deepcompile.capture) if capture else trainer


def delay_exchanges(model: Model, seconds: float) -> None:
    """Makes each exchange between the hosts take this long, which on a fake group would cost nothing."""
    registry = sys.modules.get("deepcompile._zero.registry")  # an import could find it in another checkout
    channel = registry and registry.prepared_state(model, "a benchmark").ranks.coordinator.channel
    if hasattr(channel, "delay_seconds"):
        channel.delay_seconds = seconds
    else:
        print("This checkout can't delay the hosts' exchanges: they are free.")


def budgets_of(model: Model) -> dict[str, float]:
    from deepcompile._features.budget.planner import planners
    from deepcompile._zero.registry import prepared_state

    return {"budget_mib": planners[prepared_state(model, "a benchmark")].budget / 2**20}


def ddp(model: Model, setting: Setting, **options: Any) -> Trainer:
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook

    mixed = compute_dtype(setting) == torch.bfloat16
    # Dynamo splits the graph at each bucket; 25 MiB would cut the large model at every matrix.
    options = {"bucket_cap_mb": 200 if setting.model == "large" else 25, **options}
    wrapped = torch.nn.parallel.DistributedDataParallel(
        model, gradient_as_bucket_view=True, broadcast_buffers=False, **options
    )
    if mixed and setting.world_size > 1:  # with nothing on the wire, the hook would only add two casts
        wrapped.register_comm_hook(dist.group.WORLD, bf16_compress_hook)
    compiled = stock_compile(wrapped, setting)

    def backward(batch: Batch, last: bool) -> Tensor:
        with contextlib.nullcontext() if last else wrapped.no_sync():
            with torch.autocast(setting.device, torch.bfloat16, enabled=mixed):
                loss = compiled(*batch)
            return backpropagate(loss, setting)

    return Trainer(backward, stock_updater(model))


def fsdp2(
    model: Model,
    setting: Setting,
    reshard: bool | int = True,  # after forward; a number is the ranks to reshard over
    keep: float = 0,  # the share of the units that stay gathered through a step all the same
    no_sync: float = 0,  # the share that reduce their gradients only in a step's last backward
    prefetch: int = 0,  # units that are gathered ahead; 0 leaves it to FSDP2
    group: int = 1,  # blocks in a unit
    shard_size: int | None = None,  # HSDP
    shard_frozen: bool = True,
    offload: bool = False,
    saves: str = "",  # "save_on_cpu" or "trl", which send what forward saves to the host
    capture: bool = False,
    checkpoint: float = 0,
    share: float = 1.0,
    experts: int = 0,
) -> Trainer:
    from torch.distributed import fsdp

    recompute_by_hand(model, checkpoint, share)
    if capture and setting.device == "cuda":
        torch.cuda.set_stream(torch.cuda.Stream())  # the default stream can't be recorded
        torch.cuda.synchronize()
        if isinstance(model, Decoder):
            model.keep_causal_attention()

    sizes = {"replicate": setting.world_size // shard_size} if shard_size else {}
    sizes["shard"] = shard_size or setting.world_size
    shard = partial(
        fsdp.fully_shard,
        mesh=dist.device_mesh.init_device_mesh(setting.device, tuple(sizes.values()), mesh_dim_names=tuple(sizes)),
        mp_policy=fsdp.MixedPrecisionPolicy(compute_dtype(setting), cast_forward_inputs=False),
        offload_policy=fsdp.CPUOffloadPolicy(setting.device == "cuda") if offload else fsdp.OffloadPolicy(),
        ignored_params=None if shard_frozen else {each for each in model.parameters() if not each.requires_grad},
    )
    for module in model.split_experts(mesh := expert_mesh(setting, experts)) if experts else ():
        shard(module, mesh=mesh["holders"], reshard_after_forward=reshard)
        module.set_gradient_divide_factor(setting.world_size)  # as transformers does
        module.set_force_sum_reduction_for_comms(experts < setting.world_size)
    if isinstance(model, Decoder):
        model.compile_by_blocks(partial(stock_compile, setting=setting))
        front, blocks, tail = model.parts()
    else:
        for module in [*model.blocks, model.head]:  # the head includes the loss
            module.forward = stock_compile(module.forward, setting)
        front, blocks, tail = [model.embedding], list(model.blocks), [model.head]
    groups = [*([each] for each in front), *(blocks[n : n + group] for n in range(0, len(blocks), group)), tail]
    units: list[Any] = [modules[0] for modules in groups]  # any of its modules stands for a unit
    kept, unsynced = spread(units, keep if reshard else 1), spread(units, no_sync)
    for unit, modules in zip(units, groups, strict=True):
        stays = unit in kept or modules is tail  # which backward needs at once
        shard(modules, reshard_after_forward=False if stays else reshard)
    root: Any = shard(model)
    if prefetch:
        prefetch_by_hand(units, kept, prefetch, has_embedding=bool(front))
    if is_on_meta(model):
        model.to_empty(device="cpu" if offload else setting.device).apply(model.initialize)
        for buffer in model.buffers():
            buffer.data = buffer.to(setting.device)
    hooks = saved_tensor_hooks(saves, model, setting)

    def backward(batch: Batch, last: bool) -> Tensor:
        if setting.micro_batches > 1:
            for unit in kept:
                unit.set_reshard_after_backward(last, recurse=False)
            for unit in unsynced:
                unit.set_requires_gradient_sync(last, recurse=False)
            if shard_size:
                root.set_requires_all_reduce(last)
            root.set_is_last_backward(last)
        with hooks:
            loss = root(*batch)
        return backpropagate(loss, setting)

    captures = capture and setting.device == "cuda"
    optimizers = [adamw(model, capturable=captures)]
    trainer = Trainer(backward, stock_updater(model, optimizers))
    if experts:
        trainer = replace(trainer, update=update_by_mesh(model))
    return replayed(trainer, setting, stock_capture) if captures else trainer


def update_by_mesh(model: Model) -> Callable[[], None]:
    """One kernel can't take DTensors of two meshes, so each mesh has its own parameter group and norm."""
    by_mesh: dict[Any, list[Any]] = {}
    for each in model.parameters():
        by_mesh.setdefault(each.device_mesh, []).append(each)
    optimizer = torch.optim.AdamW([{"params": each} for each in by_mesh.values()], lr=1e-4, fused=True)

    def clip(max_norm: float) -> None:
        norms = [torch.nn.utils.get_total_norm([each.grad for each in group]) for group in by_mesh.values()]
        total = torch.linalg.vector_norm(torch.stack([each.full_tensor() for each in norms]))
        for group in by_mesh.values():
            torch.nn.utils.clip_grads_with_norm_(group, max_norm, total)

    return updater([optimizer], clip)


def saved_tensor_hooks(name: str, model: Model, setting: Setting) -> contextlib.AbstractContextManager[Any]:
    if name == "trl":
        from trl.models import get_act_offloading_ctx_manager

        return get_act_offloading_ctx_manager(model.inner)
    return torch.autograd.graph.save_on_cpu(pin_memory=setting.device == "cuda") if name else contextlib.nullcontext()


def prefetch_by_hand(units: list[Any], kept: list[Any], depth: int, has_embedding: bool) -> None:
    """Has each of FSDP2's units start the next gathers. An embedding's backward needs no weight, and gets none."""
    if has_embedding:
        units[0].set_unshard_in_backward(False)
    for index, unit in enumerate(units):
        unit.set_modules_to_forward_prefetch(units[index + 1 : index + 1 + depth])
        unit.set_modules_to_backward_prefetch([each for each in reversed(units[:index]) if each not in kept][:depth])


def simple_fsdp(model: Model, setting: Setting) -> Trainer:
    """That of torchtitan 0.2.2, which needs tyro. It keeps gathered weights for backward, its fastest setting.

    It is compiled whole: each block gets a class of its own, so blocks would run into the recompile limit.
    """
    from torchtitan.experiments.simple_fsdp import simple_fsdp as titan

    mesh = dist.device_mesh.init_device_mesh(setting.device, (setting.world_size,))
    precision = titan.MixedPrecisionPolicy(compute_dtype(setting), compute_dtype(setting))
    if isinstance(model, Decoder):
        model.keep_causal_attention()
    titan.data_parallel(model, mesh, "fully_shard", precision)
    compiled = stock_compile(model, setting)
    return Trainer(lambda batch, last: backpropagate(compiled(*batch), setting), stock_updater(model))


def deepspeed_engine(model: Model, setting: Setting, stage: int, deepcompile: bool = True, **options: Any) -> Trainer:
    """DeepSpeed's engine. DeepCompile has its own NCCL communicator, so only plain ZeRO runs on an emulated link."""
    import deepspeed

    if is_on_meta(model):
        model.to(compute_dtype(setting)).to_empty(device=setting.device).apply(model.initialize)
    config = {
        "train_micro_batch_size_per_gpu": max(setting.tokens // SHAPES[setting.model].context, 1),
        "gradient_accumulation_steps": setting.micro_batches,
        "gradient_clipping": MAX_NORM,
        "bf16": {"enabled": compute_dtype(setting) == torch.bfloat16},
        "zero_optimization": {"stage": stage, **({} if deepcompile else options)},
        "compile": {"deepcompile": True, **options} if deepcompile else {},
        "steps_per_print": 10**9,
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=adamw(model), config=config)
    if deepcompile:
        engine.compile(backend=setting.compiler)

    def backward(batch: Batch, last: bool) -> Tensor:
        loss = engine(*batch)
        engine.backward(loss)
        if not last:
            engine.step()  # only counts the micro-batch
        return loss

    warm_up_steps = 8 if deepcompile else 3  # its stage 3 compiles again after five steps
    return Trainer(backward, engine.step, warm_up_steps=warm_up_steps)


@dataclass(frozen=True)
class Contender:
    build: Callable[..., Trainer]
    # Rough bytes per parameter, which decide how many contenders share the GPU at a time.
    replicated_bytes: int
    sharded_bytes: int
    package: str = "torch"  # without which it is left out


CONTENDERS = {
    "floor": Contender(floor, 4, 0),
    "auto": Contender(partial(ours, zero_stage="auto"), 4, 17),
    "stage0": Contender(partial(ours, zero_stage=0), 19, 0),
    "stage1": Contender(partial(ours, zero_stage=1), 4, 15),
    "stage2": Contender(partial(ours, zero_stage=2), 3, 16),
    "stage3": Contender(partial(ours, zero_stage=3), 2, 17),
    "ddp": Contender(ddp, 19, 0),
    "fsdp2": Contender(fsdp2, 1, 16),
    "fsdp2-keep": Contender(partial(fsdp2, reshard=False), 3, 16),
    "simplefsdp": Contender(simple_fsdp, 3, 16, "torchtitan"),
    "deepspeed1": Contender(partial(deepspeed_engine, stage=1), 8, 20, "deepspeed"),
    "deepspeed3": Contender(partial(deepspeed_engine, stage=3), 8, 20, "deepspeed"),
    "zero3": Contender(partial(deepspeed_engine, stage=3, deepcompile=False, **KEEPS_WEIGHTS), 8, 20, "deepspeed"),
}
