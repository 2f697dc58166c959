"""Gradients and weights match one eager process."""

import pytest
import torch
import torch.distributed as dist
from support import (
    ALONE,
    MODES,
    STAGES,
    TINY_BUCKET_MB,
    against_eager,
    check,
    compiled,
    device,
    on_ranks,
    train,
)
from support.models import Decoder, Mlp, Ragged, Stack

import deepcompile


@pytest.mark.parametrize(("stage", "world"), [*((stage, 2) for stage in MODES), (2, 1), (2, 3), (3, 1), (3, 3)])
def test_a_decoder_under_inductor(ranks, world, stage):
    options = {"compile_args": {"fullgraph": True}, "bucket_mb": 8 * TINY_BUCKET_MB}
    ranks.run(check, stage, model=Decoder, compiler="inductor", world=world, **options)


@against_eager([ALONE, 2, 3], model=Decoder)
def test_the_default_bucket_size(run):
    train(run)


@against_eager(STAGES, model=Decoder, compiler=None)
def test_a_prepared_model_that_is_never_compiled(run):
    train(run)


@against_eager([ALONE, 3], model=Stack, compiler=None)
def test_compiling_in_place(run):
    if not run.is_oracle:
        run.model.compile(backend="deepcompile", options={"compiler": "eager"})
    train(run)


@against_eager([ALONE, 3], model=Stack, compiler=None)
def test_compiling_a_function_that_calls_the_model(run):
    run.forward = run.model if run.is_oracle else compiled(lambda x: run.model(x))
    train(run)


@against_eager([ALONE, 3], model=Ragged, compile_args={"dynamic": True})
def test_dynamic_shapes(run):
    train(run)


@pytest.mark.parametrize("stage", [0, 3])
@on_ranks(world=3, cpu=True)
def test_a_process_group_trains_apart_from_the_other_ranks(stage):
    groups = [dist.new_group([1, 2]), dist.new_group([0])]
    group = groups[dist.get_rank() == 0]
    steps = 2 + dist.get_world_size(group)  # unequal, so a collective on the world would not pair up
    check(stage, lambda run: train(run, steps), process_group=group)


@pytest.mark.parametrize("stage", [ALONE, 3])
@on_ranks(world=1, group=False)
def test_init_distributed_makes_a_world_of_one_without_a_launcher(stage):
    made = deepcompile.init_distributed("gloo" if device().type == "cpu" else None)
    group = dist.group.WORLD
    assert isinstance(made, torch.device) and dist.get_world_size() == 1
    deepcompile.init_distributed()
    assert dist.group.WORLD is group
    check(stage, model=Mlp)
