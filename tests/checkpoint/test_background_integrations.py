"""While a write is in flight, or has failed, the engine and the frameworks show and keep the last checkpoint."""

import os
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch.distributed as dist
from checkpoint_models import held_writer
from support import assert_same, on_ranks

import deepcompile
from deepcompile._features.checkpoint import writer

sys.path += [str(Path(__file__).parents[1] / name) for name in ("engine", "frameworks")]
import test_accelerate
import test_lightning
from engines import make_engine, micro_step, notices, weights

DECOUPLED = {"checkpoint": {"tag_validation": "Warn", "writer": {"type": "fast", "decoupled": True}}}


def disk_full_on_rank_1():
    write = OSError("disk full") if dist.get_rank() == 1 else writer._Files.write_shards
    return mock.patch.object(writer._Files, "write_shards", autospec=True, side_effect=write)


def shown(folder):
    dist.barrier()
    names = sorted(name for name in os.listdir(folder) if not name.startswith("."))
    dist.barrier()
    return names


@on_ranks()
def test_the_engines_latest_follows_the_commit(tmp_path):
    with notices() as logged:
        engine = make_engine(**DECOUPLED)
    assert all("no effect here: checkpoint.tag_validation, checkpoint.writer.type." in each for each in logged)
    engine.save_checkpoint(tmp_path, "first")
    engine.wait_for_save()
    micro_step(engine)
    expected = weights(engine)
    with held_writer():
        engine.save_checkpoint(tmp_path, "second")
        micro_step(engine)
        assert (tmp_path / "latest").read_text() == "first"
        dist.barrier()
    assert engine.load_checkpoint(tmp_path)[0] == str(tmp_path / "second")
    assert_same(weights(engine), expected, tolerance=0)
    for raises in (engine.wait_for_save, lambda: engine.save_checkpoint(tmp_path, "never")):
        with disk_full_on_rank_1(), pytest.raises(RuntimeError, match="rank 1: disk full"):
            engine.save_checkpoint(tmp_path, "lost")
            raises()
        assert (tmp_path / "latest").read_text() == "second"
    engine.save_checkpoint(tmp_path, "third")
    engine.save_checkpoint(tmp_path, "aside", save_latest=False)
    assert engine.load_checkpoint(tmp_path)[0] == str(tmp_path / "third")


@on_ranks()
def test_a_latest_that_cannot_be_written_is_raised_on_all_ranks(tmp_path):
    engine = make_engine(**DECOUPLED)
    (tmp_path / "latest").mkdir(exist_ok=True)
    with held_writer():
        engine.save_checkpoint(tmp_path, "first")
    with pytest.raises(RuntimeError, match=r"rank 0: .*latest"):
        engine.save_checkpoint(tmp_path / "elsewhere")
    engine.wait_for_save()


@on_ranks()
def test_accelerate_rotates_after_the_commit(tmp_path):
    def start():
        loop = test_accelerate.Loop({"zero_stage": 3}, shared=True)
        project = loop.accelerator.project_configuration
        project.set_directories(str(tmp_path))
        project.automatic_checkpoint_naming, project.total_limit = True, 1
        return loop, loop.accelerator

    (loop, accelerator), folder = start(), tmp_path / "checkpoints"
    assert accelerator.save_state(background=True) == folder / "checkpoint_0"
    accelerator.wait_for_save()
    loop.train(range(2))
    with held_writer():
        accelerator.save_state(background=True)
        expected = loop.train(range(2, 4))
        assert shown(folder) == ["checkpoint_0"]
    accelerator.wait_for_save()
    with disk_full_on_rank_1(), pytest.raises(RuntimeError, match="rank 1: disk full"):
        accelerator.save_state(background=True)
        accelerator.save_state(background=True)
    assert shown(folder) == ["checkpoint_1"]

    loop, accelerator = start()
    accelerator.load_state()
    assert_same(loop.train(range(2, 4)), expected)
    project = accelerator.project_configuration
    project.iteration, project.total_limit = 1, 2
    with pytest.raises(RuntimeError, match=r"already exists. Set project_configuration\.iteration"):
        accelerator.save_state(background=True)
    project.iteration, project.total_limit = 2, 1
    accelerator.save_state(background=True)
    accelerator.wait_for_save()
    assert shown(folder) == ["checkpoint_2"] and os.listdir(tmp_path) == ["checkpoints"]


@on_ranks()
def test_accelerate_replaces_a_folder_after_the_commit(tmp_path):
    def contents():
        return {file: file.read_bytes() for file in folder.iterdir() if file.is_file()}

    folder, loop = tmp_path / "last", test_accelerate.Loop({"zero_stage": 2}, shared=True)
    loop.accelerator.save_state(folder)
    (folder / f"notes{dist.get_rank()}").write_text("mine")
    loop.train(range(2))
    before = contents()
    with held_writer():
        loop.accelerator.save_state(folder, background=True)
        expected = loop.train(range(2, 4))
        assert contents() == before
        dist.barrier()
    loop.accelerator.load_state(folder)
    assert_same(loop.train(range(2, 4)), expected)
    assert contents().keys() == before.keys() and os.listdir(tmp_path) == ["last"]


@on_ranks()
def test_accelerate_saves_each_of_several_models(tmp_path):
    loop = test_accelerate.Loop({"zero_stage": 2})
    loop.train(range(2))
    loop.accelerator.save_state(tmp_path / "last", background=True)
    expected = loop.train(range(2, 4))
    loop.accelerator.load_state(tmp_path / "last")
    assert_same(loop.train(range(2, 4)), expected)


def lightning_with_its_async_plugin(folder, epochs, save_last=None):
    from lightning.pytorch.plugins.io import AsyncCheckpointIO, TorchCheckpointIO

    trainer, model = test_lightning.start(folder, {"zero_stage": 3}, epochs)
    trainer.strategy.checkpoint_io = AsyncCheckpointIO(TorchCheckpointIO())
    trainer.checkpoint_callback.save_last = save_last
    return trainer, model


@on_ranks()
def test_lightning_rotates_after_the_commit(tmp_path):
    folder, batches = tmp_path / "zero", test_lightning.batches
    trainer, model = lightning_with_its_async_plugin(folder, 3)
    holds, seen = [], []

    def hold_the_second_save():
        if trainer.current_epoch == 1:
            trainer.strategy._saves.wait_alone()
            holds.append(held_writer())
            holds[0].__enter__()

    def look_and_release():
        if trainer.current_epoch == 2:
            seen.extend(name[:20] for name in shown(folder))
            holds[0].__exit__(None, None, None)
            trainer.checkpoint_callback._every_n_epochs = 0  # the second save stays the last

    model.on_train_epoch_start, model.on_validation_start = hold_the_second_save, look_and_release
    trainer.fit(model, batches(), batches())
    assert seen == ["epoch=0.ckpt", "epoch=0.ckpt.shards-"]
    assert [name[:20] for name in sorted(os.listdir(folder))] == ["epoch=1.ckpt", "epoch=1.ckpt.shards-"]
    resumed = test_lightning.fit(tmp_path / "resumed", {"zero_stage": 2}, 3, folder / "epoch=1.ckpt")
    del resumed["loss"]
    assert_same(resumed, deepcompile.full_state_dict(model))


@on_ranks()
def test_lightning_raises_a_failed_save_at_the_end(tmp_path):
    trainer, model = lightning_with_its_async_plugin(tmp_path, 1)
    with disk_full_on_rank_1(), pytest.raises(RuntimeError, match="rank 1: disk full"):
        trainer.fit(model, test_lightning.batches(), test_lightning.batches())
    assert not list(tmp_path.glob("*.ckpt"))
