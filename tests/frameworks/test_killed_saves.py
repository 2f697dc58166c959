"""A framework's save that is killed at any moment, or fills the disk, leaves a whole checkpoint to resume from."""

import contextlib
import errno
import json
import os
import signal
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from kills import assert_old_then_new, before_each_change, remains_of, state_of
from safetensors.torch import load_file
from support import RankError, build, device, on_ranks
from support.models import WIDTH, Stack, randn
from support.pretrained import decoder
from test_accelerate import accelerator_of
from test_lightning import batches, start
from trainers import trainer_of


def noting_trainer(folder, note=None, seed=0, zero=None, **changes):
    """Keeps a note of its own in each checkpoint."""
    from transformers import Trainer

    background = (zero or {}).get("background_saves")

    class Noting(Trainer):
        def _save(self, output_dir=None, state_dict=None):
            super()._save(output_dir, state_dict)
            if self.args.should_save and not background and "checkpoint-" in str(output_dir):
                Path(output_dir, "note").write_text(self.note)

        def _save_checkpoint(self, model, trial):
            super()._save_checkpoint(model, trial)
            if self.args.should_save and background:  # as GRPOTrainer does
                Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}", "note").write_text(self.note)

        def _load_scaler(self, checkpoint):
            super()._load_scaler(checkpoint)
            self.note = Path(checkpoint, "note").read_text()

    changes = {"max_steps": 1, "save_steps": 1, "warmup_steps": 0, "lr_scheduler_type": "constant"} | changes
    trainer = trainer_of(Noting, build(lambda: decoder(num_hidden_layers=1), seed=seed), folder, zero or {}, **changes)
    trainer.note = note
    return trainer


class Resumed(Exception):
    pass


def resumed(folder, checkpoint=True):
    trainer = noting_trainer(folder)
    trainer.callback_handler.on_train_begin = mock.Mock(side_effect=Resumed)
    return trained(trainer, checkpoint)


def trained(trainer, checkpoint=None):
    with torch.compiler.set_stance("force_eager"), contextlib.suppress(Resumed):
        trainer.train(checkpoint)
    return state_of(trainer.model, trainer.optimizer, trainer.note, trainer.lr_scheduler.state_dict()["_last_lr"])


@pytest.mark.parametrize("background", [False, True])
@on_ranks()
def test_trainer(tmp_path, background):
    run, zero = tmp_path / "run", {"background_saves": background}
    old = trained(noting_trainer(run, "old"))
    with remains_of(run) as over_the_old:
        new = trained(noting_trainer(run, "new", seed=1, zero=zero, learning_rate=0.02))
    with remains_of(run) as rotating:
        later = trained(noting_trainer(run, seed=1, zero=zero, max_steps=2, save_total_limit=1), True)
    states = [resumed(each, str(each / "checkpoint-1") if background else True) for each in over_the_old]
    assert_old_then_new(states, old, new)
    assert_old_then_new([resumed(each) for each in rotating], new, later)
    assert os.listdir(run) == ["checkpoint-2"]


@on_ranks()
def test_a_checkpoint_keeps_no_state_of_the_one_that_it_replaces(tmp_path):
    trained(noting_trainer(tmp_path, "old"))
    (mine := tmp_path / "checkpoint-1" / "mine.bin").touch()
    trained(new := noting_trainer(tmp_path, "new", seed=1, save_only_model=True))
    new.optimizer.state.clear()
    assert resumed(tmp_path)[:2] == state_of(new.model, new.optimizer, "new") and mine.exists()


class Loop:
    def __init__(self, project=None):
        self.accelerator = accelerator_of({})
        if project:
            configuration = self.accelerator.project_configuration
            configuration.set_directories(str(project))
            configuration.automatic_checkpoint_naming, configuration.total_limit = True, 1
        model = build(Stack)
        optimizer = torch.optim.AdamW(model.parameters(), 0.05)
        self.model, self.optimizer = self.accelerator.prepare(model, optimizer)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        self.accelerator.register_for_checkpointing(self.scheduler)

    def step(self):
        with torch.compiler.set_stance("force_eager"):
            self.accelerator.backward(self.model(randn(0, dist.get_rank(), 4, WIDTH).to(device())))
        self.optimizer.step()
        self.scheduler.step()
        return self.state()

    def state(self):
        return state_of(self.model, self.optimizer, self.scheduler.last_epoch)

    def loaded(self, folder=None):
        self.accelerator.load_state(folder)
        return self.state()


@pytest.mark.parametrize(("numbered", "background"), [(False, False), (True, True)])
@on_ranks()
def test_accelerate(tmp_path, numbered, background):
    run = tmp_path / "run"
    loop = Loop(numbered and run)
    old = loop.step()
    loop.accelerator.save_state(run / "last")
    new = loop.step()
    with remains_of(run) as remains:
        loop.accelerator.save_state(run / "last", background=background)
        loop.accelerator.wait_for_save()
    assert_old_then_new(
        [Loop(each).loaded() if numbered else Loop().loaded(each / "last") for each in remains], old, new
    )
    assert len(os.listdir(run / "checkpoints" if numbered else run)) == 1


