"""A step in which the rank used every trainable parameter never makes the host wait for the device."""

import contextlib

import pytest
import torch
from support import ALONE, MODES, TINY_BUCKET_MB, check
from support.models import Stack

pytestmark = pytest.mark.gpu


@contextlib.contextmanager
def host_syncs_raise():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def loop(run):
    batches = [[run.batch(step, rank) for rank in range(run.world)] for step in range(5)]
    for step, batch in enumerate(batches):
        with host_syncs_raise() if step >= 2 and not run.is_oracle else contextlib.nullcontext():
            for quiet in (run.stage != ALONE, False):
                with run.no_sync() if quiet else contextlib.nullcontext():
                    run.mean(lambda rank, batch=batch: run.forward(*batch[rank])).backward()
            if run.stage != ALONE:
                run.clip(0.1)
            run.optimizer.step()
            run.optimizer.zero_grad()
    run.record("weight", run.weights())


def adamw(model):
    return torch.optim.AdamW(model.parameters(), 0.01, eps=0.01)


@pytest.mark.parametrize(("stage", "world"), [*((stage, 2) for stage in MODES), (2, 1), (3, 1)])
def test_a_step_makes_no_host_sync(ranks, stage, world):
    ranks.run(check, stage, loop, Stack, adamw, compiler="inductor", bucket_mb=3 * TINY_BUCKET_MB, world=world)


def host_runs_ahead(run):
    """The debug mode misses waits on events, so also see that the device is still busy after the step."""
    batch = [run.batch(0, rank) for rank in range(run.world)]
    for step in range(4):
        asleep = torch.cuda.Event()
        if step == 3 and not run.is_oracle:
            torch.cuda._sleep(4_000_000_000)  # about two seconds
            asleep.record()
        run.mean(lambda rank: run.forward(*batch[rank])).backward()
        run.clip(0.1)
        run.optimizer.step()
        run.optimizer.zero_grad()
    assert run.is_oracle or not asleep.query()
    run.record("weight", run.weights())


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_the_host_finishes_a_step_while_the_device_sleeps(ranks, stage):
    ranks.run(check, stage, host_runs_ahead, Stack, adamw, compiler="inductor")
