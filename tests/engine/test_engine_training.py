"""The engine against one eager process that does the accumulation, clipping and scheduling by hand."""

import argparse
import math

import pytest
import torch
import torch.distributed as dist
from engine.engines import batch, make_engine, micro_step, notices, weights
from support import assert_same, build, device
from support.models import Decoder, Mlp

import deepcompile

ADAM = {"type": "Adam", "params": {"lr": 0.01}}
WARMUP = {
    "type": "WarmupLR",
    "params": {"warmup_min_lr": 0.02, "warmup_num_steps": 2, "warmup_type": "linear"},
}


def accumulates_clips_and_warms_up(stage, backend, clipping):
    engine = make_engine(stage, Decoder, gradient_accumulation_steps=3, gradient_clipping=clipping, scheduler=WARMUP)
    if backend:
        engine.compile(backend)
    plain, world = build(Decoder), dist.get_world_size()
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.1, momentum=0.5)
    for step, rate in enumerate([0.02, 0.02, 0.06, 0.1]):
        for index in range(3 * step, 3 * step + 3):
            assert engine.is_gradient_accumulation_boundary() == (index % 3 == 2)
            micro_step(engine)
            for rank in range(world):
                (plain(*batch(plain, index, rank)) / (3 * world)).backward()
        norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), clipping or math.inf)
        assert norm > clipping
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()
        assert engine.get_global_grad_norm() == pytest.approx(norm.item(), rel=1e-5)
        assert_same(weights(engine), plain.state_dict(), f"step {step}")
    assert (engine.global_steps, engine.micro_steps, engine.global_samples) == (4, 12, 4 * 3 * 4 * world)


@pytest.mark.parametrize(
    ("stage", "backend", "clipping"),
    [(0, None, 0.05), (1, None, 0), (2, "inductor", 0.05), (3, "eager", 0.05)],
)
def test_accumulation_clipping_and_warm_up(ranks, stage, backend, clipping):
    ranks.run(accumulates_clips_and_warms_up, stage, backend, clipping)


def skips_together(stage):
    fp16 = {"enabled": True, "initial_scale_power": 10, "hysteresis": 1}
    engine, reference = make_engine(stage, fp16=fp16, scheduler=WARMUP), make_engine(stage, scheduler=WARMUP)
    engine.compile("eager")
    before = weights(engine)
    if dist.get_rank() == 0:
        with notices() as captured:
            micro_step(engine)
        assert "skip step 1" in captured[0] and "1024, next 512" in captured[0]
    else:
        micro_step(engine, factor=1e6)  # a finite loss, whose gradients overflow on this rank alone
    assert (engine.was_step_applied(), engine.skipped_steps, engine.loss_scale()) == (False, 1, 512)
    assert engine.lr_scheduler.last_epoch == 0
    assert_same(weights(engine), before, tolerance=0)

    reference.micro_steps = engine.micro_steps
    for _ in range(3):
        micro_step(engine), micro_step(reference)
        assert engine.was_step_applied()
        assert engine.get_global_grad_norm() == pytest.approx(reference.get_global_grad_norm(), rel=5e-3)
    moved, expected = ({key: weights(e)[key] - before[key] for key in before} for e in (engine, reference))
    assert_same(moved, expected, tolerance=5e-3)  # a few roundings to fp16, at 1e-3 each


@pytest.mark.parametrize("stage", [1, 3])
def test_an_fp16_overflow_on_one_rank_makes_all_skip(ranks, stage):
    ranks.run(skips_together, stage)


def resumes(folder, stage, keys):
    def start(seed):
        return make_engine(stage, seed=seed, optimizer=ADAM, scheduler=WARMUP, gradient_accumulation_steps=2, **keys)

    first, second = start(0), start(1)
    assert second.load_checkpoint(folder) == (None, None)
    for _ in range(4):
        micro_step(first)
    first.save_checkpoint(folder, client_state={"epoch": 7})
    expected = [micro_step(first) for _ in range(6)]
    micro_step(second)  # its gradients must not leak into the resumed run
    path, state = second.load_checkpoint(folder)
    assert (path, state["epoch"], second.global_steps) == (str(folder / "global_step2"), 7, 2)
    assert [micro_step(second) for _ in range(6)] == expected
    assert second.loss_scale() == first.loss_scale()
    assert_same(weights(second), weights(first), tolerance=0)

    third = start(2)
    first.save_checkpoint(folder, "best", save_latest=False)
    third.load_checkpoint(folder, "best", load_module_only=True)
    assert_same(weights(third), weights(first), tolerance=0)
    assert (third.global_steps, third.get_lr(), (folder / "latest").read_text()) == (
        0,
        [0.02],
        "global_step2",
    )
    third.load_checkpoint(folder, "best", load_lr_scheduler_states=False)
    assert (third.global_steps, third.get_lr()) == (5, [0.02])
    third.load_checkpoint(folder, "best", load_optimizer_states=False)
    assert third.get_lr() == first.get_lr()


