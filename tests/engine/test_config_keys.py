"""What each key means. The numbers in SCHEDULES and SCALES were recorded from DeepSpeed 0.20.3."""

import copy
from argparse import Namespace

import pytest
import torch

from deepcompile.integrations._deepspeed.config import Settings
from deepcompile.integrations._deepspeed.loss_scale import LossScale
from deepcompile.integrations._deepspeed.optimizers import build_optimizer, build_scheduler

BATCH_KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")


def config(**keys):
    return Settings({"train_batch_size": 8, **keys}, world_size=2)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ((24, 4, 3), (24, 4, 3)),
        ((24, 4, None), (24, 4, 3)),
        ((24, None, 3), (24, 4, 3)),
        (("auto", 4, 3), (24, 4, 3)),
        ((24, "auto", "auto"), (24, 12, 1)),
        ((None, 4, None), (8, 4, 1)),
    ],
)
def test_batch_arithmetic(given, expected):
    settings = Settings(dict(zip(BATCH_KEYS, given, strict=True)), world_size=2)
    assert tuple(settings[key] for key in BATCH_KEYS) == expected


@pytest.mark.parametrize("given", [(24, 4, 2), (25, None, None), (4, 4, None), (2, None, 4), (None, None, 2)])
def test_batch_keys_that_do_not_add_up(given):
    with pytest.raises(ValueError, match=r"train_batch_size .* train_micro_batch_size_per_gpu"):
        Settings(dict(zip(BATCH_KEYS, given, strict=True)), world_size=2)


def test_defaults_are_deepspeeds():
    assert config()["gradient_clipping"] == 1.0
    assert config().prepare_keywords() == {"zero_stage": 0, "param_dtype": None, "reduce_dtype": None}


def test_translation_into_prepare():
    zero = {"stage": 3, "reduce_bucket_size": 2**20, "allgather_bucket_size": 5e8}
    assert config(zero_optimization=zero).prepare_keywords()["bucket_mb"] == 4
    zero["offload_optimizer"] = {"device": "cpu"}
    settings = config(zero_optimization=zero, bfloat16={"enabled": True}, communication_data_type="FP32")
    assert settings.prepare_keywords() == {
        "zero_stage": 3,
        "param_dtype": torch.bfloat16,
        "reduce_dtype": torch.float32,
        "bucket_mb": 2,
        "offload_optimizer": True,
    }


def test_offload_at_stage_0_has_no_effect_as_in_deepspeed():
    settings = config(zero_optimization={"cpu_offload": True})
    assert settings.ignored == ["zero_optimization.cpu_offload"]
    assert "offload_optimizer" not in settings.prepare_keywords()


def test_tuning_keys_are_listed_and_disabled_features_pass():
    zero = {"overlap_comm": True, "stage3_max_live_parameters": "auto", "zero_quantized_weights": False}
    settings = config(zero_optimization=zero, wandb={"enabled": True}, amp={"enabled": False}, _note="mine")
    names = ["zero_optimization.overlap_comm", "zero_optimization.stage3_max_live_parameters", "wandb"]
    assert settings.ignored == names


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"gradient_cliping": 1}, "Did you mean 'gradient_clipping'"),
        ({"zero_optimisation": {}}, "Did you mean 'zero_optimization'"),
        ({"fp16": {"enable": True}}, "Did you mean 'fp16.enabled'"),
        ({"stage": 2}, "Did you mean 'zero_optimization.stage'"),
        ({"dropout": 0.1}, "dropout is not a known key. If it is your own"),
        ({"torch_autocast": {"enabled": True}}, "torch_autocast would change the results"),
        ({"gradient_allreduce_op": "sum"}, "gradient_allreduce_op would change"),
        ({"managed_gradient_accumulation": False}, "managed_gradient_accumulation would change"),
        ({"zero_optimization": {"stage": 4}}, "stage must be one of 0, 1, 2, 3, 'auto', but is 4"),
        ({"zero_optimization": {"offload_optimizer": {"device": "nvme"}}}, "device must be one of"),
        ({"fp16": {"enabled": True}, "bf16": {"enabled": True}}, "Choose one"),
        ({"fp16": True}, "fp16 must be an object"),
        ({"train_batch_size": 2.5}, "train_batch_size must be a whole number"),
        ({"gradient_clipping": "nan"}, "gradient_clipping must be a number"),
        ({"gradient_clipping": -1}, "of at least 0"),
        ({"gradient_clipping": None}, "Write 0 for no clipping"),
        ({"optimizer": {"params": {"lr": 1}}}, "optimizer.type is missing"),
    ],
)
def test_a_bad_key_is_named(keys, message):
    with pytest.raises(ValueError, match=message):
        config(**keys)


AUTO = {
    **dict.fromkeys((*BATCH_KEYS, "gradient_clipping"), "auto"),
    "bf16": {"enabled": "auto"},
    "optimizer": {"type": "AdamW", "params": {"lr": "auto", "betas": "auto"}},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_min_lr": "auto", "warmup_max_lr": "auto"}},
    "zero_optimization": {"stage": 2, "reduce_bucket_size": "auto"},
}


def test_auto_comes_from_args():
    args = Namespace(per_device_train_batch_size=3, gradient_accumulation_steps=2, bf16=True)
    vars(args).update(learning_rate=0.1, adam_beta1=0.8, adam_beta2=0.9, max_grad_norm=0.0)
    source = copy.deepcopy(AUTO)
    settings = Settings(source, 2, args)
    assert (settings["train_batch_size"], settings["gradient_clipping"]) == (12, 0)
    assert settings["bf16.enabled"]
    assert settings["optimizer.params"] == {"lr": 0.1, "betas": [0.8, 0.9]}
    assert settings["scheduler.params"] == {"warmup_min_lr": 0, "warmup_max_lr": 0.1}
    assert source == AUTO


