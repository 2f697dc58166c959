"""A model with activations worth recomputing, budgets for it, and a measure of the peak."""

import contextlib
import gc

import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import by_shapes_alone, check, device, start
from support.models import Model, randn
from torch import nn
from torch.profiler import ProfilerActivity, profile

import deepcompile
from deepcompile._features.budget.ledger import recomputation
from deepcompile._features.budget.planner import planners
from deepcompile._zero.registry import prepared_state

WIDTH = 16


class Block(nn.Module):
    def __init__(self, width=WIDTH):
        super().__init__()
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def middle(self, hidden):
        return F.gelu(hidden)

    def forward(self, x):
        return x + self.down(self.middle(self.up(x)))


class Dropping(Block):
    def middle(self, hidden):
        return F.dropout(F.gelu(hidden), 0.3, self.training)


class Tower(Model):
    def __init__(self, block=Block, depth=4, width=WIDTH, rows=lambda step, rank: 256):
        super().__init__()
        self.blocks, self.width, self.rows = nn.ModuleList(block(width) for _ in range(depth)), width, rows

    def batch(self, step, rank):
        torch.manual_seed(1 + 100 * step + rank)  # for dropout, since the oracle runs all ranks' batches in a row
        return (randn(step, rank, self.rows(step, rank), self.width),)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x.float().square().mean()


def drawn_ahead(make, steps):
    """`make`, with batches that exist before any measure. A budget learns of a batch only from a GPU's allocator."""
    draw = make().batch
    batches = [[draw(step, rank) for rank in range(dist.get_world_size())] for step in range(steps)]

    def made():
        model = make()
        model.batch = lambda step, rank: batches[step][rank]
        return model

    return made


def planner_of(run):
    return planners[prepared_state(run.model, "the test")]


def choice_of(run):
    return recomputation(planner_of(run).ledger.latest)


def by_blocks(run):
    """For a run that was started with `compiler=None`."""
    if not run.is_oracle:
        deepcompile.compile_blocks(run.model, options={"compiler": "eager"})
    return run


def with_inductor(run):
    deepcompile.compile_blocks(run.model)
    return run


def whole(run):
    return run


def budget_for(share, stage, model, compile_it=whole, step=0, **options):
    """The least for that step's batch, and this share of what could be kept besides."""
    run = compile_it(start(stage, model, recompute="auto", **options))
    run.loss(step).backward()
    planner, choice = planner_of(run), choice_of(run)
    least = sum(planner.model.least(planner.ledger.largest).values())
    budget = torch.tensor(int(1.03 * least + share * (choice.kept_without - choice.kept)), device=device())
    dist.all_reduce(budget, dist.ReduceOp.MAX)
    del run, planner
    gc.collect()
    return budget.item()


def check_recomputing(stage, model, compile_it=whole, share=0.4, steps=3, **options):
    """Compares with eager under a tight budget, and gives each step's choice."""
    options = {"compiler": None if compile_it is by_blocks else "eager"} | options
    choices = []

    def loop(run):
        compile_it(run)
        for step in range(steps):
            run.loss(step).backward()
            run.step()
            if not run.is_oracle:
                choices.append(choice_of(run))

    with by_shapes_alone():
        budget = budget_for(share, stage, model, compile_it, **options)
        check(stage, loop, model, recompute="auto", memory_budget=budget, **options)
    return choices


@contextlib.contextmanager
def measuring():
    """Gives a list that gets the peak of the tensors made inside. On a GPU, of all since the last prepare()."""
    peak = []
    if device().type == "cuda":
        yield peak
        peak.append(torch.cuda.max_memory_allocated())
        return
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        yield peak
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = torch.tensor([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())])
    peak.append(changes.cumsum(0).max().item())
