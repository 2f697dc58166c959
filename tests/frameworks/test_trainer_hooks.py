"""What subclasses of Trainer override runs as under DDP, and adapters resume whole."""

import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support import assert_same, build, on_ranks
from support.pretrained import VOCABULARY, decoder, with_lora
from trainers import assert_same_run, saved, trainer_of

import deepcompile

uncompiled = torch.compiler.set_stance("force_eager")


def extending(base):
    class Extending(base):
        """As GRPOTrainer does for its entropy coefficient."""

        steps_seen = None

        def _save_optimizer_and_scheduler(self, folder):
            super()._save_optimizer_and_scheduler(folder)
            if self.args.should_save:
                Path(folder, "steps").write_text(str(self.state.global_step))

        def _save_checkpoint(self, model, trial):
            folder = Path(self.args.output_dir, f"checkpoint-{self.state.global_step}")
            super()._save_checkpoint(model, trial)
            if self.args.should_save:
                (folder / "more").touch()

        def _load_optimizer_and_scheduler(self, checkpoint):
            super()._load_optimizer_and_scheduler(checkpoint)
            if checkpoint:
                self.steps_seen = Path(checkpoint, "steps").read_text(), Path(checkpoint, "more").exists()

    return Extending


def forgetting(base):
    return type("Forgetting", (base,), {"_load_optimizer_and_scheduler": lambda self, checkpoint: None})


def editing(base):
    class Editing(base):
        def _load_from_checkpoint(self, checkpoint):
            super()._load_from_checkpoint(checkpoint)
            self.model.lm_head.weight.data /= 2

    return Editing


@pytest.mark.parametrize("subclass", [extending, forgetting, editing])
@on_ranks()
@uncompiled
def test_overrides_run(tmp_path, subclass):
    from transformers import Trainer

    runs = []
    for name, zero in (("ddp", None), ("zero", {"zero_stage": 3})):
        trainer_of(subclass(Trainer), build(decoder), tmp_path / name, zero, max_steps=2).train()
        dist.barrier()
        runs.append(trainer_of(subclass(Trainer), build(decoder), tmp_path / name, zero))
        runs[-1].train(True)
    assert_same_run(runs[1], runs[0])
    assert getattr(runs[1], "steps_seen", None) == getattr(runs[0], "steps_seen", None)
    assert torch.load(tmp_path / "zero/checkpoint-4/training_args.bin", weights_only=False).output_dir.endswith("zero")


@pytest.mark.parametrize("background", [False, True])
@on_ranks()
@uncompiled
def test_overrides_see_the_real_output_dir(tmp_path, background):
    from transformers import Trainer

    def append(folder, name, text):
        with Path(folder, name).open("a") as file:
            file.write(text)

    class Logging(Trainer):
        def _save_checkpoint(self, model, trial):
            super()._save_checkpoint(model, trial)
            if self.args.should_save:
                append(self.args.output_dir, "saves", str(self.state.global_step))
                (latest := Path(self.args.output_dir, "latest")).unlink(missing_ok=True)
                latest.symlink_to(Path(self.args.output_dir, f"checkpoint-{self.state.global_step}").absolute())

        def _save(self, output_dir=None, state_dict=None):
            super()._save(output_dir, state_dict)
            if self.args.should_save:
                append(output_dir, "exports", "x")

    trainer = trainer_of(Logging, build(decoder), tmp_path, {"background_saves": background}, save_steps=1)
    trainer.train()
    trainer.save_model()
    trainer.save_model()
    dist.barrier()
    assert [(tmp_path / name).read_text() for name in ("saves", "exports", "latest/exports")] == ["1234", "xx", "x"]


