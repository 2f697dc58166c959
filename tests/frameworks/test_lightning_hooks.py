"""Lightning's hooks, callbacks and signals have the effect that they have under DDP."""

import contextlib
import os
import signal
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import assert_same, on_ranks
from support.models import WIDTH
from test_lightning import batches, module_class, start

import deepcompile

uncompiled = torch.compiler.set_stance("force_eager")


def drop_the_optimizers(checkpoint):
    checkpoint["optimizer_states"] = []


def drop_the_state(checkpoint):
    checkpoint["optimizer_states"][0]["state"] = {}


def edit_a_rate_and_a_weight(checkpoint):
    checkpoint["optimizer_states"][0]["param_groups"][0]["lr"] = 0.2
    checkpoint["state_dict"]["stack.blocks.1.linear.bias"] = torch.ones(WIDTH)


def resumed_with(folder, zero, hook, edit):
    for epochs in (1, 2):
        trainer, model = start(folder, zero, epochs)
        setattr(model, hook, edit)
        trainer.fit(model, batches(), ckpt_path="last")
    return deepcompile.full_state_dict(model)


@pytest.mark.parametrize(
    ("hook", "edit"),
    [
        ("on_load_checkpoint", drop_the_optimizers),
        ("on_save_checkpoint", drop_the_state),
        ("on_load_checkpoint", edit_a_rate_and_a_weight),
        ("on_save_checkpoint", edit_a_rate_and_a_weight),
    ],
)
@on_ranks()
@uncompiled
def test_edits_of_a_checkpoint_count(tmp_path, hook, edit):
    expected = resumed_with(tmp_path / "ddp", None, hook, edit)
    assert_same(resumed_with(tmp_path / "zero", {"zero_stage": 3}, hook, edit), expected)


@on_ranks()
@uncompiled
def test_a_part_of_the_state_can_be_edited_only_once_training_starts(tmp_path):
    for edit in (lambda state: state.pop(0, None), lambda state: state[0]["exp_avg"].zero_()):
        with pytest.raises(RuntimeError, match="on_load_checkpoint"):
            resumed_with(
                tmp_path, {}, "on_load_checkpoint", lambda all, edit=edit: edit(all["optimizer_states"][0]["state"])
            )
    results = []
    for name, zero in (("ddp", None), ("zero", {"zero_stage": 3})):  # as the error advises
        for epochs in (1, 2):
            trainer, model = start(tmp_path / name, zero, epochs)
            model.on_train_start = lambda t=trainer: [
                each["exp_avg"].zero_() for each in t.optimizers[0].state.values()
            ]
            trainer.fit(model, batches(), ckpt_path="last")
        results.append(deepcompile.full_state_dict(model))
    assert_same(results[1], results[0])


@on_ranks()
@uncompiled
def test_pruning_at_stage_3(tmp_path):
    from lightning.pytorch.callbacks import ModelPruning

    class InAnotherOrder(ModelPruning):
        """As a set of strings has on each rank."""

        def on_save_checkpoint(self, trainer, module, checkpoint):
            for param in list(module.parameters())[:: 1 if trainer.global_rank else -2]:
                param.sum()
            super().on_save_checkpoint(trainer, module, checkpoint)

    results = []
    for name, zero in (("ddp", None), ("zero", {"zero_stage": 3})):
        for epochs in (2, 3):
            trainer, model = start(tmp_path / name, zero, epochs)
            # On a CPU, DDP's weights become the ticket's own memory, so a second reset does nothing there.
            options = {"parameter_names": ["weight"], "use_lottery_ticket_hypothesis": lambda epoch: epoch == 0}
            trainer.callbacks.insert(0, InAnotherOrder("l1_unstructured", amount=0.2, **options))
            trainer.fit(model, batches(), ckpt_path="last")
        results.append(deepcompile.full_state_dict(model))
    assert_same(results[1], results[0])


