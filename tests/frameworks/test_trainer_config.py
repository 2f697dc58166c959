"""with_zero(config=) takes the DeepSpeed file that a Trainer's user already has."""

import json

import pytest
import torch
from support import assert_same, build, on_ranks
from support.pretrained import decoder
from trainers import assert_same_run, logged, trainer_of

import deepcompile
from deepcompile._features.budget.planner import planners
from deepcompile._zero.registry import prepared_state

BATCH_KEYS = ["train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"]
AUTO = {
    **dict.fromkeys([*BATCH_KEYS, "gradient_clipping"], "auto"),
    "bf16": {"enabled": "auto"},
    "fp16": {"enabled": "auto", "loss_scale": 0, "hysteresis": 2},
    "zero_optimization": {"stage": 3, "reduce_bucket_size": "auto", "stage3_prefetch_bucket_size": "auto"},
    "optimizer": {"type": "AdamW", "params": dict.fromkeys(["lr", "betas", "eps", "weight_decay"], "auto")},
}


def trainer(folder, zero, **changes):
    from transformers import Trainer

    return trainer_of(Trainer, build(decoder), folder, zero, **changes)


@on_ranks()
def test_auto_takes_the_arguments_and_all_offloads_take_effect(tmp_path):
    to_host = {key: {"device": "cpu"} for key in ["offload_param", "offload_optimizer"]}
    config = AUTO | {"zero_optimization": AUTO["zero_optimization"] | to_host, "compile": {"offload_activation": True}}
    file = tmp_path / f"ds_config_{torch.distributed.get_rank()}.json"
    file.write_text(json.dumps(config))
    theirs = trainer(tmp_path / "ddp", None, weight_decay=0)  # DeepSpeed's optimizer decays the norms too
    ours = trainer(tmp_path / "zero", {"config": file}, weight_decay=0)
    theirs.train()
    ours.train()
    assert_same_run(ours, theirs)
    assert dict(deepcompile.explain(ours.model).sections)["Setup"].startswith("stage 3")
    planner = planners[prepared_state(ours.model, "the test")]
    assert planner.plan.hosted and planner.plan.offloaded and planner.parker


@on_ranks()
def test_a_schedule_takes_its_length_from_the_data_and_resumes(tmp_path):
    params = dict.fromkeys(["warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"], "auto")
    zero = {"config": AUTO | {"scheduler": {"type": "WarmupDecayLR", "params": params}}, "zero_stage": 1}
    length = {"max_steps": -1, "num_train_epochs": 2, "warmup_steps": 0.3}
    ours, resumed = (trainer(tmp_path / name, zero, **length) for name in ("first", "resumed"))
    ours.train()
    assert_same(logged(ours, "learning_rate")["learning_rate"][-3:], torch.tensor([0.01, 0.0075, 0.005]))
    resumed.train(str(tmp_path / "first" / "checkpoint-4"))
    assert_same_run(resumed, ours)
    assert dict(deepcompile.explain(ours.model).sections)["Setup"].startswith("stage 1")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"gradient_accumulation_steps": 3}, "gradient_accumulation_steps is 3, but gradient_accumulation_steps is 2"),
        ({"bf16": {"enabled": True}}, "bf16.enabled is True, but bf16 is False"),
        ({"optimizer": {"type": "Adam", "params": {"lr": 0.5}}}, "lr is 0.5, but learning_rate is 0.01"),
        ({"train_batch_size": 16}, "train_batch_size must equal"),
    ],
)
@on_ranks(cpu=True)
def test_a_config_that_contradicts_the_arguments(tmp_path, config, message):
    with pytest.raises(ValueError, match=message):
        trainer(tmp_path, {"config": config})
    assert trainer(tmp_path, {"config": {"train_batch_size": 8}})


@on_ranks(cpu=True)
def test_with_model_init_the_names_to_keep_in_fp32_come_as_a_keyword(tmp_path):
    from transformers import Trainer

    def make(**options):
        config = {"bf16": {"enabled": True}, "data_types": {"keep_in_fp32_modules": ["norm"]}}
        return trainer_of(
            Trainer, None, tmp_path, {"config": config, **options}, None, {"model_init": lambda: decoder()}, bf16=True
        )

    with pytest.raises(ValueError, match="keep_fp32="):
        make()
    run = make(keep_fp32=["norm"])
    model = run.accelerator.prepare_model(run.model)
    assert (model.model.norm.weight.dtype, model.lm_head.weight.dtype) == (torch.float32, torch.bfloat16)
