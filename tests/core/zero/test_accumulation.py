"""Any number of backwards a step, with and without `no_sync`."""

import pytest
import torch
from support import ALONE, STAGES, TINY_BUCKET_MB, against_eager, assert_same, on_ranks, start
from support.models import Heads

from deepcompile._zero.registry import prepared_state


@against_eager([ALONE, 0, 2, 3], bucket_mb=TINY_BUCKET_MB)
def test_one_three_then_two_backwards(run):
    for step, count in enumerate([1, 3, 2]):
        for turn in range(count):
            run.loss(10 * step + turn).backward()
        run.step()


@against_eager(STAGES, model=Heads, bucket_mb=TINY_BUCKET_MB)
def test_no_sync_for_all_but_the_last_backward(run):
    for step, count in enumerate([1, 3, 2]):
        for turn in range(count - 1):
            with run.no_sync():
                run.loss(10 * step + turn + 1).backward()
        run.loss(10 * step).backward()
        run.step()


@on_ranks()
def test_a_prepared_model_has_ddps_no_sync():
    run = start(0)
    with run.model.no_sync():
        run.loss(0).backward()
    assert prepared_state(run.model, "the test").runtime.bucket(0).reduces == 0
    run.loss(1).backward()
    assert prepared_state(run.model, "the test").runtime.bucket(0).reduces == 1


@pytest.mark.parametrize("then", ["step", "clip", "stock clip", "zero_grad", "read", "zeros"])
@against_eager([0, 1, 2], bucket_mb=TINY_BUCKET_MB, compiler=None)
def test_straight_after_a_no_sync_backward(run, then):
    for step in range(3):
        if step == 1:
            run.loss(20).backward()
        with run.no_sync():
            run.loss(step).backward()
        if then == "clip":
            run.record("norm", run.clip(0.05))
        elif then == "stock clip":
            run.record("norm", torch.nn.utils.clip_grad_norm_(run.model.parameters(), 0.05))
        elif then == "zeros":
            run.model.zero_grad(set_to_none=False)
        elif then != "step":
            run.model.zero_grad() if then == "zero_grad" else run.record("gradient", run.grads())
            run.loss(step + 10).backward()
        run.optimizer.step()
        run.optimizer.zero_grad()
        run.record("weight", run.weights())


@against_eager([0, 1])
def test_ranks_make_unequal_numbers_of_no_sync_backwards(run):
    for step in range(3):
        with run.no_sync():
            for rank in range(run.world) if run.is_oracle else [run.rank]:
                for turn in range(2 * rank):
                    loss = run.forward(*run.batch(10 + turn, rank))
                    (loss / run.world if run.is_oracle else loss).backward()
        run.loss(step).backward()
        run.step()


@against_eager([ALONE, 0, 1, 2])
def test_no_sync_around_the_forward_or_the_backward_only(run):
    for step in range(3):
        with run.no_sync():
            loss = run.loss(step)
        loss.backward()
        loss = run.loss(step + 10)
        with run.no_sync():
            loss.backward()
        run.step()


@pytest.mark.parametrize("stage", [0, 2])
@on_ranks()
def test_one_batch_repeated_at_learning_rate_zero_keeps_its_norm(stage):
    run = start(stage, optimizer=lambda model: torch.optim.AdamW(model.parameters(), lr=0), compiler=None)
    norms = []
    for count in [1, 4, 2, 1]:
        for _ in range(count):
            (run.loss(0) / count).backward()
        norms.append(run.clip(0.01))
        run.step()
    assert norms[0] > 0.01
    assert_same(torch.stack(norms), norms[0].expand(4))
