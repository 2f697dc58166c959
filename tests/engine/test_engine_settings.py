"""Schedules, precision, notices and paths, through `initialize`."""

import os
from argparse import Namespace
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from engine.engines import batch, make_engine, micro_step, notices, weights
from safetensors.torch import load_file
from support import assert_same, build, on_ranks
from support.models import Decoder, Mlp

import deepcompile

BF16 = {"enabled": True}


def rates(engine, steps):
    seen = []
    for _ in range(steps):
        micro_step(engine)
        seen += engine.get_lr()
    return seen


@pytest.mark.parametrize(
    ("kind", "changed"),
    [
        ("WarmupDecayLR", {"warmup_num_steps": 20, "warmup_max_lr": 0.05, "warmup_type": "linear"}),
        ("WarmupCosineLR", {"total_num_steps": 100, "cos_min_ratio": 0.5}),
    ],
)
@on_ranks()
def test_a_resumed_run_follows_its_own_schedule(tmp_path, kind, changed):
    def start(**params):
        return make_engine(scheduler={"type": kind, "params": {"total_num_steps": 5, "warmup_num_steps": 2, **params}})

    first, resumed = start(), start(**changed)
    rates(first, 5)
    first.save_checkpoint(tmp_path)
    resumed.load_checkpoint(tmp_path)
    assert resumed.get_lr() == first.get_lr()  # as in DeepSpeed, one step runs at the saved rate
    expected = rates(start(**changed), 8)
    assert rates(resumed, 3) == expected[5:]
    resumed.lr_scheduler.step(3)
    assert (resumed.lr_scheduler.last_batch_iteration, resumed.get_lr()) == (3, [expected[3]])


def auto_schedule(kind="WarmupDecayLR", data=None, total="auto", **args):
    params = {"warmup_num_steps": "auto"} | ({"total_num_steps": total} if kind != "WarmupLR" else {})
    keywords = {"args": Namespace(**args), "training_data": data}
    engine = make_engine(scheduler={"type": kind, "params": params}, gradient_accumulation_steps=2, keywords=keywords)
    return engine.lr_scheduler.warmup_steps, getattr(engine.lr_scheduler, "total_steps", None)


@on_ranks()
def test_auto_lengths_are_the_trainers():
    assert auto_schedule(max_steps=1000, warmup_steps=0, warmup_ratio=0.1) == (100, 1000)
    assert auto_schedule(max_steps=995, warmup_steps=0.1) == (100, 995)
    assert auto_schedule(max_steps=1000, warmup_steps=7, warmup_ratio=0.1) == (7, 1000)
    assert auto_schedule(total=500, max_steps=-1, warmup_ratio=0.1) == (50, 500)
    assert auto_schedule("WarmupLR", max_steps=-1, warmup_steps=30) == (30, None)
    assert auto_schedule("WarmupLR", max_steps=1000, warmup_steps=0.03) == (30, None)
    # 100 samples make 13 micro-batches on each of two ranks, and so 7 steps an epoch.
    assert auto_schedule(data=range(100), max_steps=-1, num_train_epochs=2.5, warmup_steps=0.5) == (9, 18)
    with pytest.raises(ValueError, match=r"total_num_steps is \"auto\".*max_steps above 0, or training_data="):
        auto_schedule(max_steps=-1, num_train_epochs=3, warmup_steps=0)
    with pytest.raises(ValueError, match=r"warmup_num_steps is \"auto\".*max_steps above 0"):
        auto_schedule("WarmupLR", max_steps=-1, warmup_steps=0.1)


FP32_SUMS = {"bf16": BF16, "data_types": {"grad_accum_dtype": "fp32"}}


