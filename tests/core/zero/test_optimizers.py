"""Optimizers on shards: each of torch's elementwise ones matches."""

import copy

import pytest
import torch
from support import (
    ALONE,
    TINY_BUCKET_MB,
    Oracle,
    Subject,
    against_eager,
    assert_same_records,
    build,
    check,
    on_ranks,
    sgd,
    start,
    train,
)
from support.models import Heads, Mlp
from torch import optim

# A large eps keeps the update sensitive to the gradient's scale.
ELEMENTWISE = {
    "ASGD": (optim.ASGD, {}),
    "Adadelta": (optim.Adadelta, {"eps": 0.01}),
    "Adagrad": (optim.Adagrad, {"eps": 0.01, "initial_accumulator_value": 0.1}),
    "Adam": (optim.Adam, {"eps": 0.01, "weight_decay": 0.1}),
    "Adam-amsgrad-maximize": (optim.Adam, {"eps": 0.01, "amsgrad": True, "maximize": True}),
    "Adam-decoupled": (optim.Adam, {"eps": 0.01, "weight_decay": 0.1, "decoupled_weight_decay": True}),
    "AdamW": (optim.AdamW, {"eps": 0.01, "betas": (0.8, 0.9)}),
    "AdamW-fused": (optim.AdamW, {"eps": 0.01, "fused": True}),
    "Adamax": (optim.Adamax, {"eps": 0.01}),
    "NAdam": (optim.NAdam, {"eps": 0.01}),
    "RAdam": (optim.RAdam, {"eps": 0.01}),
    "RMSprop": (optim.RMSprop, {"eps": 0.01, "centered": True, "momentum": 0.5}),
    "Rprop": (optim.Rprop, {}),
    "SGD-nesterov-foreach": (optim.SGD, {"momentum": 0.9, "nesterov": True, "foreach": True}),
}


def check_on_heads(stage, optimizer, **options):
    """Heads take turns, so each parameter keeps a step count of its own."""
    check(stage, lambda run: train(run, 4), Heads, optimizer, compiler=None, bucket_mb=3 * TINY_BUCKET_MB, **options)


@pytest.mark.parametrize("name", ELEMENTWISE)
@on_ranks()
def test_elementwise_optimizers(name):
    kind, arguments = ELEMENTWISE[name]
    for stage in (0, 2, 3):
        check_on_heads(stage, lambda model: kind(model.parameters(), lr=0.05, **arguments))


def two_groups(model):
    weights, biases = ([p for p in model.parameters() if p.ndim == ndim] for ndim in (2, 1))
    groups = [{"params": weights, "weight_decay": 0.5}, {"params": biases, "lr": 0.1, "weight_decay": 0}]
    optimizer = optim.AdamW(groups, lr=0.01, eps=0.01)
    optimizer.scheduler = optim.lr_scheduler.OneCycleLR(optimizer, [0.05, 0.2], total_steps=6)
    return optimizer


@against_eager([0, 2], optimizer=two_groups, compiler=None)
def test_two_groups_under_a_scheduler_made_before_prepare(run):
    for step in range(4):
        run.loss(step).backward()
        run.step()
        run.optimizer.scheduler.step()


@against_eager(
    [2], optimizer=lambda model: optim.AdamW(model.parameters(), torch.tensor(0.05), eps=0.01), compiler=None
)
def test_a_tensor_learning_rate_under_a_scheduler_made_after_prepare(run):
    scheduler = optim.lr_scheduler.StepLR(run.optimizer, 1, 0.5)
    for step in range(3):
        run.loss(step).backward()
        run.step()
        scheduler.step()


@against_eager([ALONE, 0, 2], optimizer=lambda model: sgd(model.last))
def test_add_param_group(run):
    train(run, 2)  # until it is added, the first layer's gradient piles up, as in eager
    run.optimizer.add_param_group({"params": run.model.first.parameters(), "lr": 0.02})
    train(run, 2)


@against_eager([0, 2], compiler=None)
def test_step_with_a_closure(run):
    for step in range(3):

        def closure(step=step):
            run.optimizer.zero_grad()
            run.loss(step).backward()
            return step

        assert run.optimizer.step(closure) == step
        run.record("weight", run.weights())


@against_eager([0, 3], compiler=None)
def test_optimizer_hooks(run):
    calls = []
    run.optimizer.register_step_pre_hook(lambda *_: calls.append(run.clip(0.05)))
    run.optimizer.register_step_post_hook(lambda *_: calls.append(run.model.last.weight.detach().sum()))
    train(run)
    run.record("calls", dict(enumerate(calls)))


