"""Trainer shows a checkpoint, and removes older ones, only once its background save has committed."""

import contextlib
import os

import pytest
import torch
from checkpoint_models import held_writer
from support import assert_same, on_ranks
from support.pretrained import tied
from test_background_integrations import DECOUPLED, disk_full_on_rank_1, shown
from test_trainer import EVALUATING, trainer
from trainers import assert_same_run, saved

BACKGROUND = {"zero_stage": 3, "background_saves": True}


def during_second_save(ours, context, look=lambda: None):
    """The saves are at steps 2 and 4."""
    from transformers import TrainerCallback

    stack = contextlib.ExitStack()

    class Watch(TrainerCallback):
        def on_step_begin(self, args, state, control, **kwargs):
            if state.global_step == 3:
                ours._zero_saves.wait_alone()
                stack.enter_context(context)

        def on_save(self, args, state, control, **kwargs):
            if state.global_step == 4:
                look()
                stack.close()

    ours.add_callback(Watch)


@on_ranks()
def test_rotation_follows_the_commit(tmp_path):
    ours, seen = trainer(tied, tmp_path, {"config": DECOUPLED}, save_total_limit=1), []
    during_second_save(ours, held_writer(), lambda: seen.extend(shown(tmp_path)))
    ours.train()
    assert seen == ["checkpoint-2"] and os.listdir(tmp_path) == ["checkpoint-4"]
    assert torch.load(tmp_path / "checkpoint-4/training_args.bin", weights_only=False).save_total_limit == 1


@on_ranks()
def test_a_run_resumes_from_before_a_failed_save(tmp_path):
    expected = trainer(tied, tmp_path / "blocking", {"zero_stage": 3})
    expected.train()
    failing = trainer(tied, tmp_path / "run", BACKGROUND, save_total_limit=1)
    with contextlib.ExitStack() as later, pytest.raises(RuntimeError, match="rank 1: disk full"):
        during_second_save(failing, disk_full_until(later))
        failing.train()
    assert shown(tmp_path / "run") == ["checkpoint-2"]
    resumed = trainer(tied, tmp_path / "run", BACKGROUND)
    resumed.train(resume_from_checkpoint=True)
    assert sorted(os.listdir(tmp_path / "run")) == ["checkpoint-2", "checkpoint-4"]
    torch.distributed.barrier()
    assert_same_run(resumed, expected, 1e-6)


@contextlib.contextmanager
def disk_full_until(later):
    """From when it is entered until the stack `later` closes."""
    later.enter_context(disk_full_on_rank_1())
    yield


@on_ranks()
def test_the_best_model_is_loaded_at_the_end(tmp_path):
    results = []
    for name, zero in (("blocking", {"zero_stage": 3}), ("background", BACKGROUND)):
        for greater in (False, True):  # so the best is once the last checkpoint, and once an earlier one
            changes = {"load_best_model_at_end": True, "greater_is_better": greater, "save_total_limit": 1}
            ours = trainer(tied, folder := tmp_path / f"{name}{greater}", zero, **EVALUATING, **changes)
            ours.train()
            results.append((shown(folder), saved(ours)))
    assert results[0][0] != results[1][0]
    for (names, weights), (expected_names, expected) in zip(results[2:], results[:2], strict=True):
        assert names == expected_names
        assert_same(weights, expected, tolerance=0)


@on_ranks(1)
def test_pushing_to_the_hub_is_refused(tmp_path):
    with pytest.raises(ValueError, match="Leave out push_to_hub"):
        trainer(tied, tmp_path, BACKGROUND, push_to_hub=True)
