"""Debug mode turns a hang or a silent drift into an error on every rank."""

import os
import re
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import ALONE, MODES, STAGES, TINY_BUCKET_MB, against_eager, device, on_ranks, start, train
from support.models import Decoder, Heads

from deepcompile._zero.registry import states_of

dc = torch.ops.dc


def start_debugging(stage, **options):
    """The backend alone reads the variable at its first backward."""
    with mock.patch.dict(os.environ, DEEPCOMPILE_DEBUG="1"):
        run = start(stage, bucket_mb=TINY_BUCKET_MB, **options)
        train(run, steps=2)
    return run


def assert_the_group_works():
    dist.all_reduce(one := torch.ones(1, device=device()))
    assert one.item() == dist.get_world_size()


@against_eager(STAGES, world=3, model=Decoder, debug=True, bucket_mb=TINY_BUCKET_MB)
def test_poison_never_reaches_a_right_program(run):
    train(run)


@against_eager([0, 1, 2], model=Heads, debug=True, bucket_mb=TINY_BUCKET_MB)
def test_unused_parameters_are_no_mismatch(run):
    train(run)


@pytest.mark.parametrize("stage", MODES)
@on_ranks()
def test_an_extra_backward_is_an_error_on_every_rank(stage):
    run = start_debugging(stage)
    run.loss(0).backward()
    with pytest.raises(RuntimeError, match="different collective calls") as error:
        run.loss(1).backward() if run.rank == 1 else run.optimizer.step()
    assert "rank 0: optimizer.step()" in str(error.value)
    assert re.search(r"rank 1: .*bucket \d \(.*last\.", str(error.value))
    assert_the_group_works()
    run.optimizer.zero_grad()
    train(run, steps=2)


@pytest.mark.parametrize("stage", MODES)
@on_ranks()
def test_the_first_non_finite_gradient_is_named_with_its_rank(stage):
    run = start_debugging(stage)
    run.model.first.bias.register_hook(lambda grad: grad / 0 if run.rank == 1 else grad)
    with pytest.raises(RuntimeError, match=r"rank 1: the first non-finite gradient is that of first\.bias") as error:
        run.loss(0).backward()
    assert "rank 0" not in str(error.value)
    assert_the_group_works()


@on_ranks()
def test_an_fp16_overflow_is_only_a_warning():
    run = start_debugging(2, param_dtype=torch.float16)
    with pytest.warns(UserWarning, match="non-finite gradient"):
        (run.loss(0).float() * 2.0**30).backward()


@pytest.mark.parametrize("stage", [ALONE, 0])
@on_ranks()
def test_replicas_that_part_are_named(stage):
    run = start_debugging(stage)
    run.optimizer.param_groups[0]["weight_decay"] = run.rank
    with pytest.raises(RuntimeError, match=r"weights differ after step 3: rank 0 has first\.weight .* rank 1"):
        train(run, steps=2)


@on_ranks()
def test_weights_are_poisoned_before_their_wait_and_after_their_release():
    run = start(3, debug=True, bucket_mb=TINY_BUCKET_MB)
    expected, param = run.weights()["last.weight"], run.model.last.weight
    whole = dc.allgather_param(param.handle, param.shape, param.stride(), param.dtype)
    assert whole.isnan().all()
    assert torch.equal(dc.wait_allgather(whole, param.handle).cpu(), expected)
    dc.release_param(whole, param.handle)
    train(run, steps=1)
    assert whole.isnan().all()


@on_ranks()
def test_a_gradient_buffer_is_poisoned_until_its_slots_are_written():
    run = start(1, Heads, debug=True)
    with run.no_sync():  # keeps the local buffer
        run.loss(0).backward()
    (state,) = states_of(run.model.parameters())
    written = ("trunk.", f"heads.{'ab'[run.rank]}.")
    for slot in state.layout.slots:
        local = slot.view(state.runtime.bucket(slot.bucket).local)
        assert (local.isfinite() if slot.name.startswith(written) else local.isnan()).all(), slot.name
    assert run.clip(1.0).isfinite()  # neither an unwritten slot nor the padding is sent as NaN


@pytest.mark.parametrize("stage", STAGES)
@on_ranks()
def test_switched_off_it_compares_and_checks_nothing(stage):
    for debug in (False, True):
        run = start(stage, debug=debug, bucket_mb=TINY_BUCKET_MB)
        assert states_of(run.model.parameters())[0].config.debug is debug
        train(run, steps=3)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            run.loss(0).backward()
            run.optimizer.step()
        names = "\n".join(event.name for event in profile.events())
        for check in ("agree on the reduction of", "non-finite", "aten::isfinite"):
            assert (check in names) is debug, check