@pytest.mark.parametrize("stage", [2])
@on_ranks()
def test_the_state_dict_of_a_sharded_optimizer(stage):
    run = start(stage, compiler=None)
    assert run.optimizer.state_dict() == sgd(build(Mlp)).state_dict()
    train(run, 1)
    with pytest.raises(RuntimeError, match=r"deepcompile\.save"):
        run.optimizer.state_dict()


@against_eager([2, 3], optimizer=lambda model: optim.Adam(model.parameters(), 0.05, eps=0.01), compiler=None)
def test_a_sharded_optimizer_loads_the_state_of_a_plain_one(run):
    plain = build(Mlp, seed=1)
    other = optim.Adam(plain.parameters(), 0.02, eps=0.01)
    plain(*run.batch(7, 0)).backward()
    other.step()
    for _ in range(2):
        run.optimizer.load_state_dict(copy.deepcopy(other.state_dict()))
        train(run, 2)


@against_eager([ALONE, 0], optimizer=lambda model: optim.Adam(model.parameters(), 0.05, eps=0.01))
def test_optimizer_state_dict_round_trip(run):
    train(run, 2)
    saved = copy.deepcopy(run.optimizer.state_dict())
    train(run, 1)
    run.optimizer.load_state_dict(saved)
    run.optimizer.param_groups[0]["lr"] = 0.02
    train(run, 2)


def assign_to_data(state, kept, step):
    for entry in state.values() if step == 1 else ():
        for value in entry.values():
            value.data = value.data * 2


def put_aside(state, kept, step):
    if step == 1:
        kept.update(state)
        state.clear()
    elif step == 2:
        state.update(kept)


def replace_and_edit_later(state, kept, step):
    for param, entry in state.items():
        if step == 0:
            kept[param] = entry["exp_avg"] = entry["exp_avg"].clone()
        kept[param].mul_(0.5)


def exchange_moments(state, kept, step):
    for entry in state.values():
        entry["exp_avg"], entry["exp_avg_sq"] = entry["exp_avg_sq"], entry["exp_avg"].abs_()


EDITS = [assign_to_data, put_aside, replace_and_edit_later, exchange_moments]


def check_edit_of_adams_state(stage, edit, **options):
    def loop(run):
        kept = {}
        for step in range(4):
            run.loss(step).backward()
            run.step()
            edit(run.optimizer.state, kept, step)
        run.record("steps", [entry["step"].item() for entry in run.optimizer.state.values()])

    def adam(model):
        return optim.Adam(model.parameters(), 0.05, eps=0.01)

    check(stage, loop, optimizer=adam, compiler=None, **options)


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("stage", [0, 2])
@on_ranks()
def test_edits_of_adams_state(stage, edit):
    check_edit_of_adams_state(stage, edit)


@pytest.mark.parametrize("stage", [0, 2, 3])
@on_ranks()
def test_an_optimizer_that_stepped_before_prepare(stage):
    runs = []
    for kind in (Oracle, Subject):
        model = build(Mlp)
        optimizer = optim.Adam(model.parameters(), 0.05, eps=0.01)
        train(Oracle(model, optimizer), 2)
        runs.append(kind(model, optimizer, stage))
        train(runs[-1])
    assert_same_records(runs[1], runs[0])


@pytest.mark.parametrize("stage", [0, 2])
@on_ranks()
def test_a_list_of_optimizers(stage):
    runs = []
    for kind in (Oracle, Subject):
        model = build(Mlp)
        run = kind(model, [sgd(model.first), optim.AdamW(model.last.parameters(), 0.05, eps=0.01)], stage)
        for step in range(3):
            run.loss(step, run.compile(model)).backward()
            for optimizer in run.optimizer[: 1 if step == 1 else 2]:
                optimizer.step()
                optimizer.zero_grad()
                run.record("gradient", run.grads())
                run.record("weight", run.weights())
        runs.append(run)
    assert_same_records(runs[1], runs[0])


@pytest.mark.parametrize("stage", [2, 3])
@on_ranks()
def test_an_optimizer_that_prepare_never_saw(stage):
    run = start(stage, compiler=None)
    run.optimizer = sgd(run.model)
    with pytest.raises(RuntimeError, match="prepare"):
        train(run)


@pytest.mark.parametrize("stage", [ALONE, 2])
@on_ranks()
def test_learning_rates_that_differ_by_rank(stage):
    run = start(stage)
    run.optimizer.param_groups[0]["lr"] = 0.25 * (1 + run.rank)
    with pytest.raises(RuntimeError, match=r"(?s)rank 0: optimizer.step\(\) at lr 0.25.*rank 1: .* at lr 0.5"):
        train(run, 1)


@against_eager([ALONE], optimizer=lambda model: optim.Adafactor(model.parameters(), 0.01))
def test_the_backend_alone_takes_any_optimizer(run):
    train(run)