@pytest.mark.parametrize(
    ("stage", "backend", "keys"),
    [
        (1, "eager", {**FP32_SUMS, "communication_data_type": "bf16"}),
        (2, None, FP32_SUMS),
    ],
)
@on_ranks()
def test_many_micro_batches_add_up_in_fp32(stage, backend, keys):
    """All micro-batches are the same, so their mean is the gradient of one, and a sum in bf16 drifts far from it."""
    norms = []
    for steps in (2, 64):
        engine = make_engine(stage, gradient_accumulation_steps=steps, **keys)
        if backend:
            engine.compile(backend)
        inputs = batch(engine, 0, 0)
        for _ in range(steps):
            engine.backward(engine(*inputs))
            engine.step()
        norms.append(engine.get_global_grad_norm())
    assert norms[1] == pytest.approx(norms[0], rel=1e-5)


@on_ranks(world=1)
def test_keys_that_change_no_result_are_listed_and_offloading_takes_effect():
    zero = {"offload_param": {"device": "cpu", "pin_memory": True}, "overlap_comm": True}
    keys = {"comms_config": {}, "monitor_config": {"enabled": True}, "compile": {"disable": False, "backend": "x"}}
    with notices() as messages:
        with mock.patch("deepcompile.prepare", wraps=deepcompile.prepare) as prepare:
            make_engine(3, zero_optimization=zero, **keys)
            make_engine(3, compile={"offload_parameters": True, "offload_activation": True})
            make_engine(2, activation_checkpointing={"cpu_checkpointing": True})
        make_engine(2, zero_optimization={"offload_param": {"device": "cpu"}})
        make_engine(1, communication_data_type="bf16", **FP32_SUMS)
        make_engine(1, bf16=BF16, data_types={"grad_accum_dtype": "bf16"})
    listed, switched_off, overruled = messages
    assert listed.endswith("comms_config, monitor_config, compile.disable, compile.backend.")
    assert "offload_param" not in listed
    given = [tuple(map(each.kwargs.get, ("offload_params", "offload_activations"))) for each in prepare.call_args_list]
    assert given == [(True, None), ("auto", "auto"), (None, "auto")]
    assert switched_off.endswith("no effect here: zero_optimization.offload_param.")
    assert overruled.endswith("no effect here: data_types.grad_accum_dtype.")


@on_ranks()
def test_stage_auto_is_left_to_prepare():
    def pick_stage_1(*args, prepare=deepcompile.prepare, **keywords):
        return prepare(*args, **keywords | {"zero_stage": 1})

    zero = {"offload_optimizer": {"device": "cpu"}, "mics_shard_size": 2}
    with mock.patch("deepcompile.prepare", side_effect=pick_stage_1) as prepare:
        engine = make_engine("auto", zero_optimization=zero)
    given = prepare.call_args.kwargs
    assert (given["zero_stage"], given["offload_optimizer"], given["shard_size"]) == ("auto", True, 2)
    assert engine.zero_optimization_stage() == 1 and engine.zero_optimization()


class SignSgd(torch.optim.SGD):
    @torch.no_grad()
    def step(self):
        params = [p for p in self.param_groups[0]["params"] if p.grad is not None]
        torch._foreach_sub_(params, [p.grad.sign() for p in params])  # fails on a rank that owns nothing


@on_ranks()
def test_an_optimizer_can_be_declared_elementwise():
    with pytest.raises(ValueError, match="Pass elementwise=True"):
        make_engine(keywords={"optimizer": SignSgd})
    engines = [make_engine(stage, keywords={"optimizer": SignSgd, "elementwise": True}) for stage in (0, 2)]
    for engine in engines:
        micro_step(engine)
    assert_same(*map(weights, engines))


class Timed(Mlp):
    def forward(self, timesteps, targets):
        return timesteps, targets


@on_ranks()
def test_inputs_are_cast_only_when_asked():
    def seen(**options):
        values = torch.tensor([997.0, 4097.0])
        return [each.tolist() for each in make_engine(model=Timed, **options)(values, targets=values)]

    exact, auto_cast = [997, 4097], {"enabled": True, "auto_cast": True}
    assert seen(bf16=BF16) == seen(fp16={"enabled": True}) == [exact, exact]
    assert seen(fp16=auto_cast) == [[997, 4096], exact]  # DeepSpeed leaves keyword arguments alone
    assert seen(fp16=auto_cast, keywords={"cast_inputs": False}) == [exact, exact]
    assert seen(bf16=BF16, keywords={"cast_inputs": True}) == [[996, 4096]] * 2


