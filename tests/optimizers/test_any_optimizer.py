"""Optimizers that the core doesn't know match eager, or are refused."""

import copy

import pytest
import torch
from core.zero.test_optimizers import check_on_heads
from support import (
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
from support.models import Mlp, Model
from torch import optim

import deepcompile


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


@pytest.mark.parametrize(("stage", "elementwise"), [(0, False), (2, True), (3, False)])
@on_ranks()
def test_a_users_elementwise_optimizers(stage, elementwise):
    check_on_heads(stage, lambda model: SoftSign(model.parameters(), 0.05), elementwise=elementwise)
    check_on_heads(stage, lambda model: HalvedAdamW(model.parameters(), 0.05, eps=0.01), elementwise=elementwise)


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


def on_matrices(name):
    return lambda model: getattr(optim, name)([p for p in model.parameters() if p.ndim == 2], lr=0.01)


@pytest.mark.parametrize("name", ["Muon", "Adafactor"])
@pytest.mark.parametrize("stage", [0, 2, 3])
@on_ranks()
def test_optimizers_of_whole_matrices(stage, name):
    check(stage, optimizer=on_matrices(name), compiler=None)


@pytest.mark.parametrize("name", ["SparseAdam", "LBFGS"])
@on_ranks()
def test_sparse_adam_and_lbfgs_are_refused(name):
    for stage in (0, 2):
        with pytest.raises((ValueError, TypeError), match=name):
            start(stage, optimizer=on_matrices(name))


@pytest.mark.parametrize("stage", [0, 2, 3])
@on_ranks()
def test_a_custom_optimizer_that_is_not_elementwise(stage):
    check(stage, optimizer=lambda model: TrustRatio(model.parameters(), lr=0.05), compiler=None)


def scaled_by_attribute(model):
    model.first.weight.lr_scale = 3
    return ScaledByAttribute(model.parameters(), lr=0.05)


@against_eager([0, 2], optimizer=scaled_by_attribute, compiler=None)
def test_an_optimizer_that_reads_attributes_and_assigns_to_data(run):
    train(run)


@against_eager([0, 2], optimizer=lambda model: Lookahead(sgd(model)), compiler=None)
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
