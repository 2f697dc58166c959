"""What only a GPU's allocator sees takes room from activations. The tests stand in for its counts."""

import contextlib
import functools
import gc
from dataclasses import replace
from unittest import mock

import pytest
from budgets import Tower, by_blocks, choice_of, planner_of
from support import by_shapes_alone, on_ranks, start
from test_memory import Deep, adamw, gathers_per_step, held_bytes

import deepcompile
from deepcompile._features.budget import allocator

BUDGET = 900_000
MODEL = functools.partial(Tower, rows=lambda step, rank: {8: 64, 9: 4096}.get(step, 256))


class Job:
    def __init__(self, other_model, eager_loss):
        self.peak, self.failures, self.other_model, self.eager_loss = 0, 0, other_model, eager_loss
        self.run = by_blocks(start(2, MODEL, compiler=None, recompute="auto", memory_budget=BUDGET))
        self.planner = planner_of(self.run)

    def standing(self):
        usage = self.planner.model.usage(self.planner.plan)
        return usage["weights"] + usage["gradients"] + self.other_model

    def step(self, number=0):
        loss = self.run.loss(number)
        held = sum(entry.saved for entry in self.planner.ledger.waiting)
        self.peak = max(self.peak, self.standing() + held + self.eager_loss)
        loss.backward()
        self.run.optimizer.step()
        self.run.optimizer.zero_grad()
        return choice_of(self.run).kept


@contextlib.contextmanager
def settled_job(other_model=0, eager_loss=0):
    gc.collect()
    job = Job(other_model, eager_loss)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(allocator, "read", lambda _: allocator.Reading(job.standing(), job.peak, job.failures))
        patch.setattr(allocator, "reset_peak", lambda _: setattr(job, "peak", 0))
        job.step()
        job.step()
        yield job


@on_ranks(world=1, cpu=True)
def test_another_model_and_an_eager_loss():
    def kept_beside(*others):
        with settled_job(*others) as job:
            kept = job.step()
            assert job.peak <= BUDGET
            return kept

    half = BUDGET // 2
    assert kept_beside(half, half // 2) < kept_beside(half, 0) < kept_beside(0, 0) > kept_beside(0, half)


@on_ranks(world=1, cpu=True)
def test_a_first_step_that_parks_learns_all_that_stands_beside_the_next_ones_peak():
    """The counts lack gradients, for which the memory model allows ever more as backward goes on."""
    budget, other_model, peaks = 20_000_000, 3_000_000, [0]
    model = functools.partial(Tower, depth=24, width=64)
    with by_shapes_alone():
        run = by_blocks(start(3, model, compiler=None, memory_budget=budget, offload_activations="auto"))
    planner = planner_of(run)
    planner.model = replace(planner.model, pools_buckets=False)  # as on a GPU

    def watch(_, args, output):
        held, option = planner.ledger.held - planner.ledger.last.saved, planner.ledger.last.call.options[0]
        usage = planner.model.usage(planner.plan)
        need = usage["weights"] + usage["optimizer state"] * step + other_model + option.peak
        args[0].register_hook(lambda _: peaks.append(need + max(held - planner.parker.gone, 0)))

    for block in run.model.blocks[1:]:
        block.register_forward_hook(watch)
    with mock.patch.object(allocator, "read", lambda _: allocator.Reading(peak=max(peaks))):
        for step in range(2):
            first_of_step = len(peaks)
            run.loss(step).backward()
            run.step()
    assert planner.plan.parked and 0.9 * budget < max(peaks[first_of_step:]) <= budget


@on_ranks(world=1, cpu=True)
def test_a_peak_between_steps_takes_nothing_from_activations():
    with settled_job() as job:
        before, job.peak = job.step(), int(0.97 * BUDGET)
        job.step(8)
        assert job.step() == before


@pytest.mark.parametrize("runs_out", [False, True])
@on_ranks(world=1, cpu=True)
def test_nor_does_a_batch_that_is_given_up(runs_out):
    with settled_job() as job:
        before = job.step()
        if runs_out:
            job.peak, job.failures = 2 * BUDGET, 1
        else:
            with pytest.raises(RuntimeError, match="least that can work"):
                job.step(9)
            job.run.optimizer.zero_grad()
        gc.collect()
        assert [job.step(), job.step()] == [before, before]


@on_ranks(cpu=True)
def test_an_update_that_takes_a_little_more_than_was_thought_leaves_the_weights_resident():
    def resident_after(excess):
        run = start(3, Deep, adamw, compiler=None, memory_budget="1GiB")
        planner, reading = planner_of(by_blocks(run)), [allocator.Reading()]
        with mock.patch.object(allocator, "read", lambda _: reading[0]):
            gathers_per_step(run, 2)
            peak = sum(planner.model.usage(planner.plan).values())
            planner.budget, reading[0] = int(1.25 * peak), allocator.Reading(peak=peak + excess)
            for _ in range(2):
                gathers_per_step(run, 2)
        return planner.plan.resident

    assert resident_after(1000) == resident_after(0) != frozenset()


@on_ranks(cpu=True)
def test_the_state_of_a_resumed_optimizer_counts_once(tmp_path):
    first, resumed = (start(3, Deep, adamw, compiler=None, memory_budget="1GiB") for _ in range(2))
    gathers_per_step(first, 1)
    deepcompile.save(tmp_path, first.model, first.optimizer)
    deepcompile.load(tmp_path, resumed.model, resumed.optimizer)
    with mock.patch.object(allocator, "read", lambda _: allocator.Reading(*[sum(held_bytes(resumed).values())] * 2)):
        gathers_per_step(resumed, 1)
    assert planner_of(resumed).model.unseen == 0