class TwoHeads(Mlp):
    def __init__(self, trained=False):
        super().__init__()
        self.other = torch.nn.Linear(7, 2).requires_grad_(trained)


@pytest.mark.parametrize(("saved", "loaded"), [(Mlp, TwoHeads), (TwoHeads, Mlp), (Mlp, partial(TwoHeads, True))])
@on_ranks()
def test_keys_need_not_match_without_load_module_strict(tmp_path, saved, loaded):
    first, second = make_engine(3, saved), make_engine(3, loaded, seed=1)
    micro_step(first)
    first.save_checkpoint(tmp_path)
    expected = weights(second)
    expected |= {key: value for key, value in weights(first).items() if key in expected}
    with pytest.raises(RuntimeError, match=r"(?s)other\.bias.*load_module_strict=False"):
        second.load_checkpoint(tmp_path)
    same_optimizer = loaded in (Mlp, TwoHeads)
    if not same_optimizer:  # as in DeepSpeed, the flag speaks only of the module
        with pytest.raises(RuntimeError, match="load_optimizer_states=False"):
            second.load_checkpoint(tmp_path, load_module_strict=False)
    second.load_checkpoint(tmp_path, load_module_strict=False, load_optimizer_states=same_optimizer)
    assert_same(weights(second), expected, tolerance=0)


@on_ranks()
def test_chosen_parameters_can_stay_in_fp32():
    def kept(**options):
        engine = make_engine(bf16=BF16, **options)
        return [name for name, p in engine.module.named_parameters() if p.dtype == torch.float32]

    assert kept(keywords={"keep_fp32": ["last.*"]}) == ["last.weight", "last.bias"]
    assert kept(data_types={"keep_in_fp32_modules": ["ir*.w", "a_buffer"]}) == ["first.weight"]
    assert kept(data_types={"keep_in_fp32_modules": "auto"}) == []


@on_ranks()
def test_a_tilde_is_the_home_folder(tmp_path):
    make_engine()  # loads the C++ runtime, whose build is cached in the real home folder
    home, start = tmp_path / "home", os.getcwd()
    if dist.get_rank() == 0:
        home.mkdir()
        (home / "ds.json").write_text('{"train_batch_size": 2, "optimizer": {"type": "Adam"}}')
    dist.barrier()
    os.chdir(tmp_path)
    try:
        with mock.patch.dict(os.environ, HOME=str(home)):
            engine = deepcompile.initialize(model=build(Decoder), config="~/ds.json")[0]
            engine.save_checkpoint("~/run")
            engine.save_16bit_model("~/run", "model.safetensors")
            assert engine.load_checkpoint("~/run")[0] == str(home / "run" / "global_step0")
    finally:
        os.chdir(start)
    assert os.listdir(tmp_path) == ["home"]
    assert sorted(os.listdir(home / "run")) == ["global_step0", "latest", "model.safetensors"]
    assert (home / "run/model.safetensors").stat().st_mode == (home / "ds.json").stat().st_mode
    assert_same(load_file(home / "run/model.safetensors"), weights(engine), tolerance=0)


@on_ranks()
def test_a_failed_write_raises_on_every_rank_and_keeps_the_old_file(tmp_path):
    def half_a_file(_, file):
        file.write_bytes(b"half")
        raise OSError("the disk is full")

    engine = make_engine()
    engine.save_16bit_model(tmp_path)
    with mock.patch("torch.save", half_a_file), pytest.raises(RuntimeError, match="rank 0: the disk is full"):
        engine.save_16bit_model(tmp_path)
    assert os.listdir(tmp_path) == ["pytorch_model.bin"]
    assert_same(torch.load(tmp_path / "pytorch_model.bin"), weights(engine), tolerance=0)
