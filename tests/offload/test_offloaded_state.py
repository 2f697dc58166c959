"""offload_optimizer=True keeps masters and optimizer state on the host, and changes no result."""

import pytest
import torch
from core.zero.test_bad_input import refused
from core.zero.test_dtypes import write_back_what_was_read
from core.zero.test_kernels import adam_of, clipped_steps
from core.zero.test_optimizers import EDITS, check_edit_of_adams_state
from support import build, check, on_ranks, sgd
from support.models import Heads, Mlp

import deepcompile


@on_ranks()
def test_clipped_steps_of_adam():
    check(2, clipped_steps, Heads, adam_of(torch.optim.AdamW), compiler=None, offload_optimizer=True)


@pytest.mark.parametrize("edit", EDITS)
@on_ranks()
def test_edits_of_adams_state(edit):
    check_edit_of_adams_state(2, edit, offload_optimizer=True)


@pytest.mark.parametrize("stage", [2, 3])
@on_ranks()
def test_writing_back_what_was_read_spares_the_masters(stage):
    write_back_what_was_read(stage, offload_optimizer=True)


@on_ranks()
def test_a_wrong_value_is_refused():
    optimizer = sgd(model := build(Mlp))
    with refused("offload_optimizer", model, optimizer):
        deepcompile.prepare(model, optimizer, offload_optimizer="cpu")


@pytest.mark.gpu
@on_ranks()
def test_offloaded_state_is_back_when_the_step_returns():
    def loop(run):
        for step in range(4):
            run.loss(step).backward()
            torch.cuda._sleep(100_000_000)  # about 50 ms
            run.optimizer.step()
            for entry in run.optimizer.state.values():
                entry["exp_avg"].neg_()
            run.optimizer.zero_grad()
        run.record("weights", run.weights())

    def adam(model):
        return torch.optim.Adam(model.parameters(), 0.05, eps=0.01)

    check(2, loop, optimizer=adam, compiler=None, offload_optimizer=True)
