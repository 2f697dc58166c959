"""Predict each stage's memory, traffic and time per GPU, with no GPU and no weights."""

import argparse
import contextlib
import json
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ...._backend.blocks import has_compiled_blocks
from ...._torch import compat, ops
from ...._torch.modules import bucketed_parameters, is_split
from ...._zero.config import Config
from ...._zero.layout import Layout, make_layout
from ...._zero.limits import brief
from ...._zero.specs import specs_of
from ...budget import stages as choice
from ...budget.costs import USUAL_LINK, Costs
from ...budget.dry_run import DryRun
from ...budget.host import Host
from ...budget.ledger import Recomputation
from ...budget.link import Link
from ...budget.memory import MemoryModel
from ...budget.optimizers import stages_for, with_optimizers
from ...budget.options import BudgetOptions
from ...budget.prediction import largest_batch, predict
from ...budget.sizes import format_size, parse_size
from ...mesh.dtensors import refuse_owners, take_dtensors, with_splits
from ...mesh.replicas import checked_shard_size, ranks_in
from ...optimizers.probe import probe
from ..explain.text import table
from .inputs import BadInput, Batch, Job, as_rank_0_of, loss_of, rank_count, summary

_DTYPES = {
    **dict.fromkeys(["bfloat16", "bf16"], torch.bfloat16),
    **dict.fromkeys(["float16", "fp16"], torch.float16),
    **dict.fromkeys(["float32", "fp32"], torch.float32),
    **dict.fromkeys(["float64", "fp64"], torch.float64),
}
_AUTO_BUDGET = int(0.9 * 78.5 * 2**30)  # of what an 80 GB card has free
_NO_VALUES = "Note that plan runs it on tensors that have shapes but no values."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("job", metavar="FILE.py:FUNCTION", help=Job.HELP)
    parser.add_argument("--world-size", type=rank_count, required=True, metavar="N", help="ranks in all")
    parser.add_argument("--shard-size", type=rank_count, metavar="S", help="ranks to shard over; default: all")
    parser.add_argument("--zero-stage", choices=[*"0123", "auto"], help="auto assumes an 80 GB card; default: all four")
    parser.add_argument("--param-dtype", choices=_DTYPES, metavar="D", help="such as bfloat16; default: the model's")
    parser.add_argument("--memory-budget", type=_size, metavar="B", help="per rank, such as 60GiB")
    parser.add_argument("--recompute", action="store_true", help='as with recompute="auto"')
    parser.add_argument("--link", type=_bandwidth, metavar="GB_PER_S", help="bus bandwidth; also predicts the time")
    parser.add_argument("--micro-batches", type=rank_count, default=1, metavar="K", help="in a step; default: 1")
    parser.add_argument("--json", action="store_true", help="print JSON, with sizes in bytes")


def _size(text: str) -> int:
    try:
        return parse_size(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"must be a number of bytes or a size such as 60GiB, not {text!r}") from None


