"""Optimizers on shards: every elementwise one matches. test_whole_tensors.py has more on the others."""

import copy

import pytest
import torch
from support import (
    ALONE,
    MODES,
    STAGES,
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
from support.models import Heads, Mlp, Model
from torch import optim

import deepcompile

SHARDED = [1, 2, 3]


class SoftSign(optim.Optimizer):
    """A user's elementwise optimizer, with state that is a tensor and state that is not."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for p in group["params"]:
                if p.grad is not None:
                    state = self.state[p]
                    state["count"] = state.get("count", 0) + 1
                    state["sum"] = state.get("sum", torch.zeros_like(p)) + p.grad
                    self.update(p, state["sum"] / state["count"], group["lr"])

    def update(self, p, mean, lr):
        p.data.sub_(mean / (mean.abs() + 0.1), alpha=lr)


class TrustRatio(SoftSign):
    """A user's optimizer that is not elementwise: it takes norms of whole parameters, as LAMB does."""

    def update(self, p, mean, lr):
        p.sub_(mean * p.norm() / mean.norm(), alpha=lr)


class ScaledByAttribute(SoftSign):
    """It reads what the user has noted on a parameter, and gives it new memory."""

    def update(self, p, mean, lr):
        p.data = p.data - lr * getattr(p, "lr_scale", 1) * mean


class Lookahead(optim.Optimizer):
    def __init__(self, inner):
        super().__init__(inner.param_groups, {})
        self.inner, self.param_groups = inner, inner.param_groups

    @torch.no_grad()
    def step(self, closure=None):
        self.inner.step()
        for p in (p for group in self.param_groups for p in group["params"]):
            p.copy_(self.state[p].setdefault("slow", p.clone()).lerp_(p, 0.5))


class HalvedAdamW(optim.AdamW):
    """A subclass, whose `step` a fused kernel must not replace."""

    def step(self, closure=None):
        for group in self.param_groups:
            group["lr"] /= 2
        return super().step(closure)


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
    "AdamW-subclass": (HalvedAdamW, {"eps": 0.01}),
    "Adamax": (optim.Adamax, {"eps": 0.01}),
    "NAdam": (optim.NAdam, {"eps": 0.01}),
    "RAdam": (optim.RAdam, {"eps": 0.01}),
    "RMSprop": (optim.RMSprop, {"eps": 0.01, "centered": True, "momentum": 0.5}),
    "Rprop": (optim.Rprop, {}),
    "SGD-nesterov-foreach": (optim.SGD, {"momentum": 0.9, "nesterov": True, "foreach": True}),
    "custom": (SoftSign, {}),
}


@pytest.mark.parametrize("name", ELEMENTWISE)
@on_ranks()
def test_elementwise_optimizers(name):
    kind, arguments = ELEMENTWISE[name]
    for stage in STAGES:  # heads take turns, so each parameter keeps a step count of its own
        check(
            stage,
            lambda run: train(run, 4),
            Heads,
            lambda model: kind(model.parameters(), lr=0.05, **arguments),
            compiler=None,
            bucket_mb=3 * TINY_BUCKET_MB,
            elementwise=stage == 2,
        )


def two_groups(model):
    weights, biases = ([p for p in model.parameters() if p.ndim == ndim] for ndim in (2, 1))
    groups = [{"params": weights, "weight_decay": 0.5}, {"params": biases, "lr": 0.1, "weight_decay": 0}]
    optimizer = optim.AdamW(groups, lr=0.01, eps=0.01)
    optimizer.scheduler = optim.lr_scheduler.OneCycleLR(optimizer, [0.05, 0.2], total_steps=6)
    return optimizer


@against_eager(optimizer=two_groups)
def test_two_groups_under_a_scheduler_made_before_prepare(run):
    for step in range(4):
        run.loss(step).backward()
        run.step()
        run.optimizer.scheduler.step()


@against_eager([2], optimizer=lambda model: optim.AdamW(model.parameters(), torch.tensor(0.05), eps=0.01))
def test_a_tensor_learning_rate_under_a_scheduler_made_after_prepare(run):
    scheduler = optim.lr_scheduler.StepLR(run.optimizer, 1, 0.5)
    for step in range(3):
        run.loss(step).backward()
        run.step()
        scheduler.step()


@against_eager(optimizer=lambda model: sgd(model.last))
def test_add_param_group(run):
    train(run, 2)  # until it is added, the first layer's gradient piles up, as in eager
    run.optimizer.add_param_group({"params": run.model.first.parameters(), "lr": 0.02})
    train(run, 2)


@against_eager(STAGES)
def test_step_with_a_closure(run):
    for step in range(3):

        def closure(step=step):
            run.optimizer.zero_grad()
            run.loss(step).backward()
            return step

        assert run.optimizer.step(closure) == step
        run.record("weight", run.weights())


@against_eager(STAGES)
def test_optimizer_hooks(run):
    calls = []
    run.optimizer.register_step_pre_hook(lambda *_: calls.append(run.clip(0.05)))
    run.optimizer.register_step_post_hook(lambda *_: calls.append(run.model.last.weight.detach().sum()))
    train(run)
    run.record("calls", dict(enumerate(calls)))


@pytest.mark.parametrize("stage", SHARDED)
@on_ranks()
def test_the_state_dict_of_a_sharded_optimizer(stage):
    run = start(stage)
    assert run.optimizer.state_dict() == sgd(build(Mlp)).state_dict()
    train(run, 1)
    with pytest.raises(RuntimeError, match=r"deepcompile\.save"):
        run.optimizer.state_dict()


@against_eager(SHARDED, optimizer=lambda model: optim.Adam(model.parameters(), 0.05, eps=0.01))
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


