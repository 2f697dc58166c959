"""with_zero(Trainer) does what Trainer does under DDP."""

import copy
import os
import pickle

import pytest
import torch
import torch.distributed as dist
from support import TINY_BUCKET_MB, assert_same, build, on_ranks
from support.pretrained import decoder, encoder, experts, tied, translator, with_lora
from trainers import arguments, assert_same_run, matches_ddp_through_a_resume, saved, texts, trainer_of

import deepcompile

EVALUATING = {"eval_strategy": "steps", "eval_steps": 2}


def trainer(model, folder, zero, **changes):
    from transformers import Trainer

    return trainer_of(Trainer, build(model), folder, zero, **changes)


@pytest.mark.parametrize(
    ("model", "stage", "changes"),
    [
        (tied, 0, {"optim": "sgd", "max_grad_norm": 0}),
        (tied, 3, {"gradient_checkpointing": True}),
        (encoder, 2, {"label_smoothing_factor": 0.1}),
        (experts, 3, {}),
        (tied, 3, {"optim": "adafactor"}),
        (tied, 2, {"optim": "adamw_bnb_8bit"}),
    ],
)
@on_ranks()
def test_training_saving_and_resuming(tmp_path, model, stage, changes):
    if "bnb" in changes.get("optim", ""):
        pytest.importorskip("bitsandbytes")

    def make(folder, zero):
        return trainer(model, folder, zero, **EVALUATING, **changes)

    resumed = matches_ddp_through_a_resume(make, tmp_path, {"zero_stage": stage})
    opened = type(resumed.model).from_pretrained(tmp_path / "resumed")
    assert_same(opened.state_dict(), deepcompile.full_state_dict(resumed.model), tolerance=0)


@on_ranks()
def test_recomputing_follows_ddp(tmp_path):
    theirs, ours = (trainer(tied, tmp_path / str(bool(zero)), zero) for zero in (None, {"recompute": "auto"}))
    theirs.train()
    ours.train()
    assert_same_run(ours, theirs)
    assert "recompute" in deepcompile.explain(ours.model).summary()


@on_ranks()
def test_bf16_is_autocast_alone(tmp_path):
    runs = []
    for name, zero in (("ddp", None), ("zero", {"zero_stage": 3})):
        runs.append(run := trainer(decoder, tmp_path / name, zero, bf16=True, save_strategy="no"))
        reference = run.accelerator.prepare_model(build(decoder, seed=1), evaluation_mode=True)
        run.train()
        assert run.model.dtype == reference.dtype == torch.float32
    assert_same_run(runs[1], runs[0], torch.finfo(torch.bfloat16).eps)
    for config, dtype in (({}, torch.float32), ({"bf16": {"enabled": "auto"}}, torch.bfloat16)):
        run = trainer(decoder, tmp_path, {"config": config}, bf16=True)
        assert run.accelerator.prepare_model(run.model).dtype == dtype


@on_ranks()
def test_bf16_weights_follow_ddp_and_save_every_bit(tmp_path):
    def make(folder, zero):
        return trainer(decoder, folder, zero, bf16=True)

    zero = {"zero_stage": 3, "param_dtype": torch.bfloat16}
    resumed = matches_ddp_through_a_resume(make, tmp_path, zero, 4 * torch.finfo(torch.bfloat16).eps)
    assert resumed.model.dtype == torch.bfloat16
    opened = type(resumed.model).from_pretrained(tmp_path / "resumed")
    assert_same(opened.state_dict(), deepcompile.full_state_dict(resumed.model), tolerance=0)


@pytest.mark.gpu
@on_ranks()
def test_fp16_scales_the_loss(tmp_path):
    def make(folder, zero):
        return trainer(decoder, folder, zero, fp16=True)

    resumed = matches_ddp_through_a_resume(make, tmp_path, {"zero_stage": 3}, 4 * torch.finfo(torch.float16).eps)
    assert resumed.accelerator.scaler.get_scale() > 1
    with pytest.raises(ValueError, match="load the trainable weights in fp32"):
        trainer(lambda: decoder().half(), tmp_path, {}, fp16=True).train()


@pytest.mark.parametrize("model", [decoder, with_lora])
@on_ranks()
def test_a_run_of_ddp_resumes_with_zero(tmp_path, model):
    theirs, ours = trainer(model, tmp_path / "ddp", None), trainer(model, tmp_path / "zero", {"zero_stage": 3})
    theirs.train()
    dist.barrier()
    ours.train(str(tmp_path / "ddp" / "checkpoint-2"))
    assert_same_run(ours, theirs)


@on_ranks()
@torch.compiler.set_stance("force_eager")
def test_a_run_of_ddp_resumes_on_meta_only_if_rank_0_can_take_its_weights(tmp_path):
    from transformers import Trainer

    def resumed(is_on_meta):
        with torch.device("meta" if is_on_meta else "cpu"):
            model = decoder()
        ours = trainer_of(Trainer, model, tmp_path / "zero", {"zero_stage": 3})
        ours.train(str(tmp_path / "ddp" / "checkpoint-2"))
        return ours

    (theirs := trainer(decoder, tmp_path / "ddp", None)).train()
    dist.barrier()
    with pytest.raises(RuntimeError, match="on meta on rank 0"):
        resumed(is_on_meta=True)
    assert_same_run(resumed(is_on_meta=dist.get_rank() > 0), theirs)