@on_ranks()
@uncompiled
def test_buffers_follow_ddp(tmp_path):
    results = []
    for name, zero in (("ddp", None), ("zero", {"zero_stage": 3})):
        model = module_class()()
        model.stack.blocks.insert(0, torch.nn.BatchNorm1d(WIDTH))
        trainer, _ = start(tmp_path / name, zero, 1, model=model)
        trainer.fit(model, batches(), batches())
        results.append(dict(model.named_buffers()) | {"loss": trainer.callback_metrics["loss"]})
    assert_same(results[1], results[0])


def under_slurm(folder, number=None, callbacks=(), background=False):
    """The signal reaches rank 0 before its fourth batch, and rank 1 in the middle of the fifth."""
    from lightning.pytorch.plugins.environments import SLURMEnvironment
    from lightning.pytorch.plugins.io import AsyncCheckpointIO

    rank, world = dist.get_rank(), dist.get_world_size()
    job = {"NTASKS": world, "PROCID": rank, "NODEID": rank, "LOCALID": 0, "JOB_ID": 7, "JOB_NAME": "job"}
    os.environ.update({f"SLURM_{name}": str(value) for name, value in job.items()}, SLURM_NTASKS_PER_NODE="1")
    plugins = [SLURMEnvironment(requeue_signal=signal.SIGUSR2)]  # the pool uses SIGUSR1
    plugins += [AsyncCheckpointIO()] * background
    options = {"plugins": plugins, "callbacks": list(callbacks), "enable_checkpointing": bool(callbacks)}
    trainer, model = start(folder, {"zero_stage": 3}, 2, default_root_dir=folder, **options)

    def send(*_):
        if number and trainer.fit_loop.total_batch_idx == 3 + rank:
            signal.raise_signal(number)

    setattr(model, "on_after_backward" if rank else "on_train_batch_start", send)
    return trainer, model


@pytest.mark.parametrize("background", [False, True])
@on_ranks()
@uncompiled
def test_a_requeued_job_saves_and_resumes(tmp_path, background):
    def requeue(command):
        assert command == ["scontrol", "requeue", "7"] and (tmp_path / "hpc_ckpt_1.ckpt").exists()
        return 0

    trainer, model = under_slurm(tmp_path, signal.SIGUSR2, background=background)
    with mock.patch("lightning.pytorch.trainer.connectors.signal_connector.call", side_effect=requeue) as scontrol:
        trainer.fit(model, batches())
    assert scontrol.call_count == (dist.get_rank() == 0)
    assert resumed_step(tmp_path) == 2
    if dist.get_rank() == 0:  # as the first release named it
        checkpoint = torch.load(file := tmp_path / "hpc_ckpt_1.ckpt")
        (tmp_path / checkpoint["deepcompile_shards"]).rename(old := tmp_path / f"{file.name}.shards-0123456789abcdef")
        torch.save(checkpoint | {"deepcompile_shards": old.name, "optimizer_states": [{}]}, file)
    assert resumed_step(tmp_path) == 2


def resumed_step(folder, checkpoint=None):
    dist.barrier()
    (trainer, model), seen = under_slurm(folder), []
    steps = lambda: {int(state["step"]) for state in trainer.optimizers[0].state.values()}  # noqa: E731
    model.on_train_start = lambda: seen.extend([trainer.global_step, steps()])
    trainer.fit(model, batches(), ckpt_path=checkpoint)
    assert seen[1] == {seen[0]}
    return seen[0]


@on_ranks()
@uncompiled
def test_sigterm_ends_all_ranks_at_one_batch(tmp_path):
    from lightning.pytorch.callbacks import OnExceptionCheckpoint

    trainer, model = under_slurm(tmp_path, signal.SIGTERM, [OnExceptionCheckpoint(tmp_path, "ended")])
    with contextlib.suppress(SystemExit):
        trainer.fit(model, batches())
    assert trainer.interrupted and resumed_step(tmp_path, tmp_path / "ended.ckpt") == trainer.global_step == 2
