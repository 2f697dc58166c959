"""offload_params keeps stage 3's shards of weights and gradients on the host, and changes no result."""

import functools
import gc

import pytest
import torch
from budget.budgets import Block, Tower, by_blocks, planner_of
from core.zero.test_bad_input import refused
from core.zero.test_dtypes import write_back_what_was_read
from support import Subject, assert_same, build, by_shapes_alone, check, device, on_ranks, sgd, snapshot, start, train
from support.models import Mlp

import deepcompile
from deepcompile._zero.registry import prepared_state

DEEP = functools.partial(Tower, Block, 24, 64, rows=lambda step, rank: 4)


def adamw(model):
    return torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 0.01, eps=0.01)


def half_frozen():
    model = DEEP()
    model.blocks[::2].requires_grad_(False)
    return model


def accumulate_clip_and_edit(run):
    by_blocks(run)
    for step in range(3):
        with run.no_sync():
            run.loss(step).backward()
        run.loss(step + 10).backward()
        run.record("norm", run.clip(0.5))
        run.step()
        with run.gathered(), torch.no_grad():
            for block in run.model.blocks[:2]:
                block.up.weight.mul_(0.9)


@pytest.mark.parametrize(("world", "offload_optimizer"), [(1, False), (2, True)])
def test_accumulation_clipping_and_edits(ranks, world, offload_optimizer):
    options = {"compiler": None, "offload_params": True, "offload_optimizer": offload_optimizer}
    ranks.run(check, 3, accumulate_clip_and_edit, half_frozen, adamw, world=world, **options)


@on_ranks()
def test_bf16_gives_the_same_bits_as_on_the_device_and_gradients_stay_in_one_place():
    weights = []
    for is_hosted in (False, True):
        run = start(3, half_frozen, adamw, None, param_dtype=torch.bfloat16, offload_params=is_hosted)
        state, places = prepared_state(run.model, "the test"), set()
        bucket = next(index for index, each in enumerate(state.layout.buckets) if each.trainable)
        for step in range(4):
            for micro_batch in range(1 + step % 3):
                run.loss(step + 10 * micro_batch).backward()
            places.add(state.runtime.bucket(bucket).reduced)  # kept, so that no address comes twice by chance
            run.clip(0.5)
            run.step()
        weights.append(run.weights())
        assert len({each.data_ptr() for each in places}) == (1 if is_hosted else 4)
    assert_same(weights[1], weights[0], tolerance=0)


@on_ranks(1)
def test_a_kept_gradient_returns_to_the_device_with_its_bucket():
    run = start(3, Mlp, adamw, None, offload_params=True)
    state = prepared_state(run.model, "the test")
    run.loss(0).backward()
    before, on_host = snapshot(run.grads()), state.runtime.bucket(0).reduced
    state.weights.placement.move(state, away=(), hosted=())
    assert state.runtime.bucket(0).reduced.data_ptr() != on_host.data_ptr()
    assert_same(run.grads(), before, tolerance=0)


@on_ranks()
def test_writing_back_what_was_read_spares_the_masters():
    write_back_what_was_read(3, offload_optimizer=True, offload_params=True)


@on_ranks()
def test_loading_on_rank_0_and_resuming(tmp_path):
    plain = start(3, Mlp, adamw, None)
    with torch.device("meta"):
        empty = Mlp()
    model = empty if plain.rank else build(Mlp)
    hosted = Subject(model, adamw(model), 3, None, offload_params=True, device=device())
    for run in (plain, hosted):
        train(run, 2)
    deepcompile.save(tmp_path, hosted.model, hosted.optimizer)
    resumed = start(3, Mlp, adamw, None, offload_params=True, offload_optimizer=True)
    deepcompile.load(tmp_path, resumed.model, resumed.optimizer)
    for run in (plain, resumed):
        train(run, 2)
    assert_same(resumed.weights(), plain.weights())


@on_ranks()
def test_auto_hosts_only_what_must_go_and_frozen_weights_first():
    options = {"compiler": None, "offload_optimizer": "auto", "bucket_mb": 1}
    model = planner_of(start(3, half_frozen, adamw, **options)).model
    budget = int(0.9 * sum(model.least(()).values()))
    with pytest.raises(ValueError, match="use offload_params"):
        start(3, half_frozen, adamw, memory_budget=budget, **options)

    def loop(run):
        train(by_blocks(run))
        if not run.is_oracle:
            hosted = planner_of(run).plan.hosted
            assert hosted and not any(model.layout.buckets[index].trainable for index in hosted)
            assert prepared_state(run.model, "the test").weights.placement.hosted == hosted

    with by_shapes_alone():
        check("auto", loop, half_frozen, adamw, compiler=None, bucket_mb=1, memory_budget=budget)


@pytest.mark.parametrize(("stage", "value"), [(2, True), (3, "cpu")])
@on_ranks()
def test_a_wrong_stage_or_value_is_refused(stage, value):
    optimizer = sgd(model := build(Mlp))
    with refused("offload_params", model, optimizer):
        deepcompile.prepare(model, optimizer, zero_stage=stage, offload_params=value)


def late_loop(run):
    """Nothing in the loop makes the host wait, so the next gathers start while an update or an edit is still queued."""
    delay = functools.partial(torch.cuda._sleep, 100_000_000)  # about 50 ms
    batches = [[run.batch(step, rank) for rank in range(run.world)] for step in range(4)]
    by_blocks(run)
    for step, by_rank in enumerate(batches):
        for _ in range(2):
            run.mean(lambda rank, by_rank=by_rank: run.forward(*by_rank[rank])).backward()
            delay()
        run.clip(0.5)
        delay()
        run.optimizer.step()
        run.optimizer.zero_grad()
        if step == 2:
            with run.gathered(), torch.no_grad():
                delay()
                run.model.blocks[0].up.weight.mul_(0.9)
    run.record("weight", run.weights())


@pytest.mark.gpu
@pytest.mark.parametrize("world", [1, 2])
def test_no_race_when_the_device_is_late(ranks, world):
    ranks.run(check, 3, late_loop, half_frozen, adamw, world=world, compiler=None, offload_params=True)


@pytest.mark.gpu
@on_ranks(1)
def test_a_model_that_is_larger_than_its_peak_with_copies_slower_than_compute():
    model = functools.partial(Tower, Block, 32, 2048, rows=lambda step, rank: 4)  # 4 GiB
    weights = []
    for is_hosted in (False, True):
        torch.manual_seed(0)
        module, before = model(), torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        options = {"offload_params": is_hosted, "device": device()}
        run = by_blocks(Subject(module, torch.optim.SGD(module.parameters(), 1e-6), 3, None, **options))
        for step in range(3):
            for micro_batch in range(1 + step):
                run.loss(step + 10 * micro_batch).backward()
            run.optimizer.step()
            run.optimizer.zero_grad()
        assert (torch.cuda.max_memory_allocated() - before < 2 * 2**30) == is_hosted
        weights.append(snapshot(run.weights()))
        del run, module
        gc.collect()
    assert_same(weights[1], weights[0], tolerance=0)