@on_ranks()
def test_resuming_without_readable_optimizer_state_is_refused(tmp_path):
    trainer(decoder, tmp_path, None, max_steps=2).train()
    if dist.get_rank() == 0:
        (tmp_path / "checkpoint-2" / "optimizer.pt").rename(tmp_path / "checkpoint-2" / "optimizer.bin")  # as FSDP's
    dist.barrier()
    with pytest.raises(FileNotFoundError, match="from_pretrained"):
        trainer(decoder, tmp_path, {}).train(True)


@pytest.mark.parametrize("save_only_model", [False, True])
@on_ranks()
def test_rotation_and_the_best_model(tmp_path, save_only_model):
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    changes = {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, "save_total_limit": 2, **best}
    runs = []
    for name, zero in (("ddp", None), ("zero", {"zero_stage": 3})):
        runs.append(trainer(decoder, tmp_path / name, zero, save_only_model=save_only_model, **changes))
        runs[-1].train()
    assert runs[0].state.best_global_step < 4
    assert_same_run(runs[1], runs[0])
    assert sorted(os.listdir(tmp_path / "zero")) == sorted(os.listdir(tmp_path / "ddp"))


@on_ranks()
def test_evaluating_first_and_training_twice(tmp_path):
    runs = []
    for name, zero in (("ddp", None), ("zero", {"zero_stage": 3})):
        run = trainer(decoder, tmp_path / name, zero, save_strategy="no")
        # A stock Trainer that has evaluated first goes on to train without DDP.
        loss = (run if zero else trainer(decoder, tmp_path, None)).evaluate()["eval_loss"]
        run.train()
        run.train()
        runs.append((run, {"before": torch.tensor(loss), "after": torch.tensor(run.predict(texts(5)).predictions)}))
    assert_same(runs[1][1], runs[0][1])
    assert_same_run(runs[1][0], runs[0][0])


@on_ranks()
def test_other_ranks_on_meta(tmp_path):
    from transformers import Trainer

    torch.manual_seed(0)
    with torch.device("meta" if dist.get_rank() else "cpu"):
        model = with_lora(tied(), modules_to_save=["norm"])
    ours = trainer_of(Trainer, model, tmp_path / "zero", {})
    theirs = trainer(lambda: with_lora(tied(), modules_to_save=["norm"]), tmp_path / "ddp", None)
    theirs.train()
    ours.train()
    assert_same_run(ours, theirs)


@on_ranks()
def test_generating_texts_of_different_lengths_at_stage_3(tmp_path):
    from transformers import Seq2SeqTrainer, Seq2SeqTrainingArguments

    results = []
    for zero in (None, {"zero_stage": 3}):
        run = trainer_of(
            Seq2SeqTrainer, build(translator), tmp_path, zero, Seq2SeqTrainingArguments, predict_with_generate=True
        )
        results.append(torch.tensor(run.predict(texts(6), max_new_tokens=2 + 3 * dist.get_rank()).predictions))
    assert_same(*results)
    prompt = texts(1)[0]["input_ids"][None].to(run.args.device)
    expected = build(translator).generate(prompt, max_new_tokens=4)
    with deepcompile.gathered(run.model):
        if dist.get_rank() == 0:
            assert_same(run.model.generate(prompt, max_new_tokens=4), expected)
    copied = pickle.loads(pickle.dumps(copy.deepcopy(run.model)))
    assert_same(copied.generate(prompt, max_new_tokens=4), expected)


@on_ranks()
def test_prompt_tuning_saves_its_prompt(tmp_path):
    from peft import PromptEncoderConfig, get_peft_model

    def model():
        return get_peft_model(decoder(), PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))

    runs = [trainer(model, tmp_path / str(bool(zero)), zero, max_steps=2) for zero in (None, {"zero_stage": 3})]
    for run in runs:
        run.train()
    assert_same(*map(saved, runs))


@pytest.mark.parametrize(
    "changes", [{"auto_find_batch_size": True}, {"bf16_full_eval": True}, {"optim": "galore_adamw_layerwise"}]
)
@on_ranks(cpu=True)
def test_arguments_are_refused_by_name(tmp_path, changes):
    with pytest.raises(ValueError, match=f"(?s)can't honour.*{next(iter(changes))}"):
        trainer(decoder, tmp_path, {}, **changes)


@on_ranks(world=1, cpu=True)
def test_mistakes_in_the_call(tmp_path):
    from transformers import Trainer

    from deepcompile.integrations.transformers import with_zero

    with pytest.raises(TypeError, match="Did you mean 'zero_stage'"):
        with_zero(Trainer, zerostage=3)
    with pytest.raises(TypeError, match=r"with_zero\(Trainer\)\(\.\.\.\)"):
        with_zero(Trainer(decoder(), arguments(tmp_path)))
    with pytest.MonkeyPatch.context() as patch, pytest.raises(RuntimeError, match=r"Trainer\._save,.*tested version"):
        patch.delattr(Trainer, "_save")
        with_zero(Trainer)


class Towers(torch.nn.Module):
    """The last one runs only for a batch with an image."""

    def __init__(self):
        super().__init__()
        self.text, self.vision = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)

    def forward(self, x, labels):
        y = self.text(x)
        y = self.vision(y) if (labels > 0).any() else y
        return {"loss": y.square().mean(), "logits": y}


@on_ranks()
def test_evaluating_where_one_ranks_batch_takes_another_tower(tmp_path):
    from transformers import Trainer

    rows = [{"x": torch.full((4,), float(number)), "labels": int(number in (2, 9))} for number in range(12)]
    losses = []
    for zero in (None, {"zero_stage": 3, "bucket_mb": TINY_BUCKET_MB}):
        run = trainer_of(Trainer, build(Towers), tmp_path, zero)
        losses.append(torch.tensor(run.evaluate(rows)["eval_loss"]))
    assert_same(losses[1], losses[0])