def save_twice_and_die(folder, moves):
    loop = Loop()
    loop.step()
    loop.accelerator.save_state(folder)
    loop.step()
    left = iter(range(moves, -1, -1))

    def die(event, arguments):
        if event == "os.rename" and Path(arguments[1]).parent == folder and not next(left):
            os.kill(os.getpid(), signal.SIGKILL)

    with before_each_change(die):
        loop.accelerator.save_state(folder, background=True)
        loop.accelerator.wait_for_save()


def resume_and_save(folder):
    loop, after = Loop(), Loop()
    loop.step()
    assert after.loaded(folder) == loop.step()
    after.accelerator.save_state(folder)
    assert not list(folder.glob(".*"))


def test_a_real_kill_among_the_moves(cpu_ranks, tmp_path):
    with pytest.raises(RankError, match="died"):
        cpu_ranks.run(save_twice_and_die, tmp_path / "last", 2)
    cpu_ranks.run(resume_and_save, tmp_path / "last")


def lightning_fit(folder, epochs, save_last, background=False, checkpoint=None):
    from lightning.pytorch.plugins.io import AsyncCheckpointIO, TorchCheckpointIO

    trainer, model = start(folder, {}, epochs, limit_train_batches=1)
    trainer.checkpoint_callback.save_last = save_last
    if background:
        trainer.strategy.checkpoint_io = AsyncCheckpointIO(TorchCheckpointIO())
    with torch.compiler.set_stance("force_eager"):
        trainer.fit(model, batches(), ckpt_path=checkpoint)
    return state_of(model, trainer.optimizers[0], trainer.global_step)


@pytest.mark.parametrize(("save_last", "background"), [(True, False), ("link", True)])
@on_ranks()
def test_lightning(tmp_path, save_last, background):
    from lightning.pytorch import Trainer

    run = tmp_path / "run"
    old = lightning_fit(run, 1, save_last)
    # Lightning writes to the system's temporary folder, from which a move may be a copy.
    with remains_of(run) as remains, mock.patch("shutil.move", copy_slowly):
        new = lightning_fit(run, 2, save_last, background, "last")
    with mock.patch.object(Trainer, "_run_stage"):
        assert_old_then_new([lightning_fit(each, 2, save_last, checkpoint="last") for each in remains], old, new)


def copy_slowly(source, target):
    Path(target).write_bytes(b"")
    Path(target).write_bytes(Path(source).read_bytes())
    os.remove(source)


@pytest.mark.parametrize("framework", ["trainer", "accelerate", "lightning"])
@on_ranks()
def test_a_full_disk(tmp_path, framework):
    def save(number):
        if framework == "trainer":
            trained(noting_trainer(tmp_path, "note", seed=number))
        elif framework == "accelerate":
            loop.step()
            loop.accelerator.save_state(tmp_path)
        else:
            lightning_fit(tmp_path, number + 1, True, checkpoint="last")

    def contents():
        dist.barrier()
        found = {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}
        dist.barrier()
        return found

    def fail(data, file, *args, **kwargs):
        if dist.get_rank() == 0 and (framework == "lightning") == (isinstance(data, dict) and "epoch" in data):
            raise OSError(errno.ENOSPC, "No space left on device")
        write(data, file, *args, **kwargs)

    loop, write = Loop(), torch.save
    save(0)
    before = contents()
    with mock.patch("torch.save", fail), pytest.raises(RuntimeError, match=r"rank 0: .*No space left"):
        save(1)
    assert contents() == before


@on_ranks()
def test_an_export_over_an_older_one(tmp_path):
    def weights_in(folder):
        """None where a reader would miss a file."""
        index = folder / "model.safetensors.index.json"
        names = set(json.loads(index.read_text())["weight_map"].values()) if index.exists() else {"model.safetensors"}
        if not all((folder / name).exists() for name in names):
            return None
        return {key: value.tolist() for name in names for key, value in load_file(folder / name).items()}

    def export(save, folder):
        save(folder)
        dist.barrier()
        return weights_in(folder)

    loop = Loop()
    old = export(lambda folder: loop.accelerator.save_model(loop.model, folder, max_shard_size=300), tmp_path / "split")
    loop.step()
    with remains_of(tmp_path / "split") as remains:
        new = export(lambda folder: loop.accelerator.save_model(loop.model, folder, 300), tmp_path / "split")
    assert_old_then_new(list(filter(None, map(weights_in, remains))), old, new)

    trainer = noting_trainer(tmp_path / "run", save_strategy="no")
    old = export(trainer.save_model, tmp_path / "one")
    trained(trainer)
    with remains_of(tmp_path / "one") as remains:
        new = export(trainer.save_model, tmp_path / "one")
    assert_old_then_new(list(map(weights_in, remains)), old, new)