@pytest.mark.parametrize(
    ("stage", "keys"),
    [
        (1, {"fp16": {"enabled": True, "initial_scale_power": 4, "loss_scale_window": 1}}),
        (2, {"zero_optimization": {"offload_optimizer": {"device": "cpu"}}}),
        (3, {"bf16": {"enabled": True}, "compile": {"deepcompile": True, "offload_opt_states": True}}),
    ],
)
def test_checkpoints_resume_exactly(cpu_ranks, tmp_path, stage, keys):
    cpu_ranks.run(resumes, tmp_path, stage, keys)


def saves_16_bits(folder):
    engine = make_engine(3, Decoder, bf16={"enabled": True})
    micro_step(engine)
    engine.save_16bit_model(folder)
    expected = {key: value.bfloat16() for key, value in weights(engine).items()}
    assert_same(torch.load(folder / "pytorch_model.bin"), expected, tolerance=0)


def test_save_16bit_model(ranks, tmp_path):
    ranks.run(saves_16_bits, tmp_path)


def takes_objects_and_arguments(path):
    parser = deepcompile.add_config_arguments(argparse.ArgumentParser())
    parser.add_argument("--local_rank", type=int, default=-1)
    args = parser.parse_args(["--deepspeed", "--deepspeed_config", str(path)])
    model = build(Mlp)
    optimizer = torch.optim.SGD(model.last.parameters(), lr=0.5)
    with notices() as messages:
        engine, returned, loader, scheduler = deepcompile.initialize(
            args, model, optimizer, None, range(12), lambda o: torch.optim.lr_scheduler.StepLR(o, 1), collate_fn=list
        )
    assert returned is optimizer and engine.module is model and engine.first is model.first
    assert (args.local_rank, engine.device, engine.train_batch_size()) == (0, device(), 6)

    plain = build(Mlp)
    (sum(plain(*batch(plain, 0, rank)) for rank in range(2)) / 2).backward()
    micro_step(engine)
    norm = torch.nn.utils.get_total_norm([p.grad for p in plain.last.parameters()])
    assert engine.get_global_grad_norm() == pytest.approx(norm.item(), rel=1e-5)
    assert scheduler.get_last_lr() == engine.get_lr() == [0.05]
    return list(loader), [message for message in messages if "config" in message]


def test_objects_arguments_data_and_the_notice(ranks, tmp_path):
    path = tmp_path / "config.json"
    path.write_text('{"train_batch_size": 6, "steps_per_print": 5, "optimizer": {"params": {"lr": "auto"}}}')
    (batches0, notices0), (batches1, notices1) = ranks.run(takes_objects_and_arguments, path)
    assert [len(items) for items in batches0 + batches1] == [3] * 4
    assert sorted(item for items in batches0 + batches1 for item in items) == list(range(12))
    assert notices0 == ["deepcompile: These config keys have no effect here: steps_per_print, optimizer."]
    assert notices1 == []


def refuses_misuse():
    with pytest.raises(ValueError, match="one config"):
        deepcompile.initialize(model=Mlp())
    frozen = make_engine(3, optimizer=None)
    with torch.no_grad():
        loss = frozen(*batch(frozen, 0, 0))
        assert_same(loss, build(Mlp)(*batch(frozen, 0, 0)))
    with pytest.raises(RuntimeError, match="no optimizer"):
        frozen.backward(loss)
    engine = make_engine(fp16={"enabled": True})
    with pytest.raises(ValueError, match="register_pass"):
        engine.compile(schedule=[])
    engine(*batch(engine, 0, 0)).backward()
    with pytest.raises(RuntimeError, match=r"engine.backward\(loss\)"):
        engine.step()


def test_misuse_is_refused(ranks):
    ranks.run(refuses_misuse)
