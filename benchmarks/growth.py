"""How costs grow with the parameter tensors, the steps and the ranks. One process plays rank 0 of a fake 8.

The models are tiny and skip Inductor, so that a step is host time alone. Times are CPU time.
"""

import argparse
import contextlib
import gc
import resource
import time
import timeit
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import models
import torch
import torch.distributed as dist
from contenders import CONTENDERS
from settings import SETTINGS
from torch.testing._internal.distributed.fake_pg import FakeStore

from deepcompile._backend import rewriter
from deepcompile._features.budget.link import Link
from deepcompile._features.budget.memory import MemoryModel
from deepcompile._features.budget.options import BudgetOptions
from deepcompile._features.budget.search import Search
from deepcompile._features.budget.simulation import Job
from deepcompile._features.budget.speed import Speed
from deepcompile._zero.config import Config
from deepcompile._zero.layout import make_layout
from deepcompile._zero.specs import specs_of

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@contextlib.contextmanager
def timing_passes() -> Iterator[list[float]]:
    """Collects the seconds of all that deepcompile adds to a compilation."""
    seconds = []

    def timed(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            began = time.process_time()
            result = function(*args)
            seconds.append(time.process_time() - began)
            return result

        return call

    names = ("run_passes", "gather_again_in_backward")
    with mock.patch.multiple(rewriter, **{name: timed(getattr(rewriter, name)) for name in names}):
        yield seconds


def held_mib() -> str:
    gc.collect()
    process = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 2**20
    return f"{process:.1f}" + (f" and {torch.cuda.memory_allocated() / 2**20:.3f} on the GPU" * (DEVICE == "cuda"))


def train(contender: str, name: str) -> None:
    torch.compiler.reset()
    with torch.device(DEVICE):
        model, batch = models.build(name, 32, 0)
    trainer = CONTENDERS[contender].build(model, replace(SETTINGS["fake8"], device=DEVICE, compiler="eager"))

    def step() -> None:
        trainer.backward(batch, True)
        trainer.update()

    with timing_passes() as seconds:
        step()
    step_ms = min(timeit.repeat(step, timer=time.process_time, repeat=10, number=5)) / 5 * 1e3
    print(f"{contender}, {len(list(model.parameters()))} tensors: passes {sum(seconds):.2f} s, step {step_ms:.1f} ms")
    if name == "tiny":
        before = held_mib()
        timeit.timeit(step, number=1000)
        print(f"  MiB held: {before}; 1,000 steps later {held_mib()}")


def plan(ranks: int) -> None:
    config = Config(zero_stage=3, param_dtype=torch.bfloat16)
    with torch.device("meta"):
        model = models.Llama(models.SHAPES["70b"])
    specs = specs_of(model, [torch.optim.AdamW(model.parameters())], config)

    def make() -> None:
        layout = make_layout(specs, config, "cuda", ranks)
        count, link = len(layout.buckets), Link(20e-6, 200e9)
        memory = MemoryModel(layout, config, BudgetOptions(), dict.fromkeys(range(count), 2), True)
        job = Job(memory, Speed(), link, link, 0.5, 1.0, [2] * count)
        Search(job, (), sum(memory.least(()).values()) + 20 * 2**30).best()

    seconds = min(timeit.repeat(make, timer=time.process_time, number=1))
    print(f"layout and plans of a 70B model for {ranks} ranks: {seconds * 1e3:.0f} ms")


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    torch.set_num_threads(1)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=8)
    for contender in ("stage2", "stage3"):
        for name in ("tiny", "deep"):
            train(contender, name)
    for ranks in (8, 1024):
        plan(ranks)


if __name__ == "__main__":
    main()