def _bandwidth(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 1e-3 <= float(text) <= 1e6:
            return float(text)
    raise argparse.ArgumentTypeError(f"must be a number of GB/s from 0.001 to 1e6, such as 45, not {brief(text)}")


def run(options: argparse.Namespace) -> int:
    job, dtype = Job(options.job), _DTYPES.get(options.param_dtype)
    is_auto, link = (
        options.zero_stage == "auto",
        Link(USUAL_LINK.latency, 1e9 * options.link) if options.link else USUAL_LINK,
    )
    budget = options.memory_budget or (_AUTO_BUDGET if is_auto else None)
    costs = Costs(budget or 0, link, link)
    with _built(job, options.world_size) as (model, batch):
        try:
            ops.load()
        except (RuntimeError, OSError) as error:
            raise BadInput(f"{summary(error)}. Run deepcompile doctor.") from error
        optimizers = job.optimizers or [torch.optim.AdamW(model.parameters())]
        memories = _memory_models(job, model, optimizers, options, costs)
        dry_run, specs = _dry_run(job, model, batch, memories[0]), [slot.spec for slot in memories[0].layout.slots]
    replicas = job.mesh.size(0) if job.mesh and job.mesh.ndim > 1 else 0
    shown = {"sent_between_replicas": options.shard_size or replicas, "recomputation": memories[0].options.recompute}
    shown |= {"seconds": options.link, "limit": options.link, "plan": budget and options.link}
    shown |= {"host_memory": is_auto, "advice": budget}
    stages = [predict(memory, dry_run, costs, options.micro_batches) for memory in memories]
    stages = [{key: value for key, value in stage.items() if shown.get(key, True)} for stage in stages]
    if budget:
        largest = _largest_batches(job, batch, dry_run, memories, budget, options.world_size)
        stages = [stage | {"largest_batch": size} for stage, size in zip(stages, largest, strict=True)]
    result = {
        "parameters": sum(spec.split.shape.numel() if spec.split else spec.numel for spec in specs),
        **({"optimizers": [type(each).__name__ for each in optimizers]} if job.optimizers else {}),
        "world_size": options.world_size,
        **({"shard_size": options.shard_size} if options.shard_size else {}),
        "param_dtype": dtype and str(dtype).removeprefix("torch."),
        "memory_budget": budget,
        **({"micro_batches": options.micro_batches} if options.micro_batches > 1 else {}),
        **({"link": options.link} if options.link else {}),
        "stages": stages,
    }
    print(json.dumps(result, indent=2) if options.json else _format(result))
    return 0


@contextlib.contextmanager
def _built(job: Job, world: int) -> Iterator[tuple[nn.Module, Batch]]:
    """Rank 0's model and batch on the meta device, with plain parameters in place of any DTensors."""
    with as_rank_0_of(world):
        with torch.device("meta"):
            model, batch = job.build(0, _NO_VALUES)
        if is_split(model):
            with job.running("prepare()", "For plan, the function returns mesh= as its last value."):
                job.mesh = take_dtensors(model, job.optimizers, job.mesh is not None) or job.mesh
        if job.mesh is None:
            dist.destroy_process_group()  # or SyncBatchNorm would ask for a GPU
        elif job.mesh.device_type != "cpu":
            raise BadInput(f'plan needs a mesh on "cpu", not on "{job.mesh.device_type}". It still predicts GPUs.')
        yield model, batch


def _memory_models(
    job: Job, model: nn.Module, optimizers: list[Any], options: argparse.Namespace, costs: Costs
) -> list[MemoryModel]:
    """One for each stage that is asked for."""
    world, cpu, is_auto = options.world_size, torch.device("cpu"), options.zero_stage == "auto"
    try:
        shard_size = checked_shard_size(options.shard_size or world, world)
    except ValueError as error:
        raise BadInput(str(error).replace("shard_size=", "--shard-size ")) from error
    plain, params = Config(param_dtype=_DTYPES.get(options.param_dtype)), list(bucketed_parameters(model).values())
    specs, memories = specs_of(model, optimizers, plain), []
    if job.mesh:
        with job.running("prepare()"):
            ranks, shard_size = ranks_in(job.mesh, cpu, options.shard_size is not None)
            world, specs = ranks.size, with_splits(specs, model, ranks) if is_split(model) else specs

    def layout_of(config: Config) -> Layout:
        shards = shard_size if config.shards_state else 1
        return make_layout(specs, config, "cuda", shards, world // shards)

    allowed, may_offload = stages_for(optimizers, False, False) if is_auto else ([], False)
    for stages in [allowed] if is_auto else [[int(each)] for each in options.zero_stage or "0123"]:
        config = replace(plain, zero_stage=stages[0])
        config = (
            choice.choose(config, stages, layout_of, costs if is_auto else Costs(costs.budget), "cuda")
            if costs.budget
            else config
        )
        with job.running(f"the optimizer at stage {config.zero_stage}", "Choose another with --zero-stage."):
            needs = {each: probe(each, config, cpu, world) for each in optimizers}
        with job.running("prepare()"):
            refuse_owners(needs if is_split(model) else {})
        wanted = BudgetOptions(
            offload_optimizer="auto" if may_offload and config.shards_state else False,
            recompute="auto" if options.recompute or is_auto else False,
            keeps_local=is_auto,
            offload_params="auto" if is_auto and config.shards_weights else False,
            offload_activations="auto" if is_auto else False,
        )
        memory = MemoryModel(layout_of(config), config, wanted, {}, one_pass_step=True, host=Host(pins=True))
        if options.micro_batches > 1:
            memory = memory.accumulating()
        memories.append(with_optimizers(memory, params, needs))
    return memories


def _dry_run(job: Job, model: nn.Module, batch: Batch, memory: MemoryModel, what: str = "the model") -> DryRun:
    dry_run, specs = DryRun(bool(memory.options.recompute)), [slot.spec for slot in memory.layout.slots]
    with job.running(what, _NO_VALUES):
        dry_run.train(model, batch, specs, memory.config.param_dtype, loss_of, has_compiled_blocks(model))
    return dry_run


def _largest_batches(
    job: Job, batch: Batch, dry_run: DryRun, memories: list[MemoryModel], budget: int, world: int
) -> list[int | None]:
    """By stage. A second run, on a batch beyond them all, tells what grows with the batch from what doesn't."""
    size = next((len(each) for each in compat.tree_leaves(batch) if isinstance(each, Tensor) and each.dim()), 0)
    if not size:
        return [None] * len(memories)
    times = 2 * max(largest_batch(memory, {size: dry_run}, budget) for memory in memories) // size + 2

    def repeated(tensor: Tensor) -> Tensor:
        return tensor.repeat_interleave(times, 0) if tensor.shape[:1] == (size,) else tensor

    what = f"the model, on a batch of {size * times} in place of {size},"
    try:
        with _built(job, world) as (model, batch):
            larger = _dry_run(job, model, compat.tree_map_only(Tensor, repeated, batch), memories[0], what)
    except BadInput as error:
        print(f"The largest batch is unknown: {error}", file=sys.stderr)
        return [None] * len(memories)
    return [largest_batch(memory, {size: dry_run, size * times: larger}, budget) for memory in memories]


def _format(result: dict[str, Any]) -> str:
    stages, budget = result["stages"], result["memory_budget"]
    rows = [["per rank", *(f"stage {stage['zero_stage']}" for stage in stages)]]
    is_mesh, totals = "shard_size" in result, ["peak", "least_budget", "host_memory", "sent_per_step"]
    for key in [*stages[0]["memory"], *filter(stages[0].__contains__, [*totals, "sent_between_replicas"])]:
        rows.append([key.replace("_", " "), *(format_size((each | each["memory"])[key]) for each in stages)])
    if "link" in result:
        for key, label in (("compute", "compute"), ("link", "link busy"), ("step", "step")):
            rows.append([label, *(f"{1e3 * stage['seconds'][key]:,.1f} ms" for stage in stages)])
        rows.append(["limited by", *(stage["limit"] for stage in stages)])
    if budget:
        sizes = (stage["largest_batch"] for stage in stages)
        rows.append(["largest batch", *("unknown" if size is None else f"{size:,}" for size in sizes)])
        rows.append([f"fits {format_size(budget)}", *("yes" if stage["fits"] else "no" for stage in stages)])
    dtype = result["param_dtype"] or "their own dtype"
    optimizers = " and ".join(result.get("optimizers", ["AdamW"]))
    title = f"{result['parameters']:,} parameters in {dtype}, {optimizers}, world size {result['world_size']:,}"
    title += f", shard size {result['shard_size']:,}" if is_mesh else ""
    title += f", {result['micro_batches']:,} micro-batches" if "micro_batches" in result else ""
    title += f", an H100 on a link of {result['link']:g} GB/s" if "link" in result else ""
    plans = [f"Stage {each['zero_stage']} has {each['plan']}." for each in stages if "plan" in each and each["fits"]]
    recomputing = [each for each in stages if "recomputation" in each]
    notes = [f"Stage {each['zero_stage']} {Recomputation(**each['recomputation'])}." for each in recomputing]
    if all(each.get("advice") for each in stages):
        plans = [f"Stage {stages[-1]['zero_stage']} doesn't fit. {stages[-1]['advice']}"]
    return "\n".join([title, table(rows, "<" + ">" * len(stages)), *plans, *notes])
