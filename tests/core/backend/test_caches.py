"""A warm cache is used, and never serves a graph made for another backend, stage, layout, rank or constant."""

import os
import shutil

import pytest
import torch
import torch.nn.functional as F
from support import (
    ALONE,
    TINY_BUCKET_MB,
    Oracle,
    assert_same,
    build,
    check,
    compiled,
    device,
    on_ranks,
    sgd,
    start,
    train,
)
from support.models import WIDTH, Block, Mlp, Stack, randn
from torch._dynamo.utils import counters

import deepcompile
from deepcompile._backend.records import records_of


def plain_inductor_gives_local_gradients():
    model, plain = build(Mlp), build(Mlp)
    run, expected = Oracle(model, sgd(model)), Oracle(plain, None)
    batch = run.batch(0, run.rank)
    torch.compile(model)(*batch).backward()
    plain(*batch).backward()
    assert_same(run.grads(), expected.grads())
    run.step()


def in_cache(folder, function, *args, **kwargs):
    """Call `function` as a new process would, and count the graphs that it had to compile."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder)
    counters.clear()
    function(*args, **kwargs)
    graphs = counters["aot_autograd"]
    assert graphs["total"] > 0
    return graphs["total"] - graphs["autograd_cache_hit"]


@pytest.mark.slow
def test_one_cache_folder_serves_plain_inductor_and_every_stage(ranks, tmp_path):
    def compilations(stage, world=2, **options):
        return sum(ranks.run(in_cache, tmp_path, check, stage, compiler="inductor", world=world, **options))

    ranks.restart()  # a process that has had a budget compiles by levels, under other keys
    assert sum(ranks.run(in_cache, tmp_path, plain_inductor_gives_local_gradients)) > 0
    assert compilations(ALONE) > 0
    for stage in (2, 3):
        compilations(stage)
        compilations(stage, world=3)
        compilations(stage, bucket_mb=TINY_BUCKET_MB)
    ranks.restart()
    assert [compilations(stage) for stage in (ALONE, 2, 3)] == [0, 0, 0]
    assert sum(ranks.run(in_cache, tmp_path, plain_inductor_gives_local_gradients)) == 0
    ranks.restart()  # torch remembers paths in the folder


@pytest.mark.slow
@on_ranks()
def test_plain_inductor_beside_a_prepared_model_is_unaffected():
    settings = torch._inductor.config.get_config_copy(), torch._functorch.config.get_config_copy()
    run = start(2, compiler="inductor")
    run.loss(0).backward()
    plain_inductor_gives_local_gradients()
    run.step()
    assert settings == (torch._inductor.config.get_config_copy(), torch._functorch.config.get_config_copy())


class Skipping(Block):
    def forward(self, x):
        kept = x.new_empty(len(x), 1).bernoulli_(1 - self.rate)
        return x + self.linear(x) * kept.div_(1 - self.rate)


def stochastic_depth():
    def model():
        stack = Stack(0)
        for rate in (0.1, 0.2, 0.3, 0.4):
            stack.blocks.append(Skipping())
            stack.blocks[-1].rate = rate
        return stack

    def loop(run):
        if not run.is_oracle:
            deepcompile.compile_blocks(run.model, options={"fallback_random": True})
        train(run)

    check(2, loop, model, compiler=None)


def numbers_that_change():
    def function(x, number):
        return F.rms_norm(x * number, (WIDTH,), eps=number + 1e-3)

    x = randn(0, 0, 4, WIDTH).to(device())
    for kind in (float, lambda number: torch.tensor(number, dtype=torch.float64)):
        fast = compiled(function, "inductor")
        for number in map(kind, (0.1, 0.2, 0.3)):
            assert_same(fast(x, number), function(x, number))


@pytest.mark.slow
@pytest.mark.parametrize("program", [stochastic_depth, numbers_that_change])
def test_no_graph_is_served_for_other_numbers(ranks, tmp_path, program):
    for _ in ("cold", "warm"):
        ranks.run(in_cache, tmp_path, program, world=1)
    ranks.restart()


class TwoLosses(Mlp):
    def forward(self, x):
        hidden = self.first(x).tanh()
        return hidden.sum(), self.last(hidden).square().mean()


def one_of_two_losses():
    def loop(run):
        run.loss(0, lambda x: run.forward(x)[0]).backward()
        run.step()
        assert run.is_oracle or ["backward" in each.listings for each in records_of(run.model.parameters())] == [True]

    check(2, loop, TwoLosses, compiler="inductor")


@pytest.mark.slow
def test_a_cached_graph_knows_its_unused_outputs_even_if_its_record_is_lost(ranks, tmp_path):
    def compilations():
        return sum(ranks.run(in_cache, tmp_path, one_of_two_losses, world=1))

    compilations()
    shutil.rmtree(tmp_path / "deepcompile")
    compilations()
    assert compilations() == 0
    ranks.restart()