@pytest.mark.parametrize("adapter", [None, "lora", "vera"])
@on_ranks()
@uncompiled
def test_edited_weights_in_a_checkpoint_count(tmp_path, adapter):
    import peft
    from safetensors.torch import load_file, save_file
    from transformers import Trainer, TrainerCallback

    class Halve(TrainerCallback):
        def on_save(self, args, state, control, **kwargs):
            for file in Path(args.output_dir, f"checkpoint-{state.global_step}").glob("*.safetensors"):
                if args.should_save:
                    save_file({key: each / 2 for key, each in load_file(file).items()}, file, {"format": "pt"})
            dist.barrier()

    def model():
        base = build(decoder)
        if adapter == "vera":  # its layers share buffers
            return peft.get_peft_model(base, peft.VeraConfig(r=2, target_modules=["q_proj", "v_proj"]))
        return with_lora(base, modules_to_save=["norm"], use_dora=True) if adapter else base

    runs = []
    for name, zero in (("ddp", None), ("zero", {"zero_stage": 3})):
        (first := trainer_of(Trainer, model(), tmp_path / name, zero, max_steps=2)).add_callback(Halve)
        first.train()
        runs.append(trainer_of(Trainer, model(), tmp_path / name, zero))
        runs[-1].train(True)
    assert_same_run(runs[1], runs[0])


@on_ranks()
@uncompiled
def test_each_rank_resumes_with_its_own_buffers(tmp_path):
    from transformers import Trainer, TrainerCallback

    class Mark(TrainerCallback):
        def on_step_end(self, args, state, control, model, **kwargs):
            model.marks += 1 + dist.get_rank()

    for steps, checkpoint in ((2, None), (4, True)):
        (model := build(decoder)).register_buffer("marks", torch.zeros(1, device=model.device))
        trainer = trainer_of(Trainer, model, tmp_path, {}, max_steps=steps, ddp_broadcast_buffers=False)
        trainer.add_callback(Mark)
        trainer.train(checkpoint)
    assert model.marks.item() == 4 * (1 + dist.get_rank())


def adapted(base, seed, resized):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(base)
    torch.manual_seed(seed)
    if resized:
        model.resize_token_embeddings(VOCABULARY + 2, mean_resizing=False)
    return with_lora(model, modules_to_save=["norm"])


def freeze_a(model):
    for name, param in model.named_parameters():
        if "lora_A" in name:
            param.requires_grad_(False)


@pytest.mark.parametrize(("midway", "resized"), [(False, False), (True, True)])
@on_ranks()
@uncompiled
def test_all_that_differs_from_the_base_is_restored(tmp_path, midway, resized):
    from transformers import Trainer, TrainerCallback

    class Freeze(TrainerCallback):
        def on_step_end(self, args, state, control, model, **kwargs):
            if state.global_step == 2:
                freeze_a(model)

    def run(seed, checkpoint=None, **changes):
        model = adapted(tmp_path / "base", seed, resized)
        if not midway:
            freeze_a(model)
        trainer = trainer_of(Trainer, model, tmp_path / f"run{seed}", {"zero_stage": 3}, warmup_steps=0, **changes)
        trainer.add_callback(Freeze)
        trainer.train(checkpoint)
        return deepcompile.full_state_dict(model)

    if dist.get_rank() == 0:
        build(decoder).save_pretrained(tmp_path / "base")
    dist.barrier()
    best = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True, "greater_is_better": True}
    expected = run(0, **best)
    assert_same(run(1, str(tmp_path / "run0" / "checkpoint-2"), **best), expected, tolerance=0)
    omitted = (tmp_path / "run0/checkpoint-2/deepcompile/deepcompile.json").read_text()
    assert "base_layer" in omitted and ("embed_tokens" in omitted) != resized


@on_ranks()
@uncompiled
def test_saving_a_merged_model(tmp_path):
    from transformers import Trainer

    runs = []
    for name, zero in (("ddp", None), ("zero", {"zero_stage": 3})):
        run = trainer_of(Trainer, build(with_lora), tmp_path / name, zero, max_steps=2, save_strategy="no")
        run.train()
        run.model = run.model.merge_and_unload()
        runs.append(saved(run) | {"loss": torch.tensor(run.evaluate()["eval_loss"])})
        assert "model.safetensors" in os.listdir(tmp_path / name)
    assert_same(runs[1], runs[0])
