"""Predict each stage's memory and traffic per GPU, with no GPU and no weights."""

import argparse
import json
import sys
from typing import Any

import torch
from torch import Tensor, nn

from ...._backend.blocks import has_compiled_blocks
from ...._torch import compat, ops
from ...._torch.modules import bucketed_parameters
from ...._zero.config import Config
from ...._zero.layout import make_layout
from ...._zero.specs import specs_of
from ...budget.dry_run import DryRun
from ...budget.ledger import Recomputation
from ...budget.memory import MemoryModel
from ...budget.optimizers import sized, with_optimizers
from ...budget.options import BudgetOptions
from ...budget.prediction import largest_batch, predict
from ...budget.sizes import format_size, parse_size
from ...mesh.replicas import checked_shard_size
from ...optimizers.probe import probe
from ..explain.text import table
from .inputs import BadInput, Batch, Job, loss_of, rank_count, summary

_DTYPES = {
    **dict.fromkeys(["bfloat16", "bf16"], torch.bfloat16),
    **dict.fromkeys(["float16", "fp16"], torch.float16),
    **dict.fromkeys(["float32", "fp32"], torch.float32),
    **dict.fromkeys(["float64", "fp64"], torch.float64),
}
_NO_VALUES = "Note that plan runs it on tensors that have shapes but no values."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("job", metavar="FILE.py:FUNCTION", help=Job.HELP)
    parser.add_argument("--world-size", type=rank_count, required=True, metavar="N", help="ranks in all")
    parser.add_argument("--shard-size", type=rank_count, metavar="S", help="ranks to shard over; default: all")
    parser.add_argument("--zero-stage", type=int, choices=range(4), help="default: all four")
    parser.add_argument("--param-dtype", choices=_DTYPES, metavar="D", help="such as bfloat16; default: the model's")
    parser.add_argument("--memory-budget", type=_size, metavar="B", help="per rank, such as 60GiB")
    parser.add_argument("--recompute", action="store_true", help='as with recompute="auto"')
    parser.add_argument("--json", action="store_true", help="print JSON, with sizes in bytes")


def _size(text: str) -> int:
    try:
        return parse_size(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"must be a number of bytes or a size such as 60GiB, not {text!r}") from None


def run(options: argparse.Namespace) -> int:
    job, dtype = Job(options.job), _DTYPES.get(options.param_dtype)
    with torch.device("meta"):
        model, batch = job.build(0, _NO_VALUES)
    optimizers = job.optimizers or [torch.optim.AdamW(model.parameters())]
    params = list(bucketed_parameters(model).values())
    memories = []
    for stage in range(4) if options.zero_stage is None else [options.zero_stage]:
        config = Config(stage, dtype)
        try:
            shards = checked_shard_size(options.shard_size or options.world_size, options.world_size)
        except ValueError as error:
            raise BadInput(str(error).replace("shard_size=", "--shard-size ")) from error
        shards = shards if config.shards_state else 1
        layout = make_layout(specs_of(model, optimizers, config), config, "cuda", shards, options.world_size // shards)
        with job.running(f"the optimizer at stage {stage}", "Choose another with --zero-stage."):
            needs = {each: probe(each, config, torch.device("cpu"), options.world_size) for each in optimizers}
            needs = {each: sized(each, need, torch.device("cpu")) for each, need in needs.items()}
        memory = MemoryModel(layout, config, BudgetOptions(recompute=options.recompute and "auto"), {}, True)
        memories.append(with_optimizers(memory, params, needs))
    try:
        ops.load()
    except (RuntimeError, OSError) as error:
        raise BadInput(f"{summary(error)}. Run deepcompile doctor.") from error
    dry_run, specs = _dry_run(job, model, batch, memories[0]), [slot.spec for slot in memories[0].layout.slots]
    stages = [predict(memory, dry_run, options.memory_budget, bool(options.shard_size)) for memory in memories]
    if options.memory_budget:
        largest = _largest_batches(job, batch, dry_run, memories, options.memory_budget)
        stages = [stage | {"largest_batch": size} for stage, size in zip(stages, largest, strict=True)]
    result = {
        "parameters": sum(spec.numel for spec in specs),
        **({"optimizers": [type(each).__name__ for each in optimizers]} if job.optimizers else {}),
        "world_size": options.world_size,
        **({"shard_size": options.shard_size} if options.shard_size else {}),
        "param_dtype": dtype and str(dtype).removeprefix("torch."),
        "memory_budget": options.memory_budget,
        "stages": stages,
    }
    print(json.dumps(result, indent=2) if options.json else _format(result))
    return 0


def _dry_run(job: Job, model: nn.Module, batch: Batch, memory: MemoryModel, what: str = "the model") -> DryRun:
    dry_run, specs = DryRun(bool(memory.options.recompute)), [slot.spec for slot in memory.layout.slots]
    with job.running(what, _NO_VALUES):
        dry_run.train(model, batch, specs, memory.config.param_dtype, loss_of, has_compiled_blocks(model))
    return dry_run


def _largest_batches(
    job: Job, batch: Batch, dry_run: DryRun, memories: list[MemoryModel], budget: int
) -> list[int | None]:
    """By stage. A second run, on a batch beyond them all, tells what grows with the batch from what doesn't."""
    size = next((len(each) for each in compat.tree_leaves(batch) if isinstance(each, Tensor) and each.dim()), 0)
    if not size:
        return [None] * len(memories)
    times = 2 * max(largest_batch(memory, {size: dry_run}, budget) for memory in memories) // size + 2
    with torch.device("meta"):
        model, batch = job.build(0, _NO_VALUES)

    def repeated(tensor: Tensor) -> Tensor:
        return tensor.repeat_interleave(times, 0) if tensor.shape[:1] == (size,) else tensor

    what = f"the model, on a batch of {size * times} in place of {size},"
    try:
        larger = _dry_run(job, model, compat.tree_map_only(Tensor, repeated, batch), memories[0], what)
    except BadInput as error:
        print(f"The largest batch is unknown: {error}", file=sys.stderr)
        return [None] * len(memories)
    return [largest_batch(memory, {size: dry_run, size * times: larger}, budget) for memory in memories]


def _format(result: dict[str, Any]) -> str:
    stages, budget = result["stages"], result["memory_budget"]
    rows = [["per rank", *(f"stage {stage['zero_stage']}" for stage in stages)]]
    is_mesh = "shard_size" in result
    for key in [*stages[0]["memory"], "peak", "least_budget", "sent_per_step", *["sent_between_replicas"] * is_mesh]:
        rows.append([key.replace("_", " "), *(format_size((each | each["memory"])[key]) for each in stages)])
    if budget:
        sizes = (stage["largest_batch"] for stage in stages)
        rows.append(["largest batch", *("unknown" if size is None else f"{size:,}" for size in sizes)])
        rows.append([f"fits {format_size(budget)}", *("yes" if stage["fits"] else "no" for stage in stages)])
    dtype = result["param_dtype"] or "their own dtype"
    optimizers = " and ".join(result.get("optimizers", ["AdamW"]))
    title = f"{result['parameters']:,} parameters in {dtype}, {optimizers}, world size {result['world_size']:,}"
    title += f", shard size {result['shard_size']:,}" if is_mesh else ""
    recomputing = [each for each in stages if "recomputation" in each]
    notes = [f"Stage {each['zero_stage']} {Recomputation(**each['recomputation'])}." for each in recomputing]
    return "\n".join([title, table(rows, "<" + ">" * len(stages)), *notes])