def test_every_auto_that_stays_open_is_named():
    with pytest.raises(ValueError, match=r"(?s)bf16.enabled is.*params.lr is.*learning_rate.*params.betas is"):
        Settings(AUTO, 2)


def parameters():
    return [torch.nn.Parameter(torch.zeros(1))]


@pytest.mark.parametrize(
    ("name", "params", "cls", "decay"),
    [
        ("Adam", {}, torch.optim.AdamW, 0),
        ("adamw", {"betas": [0, 0.9]}, torch.optim.AdamW, 0),
        ("Adam", {"adam_w_mode": False, "weight_decay": 0.1}, torch.optim.Adam, 0.1),
        ("AdamW", {"torch_adam": True}, torch.optim.AdamW, 0.01),
        ("SGD", {"lr": 0.1}, torch.optim.SGD, 0),
    ],
)
def test_optimizers_have_deepspeeds_meaning(name, params, cls, decay):
    optimizer = build_optimizer(name, params, parameters(), torch.nn.Module())
    assert (type(optimizer), optimizer.defaults["weight_decay"]) == (cls, decay)


@pytest.mark.parametrize(
    ("name", "params", "message"),
    [
        ("Lamb", {}, "'Lamb' is not supported"),
        ("Muon", {"muon_rate": 1}, "Did you mean 'muon_lr'"),
        ("Muon", {}, "plain list"),
        ("AdamWW", {}, "Did you mean 'AdamW'"),
        ("Adam", {"weight_deacy": 0}, "Did you mean 'weight_decay'"),
        ("Adam", {"bias_correction": False}, "bias_correction"),
        ("Adam", {"lr": "fast"}, "optimizer.params .*fast"),
    ],
)
def test_a_bad_optimizer_is_named(name, params, message):
    with pytest.raises(ValueError, match=message):
        build_optimizer(name, params, parameters(), torch.nn.Module())


BOUNDS = {"warmup_min_lr": 0.1, "warmup_max_lr": 0.5}
SCHEDULES = [
    ("WarmupLR", {"warmup_num_steps": 4}, [0, 0, 0.5, 0.792481, 1, 1]),
    (
        "WarmupLR",
        {**BOUNDS, "warmup_num_steps": 4, "warmup_type": "linear"},
        [0.1, 0.1, 0.2, 0.3, 0.4, 0.5, 0.5],
    ),
    (
        "WarmupDecayLR",
        {**BOUNDS, "warmup_num_steps": 3, "total_num_steps": 6},
        [0.1, 0.1, 0.352372, 0.5, 0.5, 0.366667, 0.233333, 0.1, 0.1],
    ),
    (
        "WarmupDecayLR",
        {"warmup_num_steps": 1, "total_num_steps": 6},
        [0, 0, 1e-3, 1e-3, 7.5e-4, 5e-4, 2.5e-4, 0, 0],
    ),
    (
        "WarmupCosineLR",
        {"warmup_min_ratio": 0.2, "cos_min_ratio": 0.1, "warmup_num_steps": 3, "total_num_steps": 7},
        [0, 0.2, 0.704744, 1, 0.868198, 0.55, 0.231802, 0.1, 0.1],
    ),
]


@pytest.mark.parametrize(("name", "params", "rates"), SCHEDULES)
def test_schedules_are_deepspeeds(name, params, rates):
    optimizer = torch.optim.SGD(parameters(), lr=1.0)
    scheduler = build_scheduler(name, params, optimizer)
    for rate in rates:
        assert optimizer.param_groups[0]["lr"] == pytest.approx(rate, abs=1e-6)
        optimizer.step()
        scheduler.step()


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({}, "total_num_steps"),
        ({"total_num_steps": -1}, "total_num_steps must be"),
        ({"total_num_steps": 9, "warmup_steps": 1}, "Did you mean 'warmup_num_steps'"),
        ({"total_num_steps": 9, "warmup_type": "cubic"}, "warmup_type must be one of"),
        ({"total_num_steps": 9, "warmup_max_lr": [1, 2]}, "2 values, but the optimizer has 1 groups"),
    ],
)
def test_a_bad_scheduler_is_named(params, message):
    with pytest.raises(ValueError, match=message):
        build_scheduler("WarmupDecayLR", params, torch.optim.SGD(parameters()))


SCALES = {
    False: [16, 16, 8, 4, 4, 4, 8, 8, 16, 16, 16, 8, 4, 4, 4],
    True: [16, 16, 16, 8, 8, 8, 16, 16, 32, 32, 32, 32, 16, 16, 16],
}


@pytest.mark.parametrize("consecutive", SCALES)
def test_the_loss_scale_moves_as_deepspeeds(consecutive):
    fp16 = {"initial_scale_power": 4, "loss_scale_window": 2, "consecutive_hysteresis": consecutive}
    scale = LossScale(config(fp16={"enabled": True, **fp16}))
    for event, expected in zip("x.xx.....x.xx..", SCALES[consecutive], strict=True):
        scale.update(overflow=event == "x")
        assert scale.value == expected


def test_an_overflow_at_the_least_scale_is_an_error():
    scale = LossScale(config(fp16={"enabled": True, "initial_scale_power": 0, "hysteresis": 1}))
    with pytest.raises(RuntimeError, match="min_loss_scale"):
        scale.update(overflow=True)
