"""Predict each stage's memory and traffic per GPU, with no GPU and no weights."""

import argparse
import json
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch

from .. import _ops, _planner
from .._config import Config, format_size, parse_size
from .._explain.text import table
from .._layout import Layout, make_layout
from .._memory import GatherCost, MemoryModel, MemoryPlan
from .._prepare import specs_of
from .dry_run import DryRun
from .inputs import BadInput, Job, positive_integer, summary

_DTYPES = {
    **dict.fromkeys(["bfloat16", "bf16"], torch.bfloat16),
    **dict.fromkeys(["float16", "fp16"], torch.float16),
    **dict.fromkeys(["float32", "fp32"], torch.float32),
    **dict.fromkeys(["float64", "fp64"], torch.float64),
}
_NO_VALUES = "plan runs it on tensors that have shapes but no values"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("job", metavar="FILE.py:FUNCTION", help=Job.HELP)
    parser.add_argument("--world-size", type=positive_integer, required=True, metavar="N", help="ranks in all")
    parser.add_argument("--zero-stage", type=int, choices=range(4), help="default: all four")
    parser.add_argument("--param-dtype", choices=_DTYPES, metavar="D", help="such as bfloat16; default: the model's")
    parser.add_argument("--memory-budget", type=_size, metavar="B", help="per rank, such as 60GiB")
    parser.add_argument("--json", action="store_true", help="print JSON, with sizes in bytes")


def _size(text: str) -> int:
    try:
        return parse_size(parse_size(text))  # a fraction of a byte is refused too
    except ValueError:
        raise argparse.ArgumentTypeError(f"must be a number of bytes or a size such as 60GiB, not {text!r}") from None


def run(options: argparse.Namespace) -> int:
    job, dtype = Job(options.job), _DTYPES.get(options.param_dtype)
    with torch.device("meta"):
        model, args = job.build(0, f"Note that {_NO_VALUES}.")
    optimizer = torch.optim.AdamW(model.parameters())
    memories = []
    for stage in range(4) if options.zero_stage is None else [options.zero_stage]:
        config = Config(stage, dtype)
        layout = make_layout(specs_of(model, [optimizer], config), config, "cuda", options.world_size)
        memories.append(MemoryModel(layout, config, state_sizes=[2], one_pass_step=True))
    try:
        _ops.load()
    except (RuntimeError, OSError) as error:
        raise BadInput(f"{summary(error)}. Run deepcompile doctor.") from error
    dry_run, specs = DryRun(), [slot.spec for slot in memories[0].layout.slots]
    with job.running("the model", f"Note that {_NO_VALUES}."):
        dry_run.train(model, args, specs, dtype)
    result = {
        "parameters": sum(spec.numel for spec in specs),
        "world_size": options.world_size,
        "param_dtype": dtype and str(dtype).removeprefix("torch."),
        "memory_budget": options.memory_budget,
        "stages": [_predict(memory, dry_run, options.world_size, options.memory_budget) for memory in memories],
    }
    print(json.dumps(result, indent=2) if options.json else _format(result))
    return 0


def _predict(memory: MemoryModel, dry_run: DryRun, world: int, budget: int | None) -> dict[str, Any]:
    layout, stage = memory.layout, memory.config.zero_stage
    moments = list(_moments(dry_run))
    activations = max(nbytes for _, nbytes in moments)
    plan = memory.leanest()
    least = memory.peak(plan, activations)
    if budget and least <= budget:
        spendable = max(int(budget / _planner._SAFETY), least)
        plan = memory.spend(spendable, activations, _gathers(layout, plan, dry_run), GatherCost())
    usage = memory.usage(plan, activations)

    # Gradients pile up while activations are freed, so the peak is less than the sum of the kinds.
    trainable = [bucket for bucket in layout.buckets if bucket.trainable]
    elements, whole = sum(bucket.numel for bucket in trainable), sum(bucket.nbytes for bucket in trainable)
    peak = usage["weights"] + usage["optimizer state"] + usage["gathered weights"] + max(
        nbytes + share * usage["gradients"] + min(share * whole, usage["buckets in flight"])
        for share, nbytes in [(1, 0), *((min(made / elements, 1), nbytes) for made, nbytes in moments)]
    )  # fmt: skip

    # An all-reduce sends as much as a reduce-scatter and an all-gather do.
    gathers = _gathers(layout, plan, dry_run).items()
    gathered = sum(layout.buckets[index].nbytes * count for index, count in gathers) if stage == 3 else whole
    return {
        "zero_stage": stage,
        "buckets": len(layout.buckets),
        "memory": {kind.replace(" ", "_"): nbytes for kind, nbytes in usage.items()},
        "peak": int(peak),
        "least_budget": least,
        "sent_per_step": (whole + gathered) * (world - 1) // world,
        "fits": budget and least <= budget,
    }


def _moments(dry_run: DryRun) -> Iterator[tuple[int, int]]:
    """Along a step: the gradient elements made so far, and the bytes of activations."""
    yield 0, dry_run.held
    before = 0
    for held, record in reversed(dry_run.graphs):
        curve = record.activations.curve
        if record.activations.peak > max((nbytes for _, nbytes in curve), default=0):  # it is forward's
            yield 0, held + record.activations.peak
        yield from ((before + made, held + nbytes) for made, nbytes in curve)
        before += curve[-1][0] if curve else 0


def _gathers(layout: Layout, plan: MemoryPlan, dry_run: DryRun) -> Counter[int]:
    """By bucket, in one step at stage 3. See csrc/compile/plan.h."""
    sizes = [bucket.nbytes for bucket in layout.buckets]
    traces = [[2 * layout.slots[slot].bucket for slot in phase] for phase in dry_run.reads]
    forward, backward = (
        [step.bucket for step in _ops.load().make_plan(trace, sizes, plan.prefetch_bytes)] for trace in traces
    )
    # Backward keeps the bucket that forward ended on, unless its plan opens with a reduction.
    if backward and forward[-1:] == backward[:1] and dry_run.early_gradients < len(layout.buckets[backward[0]].slots):
        backward = backward[1:]
    counts = Counter(forward + backward)
    for index in plan.resident & counts.keys():
        counts[index] = int(layout.buckets[index].trainable)
    return counts


def _format(result: dict[str, Any]) -> str:
    stages, budget = result["stages"], result["memory_budget"]
    rows = [["per rank", *(f"stage {stage['zero_stage']}" for stage in stages)]]
    for key in [*stages[0]["memory"], "peak", "least_budget", "sent_per_step"]:
        rows.append([key.replace("_", " "), *(format_size((each | each["memory"])[key]) for each in stages)])
    if budget:
        rows.append([f"fits {format_size(budget)}", *("yes" if stage["fits"] else "no" for stage in stages)])
    dtype = result["param_dtype"] or "their own dtype"
    title = f"{result['parameters']:,} parameters in {dtype}, AdamW, world size {result['world_size']:,}"
    return f"{title}\n{table(rows, '<' + '>' * len(stages))}"