@pytest.mark.parametrize("edit", [assign_to_data, put_aside, replace_and_edit_later, exchange_moments])
@pytest.mark.parametrize(("stage", "offload"), [(0, False), (2, False), (2, True)])
@on_ranks()
def test_edits_of_adams_state(stage, offload, edit):
    def loop(run):
        kept = {}
        for step in range(4):
            run.loss(step).backward()
            run.step()
            edit(run.optimizer.state, kept, step)
        run.record("steps", [entry["step"].item() for entry in run.optimizer.state.values()])

    def adam(model):
        return optim.Adam(model.parameters(), 0.05, eps=0.01)

    check(stage, loop, optimizer=adam, compiler=None, offload_optimizer=offload)


@pytest.mark.parametrize("stage", STAGES)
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


class Scalars(Model):
    def __init__(self):
        super().__init__()
        self.gain, self.shift = torch.nn.Parameter(torch.tensor(0.5)), torch.nn.Parameter(torch.ones(1))

    def forward(self, x):
        return (self.gain * x + self.shift).square().mean()


class CountingInAVector(SoftSign):
    def update(self, p, mean, lr):
        p.sub_(mean, alpha=lr / self.state[p].setdefault("calls", p.new_zeros(1)).add_(1).item())


@pytest.mark.parametrize("kind", [optim.ASGD, optim.NAdam, CountingInAVector])
@on_ranks()
def test_counters_beside_single_weights(kind, tmp_path):
    def make(model):
        return kind([model.shift] if kind is CountingInAVector else [model.gain], lr=0.05)

    for route, offload in (("before prepare", False), ("load_state_dict", True), ("load", False)):
        plain = build(Scalars)
        train(oracle := Oracle(plain, make(plain)), 2)
        deepcompile.save(tmp_path, plain, oracle.optimizer)
        model, saved = copy.deepcopy(plain), copy.deepcopy(oracle.optimizer.state_dict())
        optimizer, oracle.records = make(model), []
        if route == "before prepare":
            optimizer.load_state_dict(saved)
        options = {"elementwise": True} if kind is CountingInAVector else {}
        run = Subject(model, optimizer, 2, offload_optimizer=offload, **options)
        if route == "load_state_dict":
            optimizer.load_state_dict(saved)
        if route == "load":
            deepcompile.load(tmp_path, model, optimizer)
        for each in (oracle, run):
            each.model.zero_grad()
            train(each, 1)
        deepcompile.save(tmp_path, model, optimizer)
        deepcompile.load(tmp_path, model, optimizer)
        for each in (oracle, run):
            train(each, 1)
        assert_same_records(run, oracle)


@pytest.mark.parametrize("stage", STAGES)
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


def on_matrices(name):
    return lambda model: getattr(optim, name)([p for p in model.parameters() if p.ndim == 2], lr=0.01)


@pytest.mark.parametrize("name", ["Muon", "Adafactor"])
@pytest.mark.parametrize("stage", MODES)
@on_ranks()
def test_optimizers_of_whole_matrices(stage, name):
    check(stage, optimizer=on_matrices(name))


@pytest.mark.parametrize("name", ["SparseAdam", "LBFGS"])
@on_ranks()
def test_sparse_adam_and_lbfgs_are_refused(name):
    for stage in STAGES:
        with pytest.raises((ValueError, TypeError), match=name):
            start(stage, optimizer=on_matrices(name))


@pytest.mark.parametrize("stage", STAGES)
@on_ranks()
def test_a_custom_optimizer_that_is_not_elementwise(stage):
    check(stage, optimizer=lambda model: TrustRatio(model.parameters(), lr=0.05))


@pytest.mark.parametrize("stage", SHARDED)
@on_ranks()
def test_an_optimizer_that_prepare_never_saw(stage):
    run = start(stage)
    run.optimizer = sgd(run.model)
    with pytest.raises(RuntimeError, match="prepare"):
        train(run)


def scaled_by_attribute(model):
    model.first.weight.lr_scale = 3
    return ScaledByAttribute(model.parameters(), lr=0.05)


@against_eager(STAGES, optimizer=scaled_by_attribute, compiler=None)
def test_an_optimizer_that_reads_attributes_and_assigns_to_data(run):
    train(run)


@against_eager(STAGES, optimizer=lambda model: Lookahead(sgd(model)), compiler=None)
def test_an_optimizer_that_wraps_another(run):
    train(run)


class CentringConvolutions(SoftSign):
    def update(self, p, mean, lr):
        p.sub_(mean - mean.mean((1, 2, 3), keepdim=True) if p.ndim == 4 else mean, alpha=lr)


class WithConvolution(Mlp):
    def __init__(self):
        super().__init__()
        self.convolution = torch.nn.Conv2d(1, 4, 3, padding=1)

    def forward(self, x):
        return super().forward(self.convolution(x[None, None]))


@on_ranks()
def test_optimizers_that_hide_what_they_need():
    check(2, model=WithConvolution, optimizer=lambda model: CentringConvolutions(model.parameters(), lr=0.05))
    check(2, optimizer=lambda model: Lookahead(optim.Adafactor(model.parameters())))


@pytest.mark.parametrize("stage", [ALONE, 2])
@on_ranks()
def test_learning_rates_that_differ_by_rank(stage):
    run = start(stage)
    run.optimizer.param_groups[0]["lr"] = 0.25 * (1 + run.rank)
    with pytest.raises(RuntimeError, match=r"(?s)rank 0: optimizer.step\(\) at lr 0.25.*rank 1: .* at lr 0.5"):
        train(run, 1)
