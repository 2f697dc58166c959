"""Optimizers that need whole tensors, but treat each on its own: above stage 0, each tensor has an owner."""

import collections
import copy
import functools
import re

import pytest
import torch
import torch.distributed as dist
from support import (
    TINY_BUCKET_MB,
    Oracle,
    Subject,
    assert_same,
    assert_same_records,
    build,
    by_shapes_alone,
    check,
    on_ranks,
    start,
)
from support import train as plain_training
from support.models import Decoder, Heads, Mlp, Model, Stack, randn
from support.optimizers import OPTIMIZERS, Preconditioned, Several, Wide, muon_and_adamw
from support.tape import replaying
from torch import nn, optim

import deepcompile

SHARDED = [1, 2, 3]
OFFLOAD = {"offload_optimizer": True, "bucket_mb": TINY_BUCKET_MB}


def train(run, steps=3, first=0):
    """With accumulation, clipping and a schedule."""
    run.optimizer = Several(run.optimizer)
    for step in range(first, first + steps):
        with run.no_sync():
            run.loss(step).backward()
        run.loss(step + 10).backward()
        run.record("norm", run.clip(0.05))
        run.step()
        for group in run.optimizer.param_groups:
            group["lr"] *= 0.9


def with_the_subjects_gradients(stage, model, optimizer, steps=3, **options):
    """Muon's bf16 and 8-bit state magnify a gradient's last bit. So eager gets ours, and must then agree exactly."""
    run, plain = start(stage, model, optimizer, **options), build(model)
    oracle = Oracle(plain, Several(optimizer(plain)))
    run.optimizer = Several(run.optimizer)
    for step in range(steps):
        for each in (run, oracle):
            each.loss(step).backward()
            each.clip(0.05)
        grads = run.grads()
        if "param_dtype" not in options:
            assert_same(grads, oracle.grads(), "gradient")
        for name, param in plain.named_parameters():
            param.grad = None if grads[name] is None else grads[name].to(param)
        for each in (run, oracle):
            each.optimizer.step()
            each.optimizer.zero_grad()
        assert_same(run.weights(), oracle.weights(), f"stage {stage}, step {step}", tolerance=1e-6)
    return run


def check_parity(name, stage, **options):
    if name in ("muon", "8-bit"):
        with_the_subjects_gradients(stage, Wide if name == "8-bit" else Decoder, OPTIMIZERS[name], **options)
    else:
        check(stage, train, Stack, OPTIMIZERS[name], **options)


@pytest.mark.parametrize(
    ("name", "world", "stage"),
    [("muon", 2, 1), ("muon", 3, 3), ("adafactor", 5, 2), ("preconditioned", 3, 2), ("8-bit", 2, 3), ("lamb", 2, 2)],
)
def test_parity(ranks, name, world, stage):
    pytest.importorskip({"8-bit": "bitsandbytes", "lamb": "torch_optimizer"}.get(name, "torch"))
    ranks.run(check_parity, name, stage, world=world, compiler="eager" if name == "muon" else None)


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"param_dtype": torch.bfloat16}, {"param_dtype": torch.bfloat16, **OFFLOAD}])
@on_ranks()
def test_muon_on_two_nccl_ranks(options):
    assert dist.get_backend() == "nccl"
    for stage in SHARDED:
        with_the_subjects_gradients(stage, Stack, muon_and_adamw, **options)


@pytest.mark.parametrize(
    ("name", "world", "stage", "options"),
    [
        ("muon", 1, 1, {}),
        ("preconditioned", 1, 3, OFFLOAD),
        ("preconditioned", 2, 1, OFFLOAD),
        ("muon", 2, 3, {"bucket_mb": TINY_BUCKET_MB}),
        ("muon", 4, 3, {"shard_size": 2}),
    ],
)
def test_options(ranks, name, world, stage, options):
    ranks.run(check_parity, name, stage, world=world, compiler=None, **options)


@pytest.mark.parametrize(("stage", "options"), [(1, {}), (3, {}), (3, OFFLOAD)])
@on_ranks()
def test_bf16_over_masters(stage, options):
    with_the_subjects_gradients(stage, Stack, muon_and_adamw, compiler=None, param_dtype=torch.bfloat16, **options)


@pytest.mark.parametrize(("name", "stage"), [("adafactor", 1), ("preconditioned", 3)])
@on_ranks(world=3)
def test_unused_and_frozen_parameters(name, stage):
    def frozen_trunk():
        model = Heads()
        model.trunk.requires_grad_(False)
        return model

    def loop(run):
        for step in range(5):
            run.model.trunk.requires_grad_(step in (2, 3))
            run.mean(lambda rank, step=step: run.model(run.batch(step, rank)[0], "ab"[step % 2])).backward()
            run.step()

    check(stage, loop, frozen_trunk, OPTIMIZERS[name], compiler=None)
    check(stage, plain_training, Heads, OPTIMIZERS[name], compiler=None)


class Odd(Model):
    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)
        self.transposed = nn.Parameter(torch.randn(5, 3).T)
        self.scalar, self.nothing = nn.Parameter(torch.tensor(0.5)), nn.Parameter(torch.empty(0, 2))
        self.precise = nn.Parameter(torch.randn(5, 3, dtype=torch.float64))

    def batch(self, step, rank):
        return (randn(step, rank, 4, 2, 2, 2),)

    def forward(self, x):
        hidden = self.convolution(x).flatten(1) @ self.transposed * self.scalar
        return (hidden.double() @ self.precise).square().mean().float()


@on_ranks(world=3)
def test_odd_shapes_strides_and_dtypes():
    for stage in (1, 3):
        check(stage, plain_training, Odd, OPTIMIZERS["preconditioned"], compiler=None)


class Normalised(optim.Optimizer):
    def __init__(self, model):
        super().__init__(model.named_parameters(), {"lr": 0.1, "count": 0})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["count"] += 1
            for name, p in zip(group["param_names"], group["params"], strict=True):
                self.update(p, name, group)

    def update(self, p, name, group):
        if p.grad is not None:
            p.sub_(p.grad / p.grad.norm(), alpha=group["lr"] * len(name) / 10 / group["count"])


class FillingInGradients(Normalised):
    """As the first Muon does. It would fail on an empty tensor."""

    def update(self, p, name, group):
        p.grad = torch.ones_like(p) if p.grad is None else p.grad
        super().update(p, name, group)
        p.mul_(1 - 0.1 / p.size(0))
        p.grad = None


class EditingGradients(Normalised):
    def update(self, p, name, group):
        super().update(p, name, group)
        if p.grad is not None:
            p.grad.div_(p.grad.abs().max())
            p.data = p.data * 0.9


class CountingInATensor(Normalised):
    def step(self):
        self.param_groups[0]["lr"] = 0.1 / float(self.state.setdefault("calls", torch.zeros(())).add_(1))
        super().step()


class NotingInItsState(Normalised):
    def __init__(self, model):
        super().__init__(model)
        self.state.update({p: {"is_matrix": p.dim() == 2} for p in model.parameters()})

    def update(self, p, name, group):
        if self.state[p]["is_matrix"]:
            super().update(p, name, group)


class NormalisingVectors(Normalised):
    """On matrices it is elementwise."""

    def update(self, p, name, group):
        if p.dim() == 1:
            super().update(p, name, group)


class OnlyForVectors(Normalised):
    def __init__(self, model):
        super().__init__(model.blocks[0])
        self.add_param_group({"params": [("bias", self.param_groups[0]["params"].pop())], "vectors": True})
        self.param_groups[0]["param_names"].pop()

    def update(self, p, name, group):
        assert p.dim() == 1 or "vectors" not in group
        super().update(p, name, group)


STYLES = Normalised, FillingInGradients, EditingGradients, CountingInATensor, NotingInItsState


@pytest.mark.parametrize("kind", [*STYLES, NormalisingVectors, OnlyForVectors])
@on_ranks(world=3)
def test_steps_of_other_styles(kind):
    def loop(run):
        for step in range(3):  # without zero_grad()
            run.loss(step).backward()
            run.optimizer.step()
            run.record("gradient", run.grads())
            run.record("weight", run.weights())
            run.record("count", run.optimizer.param_groups[0]["count"])

    check(3, loop, functools.partial(Stack, 1), kind, compiler=None)  # one rank owns nothing
    if kind in (Normalised, FillingInGradients, CountingInATensor):  # these depend on the rounds
        check(1, loop, Stack, kind, compiler=None, bucket_mb=TINY_BUCKET_MB)


class Batched(optim.Optimizer):
    """As quick versions of Muon do, it multiplies matrices of one shape in a batch, in bf16."""

    def __init__(self, model):
        super().__init__([p for p in model.parameters() if p.dim() == 2], {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        if params := [p for p in self.param_groups[0]["params"] if p.grad is not None]:
            grads = torch.stack([p.grad / p.grad.norm() for p in params]).bfloat16()
            for p, update in zip(params, grads @ grads.mT @ grads, strict=True):
                p.sub_(update, alpha=self.param_groups[0]["lr"])


@on_ranks()
def test_a_step_that_batches_its_matrices():
    with_the_subjects_gradients(2, Stack, Batched, compiler=None)


class Combined(optim.Optimizer):
    def __init__(self, model):
        self.first, self.last = optim.Adafactor(model.first.parameters()), optim.SGD(model.last.parameters(), 0.1)
        super().__init__(self.first.param_groups + self.last.param_groups, {})

    def step(self):
        self.first.step()
        self.last.step()


@on_ranks()
def test_a_wrapper_that_deals_its_groups_out():
    check(3, optimizer=Combined, compiler=None)


class Averaging(Normalised):
    """As a schedule-free optimizer does, it moves the weights for evaluation."""

    def update(self, p, name, group):
        self.state[p].setdefault("first", p.clone())
        super().update(p, name, group)

    def eval(self):
        for p in self.param_groups[0]["params"]:
            p.data.lerp_(self.state[p].get("first", p), 0.5)


@on_ranks(world=3)
def test_a_method_that_moves_the_weights():
    def loop(run):
        plain_training(run, 2)
        run.optimizer.eval()
        run.record("weight", run.weights())

    check(2, loop, functools.partial(Stack, 1), Averaging, compiler=None)


class Lookahead(optim.Optimizer):
    """Like those on PyPI, it never calls Optimizer.__init__(), and the optimizer inside has its own state."""

    def __init__(self, inner):
        self.inner, self.param_groups, self.defaults = inner, inner.param_groups, inner.defaults
        self.state = collections.defaultdict(dict)

    def step(self):
        self.inner.step()
        for p in self.param_groups[0]["params"]:
            p.data.copy_(self.state[p].setdefault("slow", p.data.clone()).lerp_(p.data, 0.5))

    def zero_grad(self):
        self.inner.zero_grad()


@pytest.mark.parametrize("stage", [0, 2])
@on_ranks()
def test_a_wrapper_around_an_optimizer_that_has_trained(stage):
    def trained(model):
        plain_training(Oracle(model, inner := Preconditioned(model.parameters())), 2)
        return Lookahead(inner)

    check(stage, optimizer=trained, compiler=None)


class OnlyForItsOwnShapes(Normalised):
    def update(self, p, name, group):
        assert p.shape in ((0,), (200,), (200, 6))
        super().update(p, name, group)


class Long(Mlp):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(6, 200), nn.Identity()


class ClippingRarely(Normalised):
    def step(self):
        total = sum(float(p.grad.norm()) for p in self.param_groups[0]["params"] if p.grad is not None)
        if total < 1e6:
            super().step()


class Noisy(Normalised):
    def update(self, p, name, group):
        super().update(p, name, group)
        p.add_(torch.randn_like(p))


class Steered(Normalised):
    """The gradients that `steering` chooses for a parameter set its rate."""

    def update(self, p, name, group):
        total = sum(float(each.grad.norm()) for each in self.steering(p, group) if each.grad is not None)
        super().update(p, name, group | {"lr": group["lr"] / (1 + total / 100), "count": 1})


class CouplingGroups(Steered):
    def __init__(self, model):
        super().__init__(model.first)
        self.add_param_group({"params": model.last.named_parameters()})

    def steering(self, p, group):
        return [each for other in self.param_groups if other is not group for each in other["params"]]


class CouplingVectors(Steered):
    def steering(self, p, group):
        return [each for each in group["params"] if each.dim() == p.dim() == 1]


class CouplingAtARateOfZero(Steered):
    def __init__(self, model):
        super().__init__(model)
        self.param_groups[0]["lr"] = torch.tensor(0.0)

    def steering(self, p, group):
        return group["params"]


class KeepingViews(Normalised):
    def update(self, p, name, group):
        if p.grad is not None:
            self.state[p].setdefault("view", p.data).sub_(p.grad / p.grad.norm())


@pytest.mark.parametrize("kind", [CouplingGroups, CouplingVectors, CouplingAtARateOfZero, KeepingViews])
@on_ranks()
def test_what_one_weight_does_not_show(kind):
    with pytest.raises(ValueError, match=rf"{kind.__name__} couples parameters.*zero_stage=0"):
        start(2, optimizer=kind, compiler=None)


class Stacking(optim.Optimizer):
    """It updates a group as one stack, whose momentum it keeps under the group's first parameter."""

    def __init__(self, model, apart=False):
        by_dims = [[p for p in model.parameters() if p.dim() == dims] for dims in (1, 2)]
        lists = [[p] for params in by_dims for p in params] if apart else by_dims
        super().__init__([{"params": params} for params in lists], {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        for group in (group for group in self.param_groups if group["params"]):
            grads = self.stacked([p.grad.flatten() for p in group["params"]])
            momenta = self.state[group["params"][0]].setdefault("momenta", torch.zeros_like(grads)).lerp_(grads, 0.5)
            for p, momentum in zip(group["params"], momenta, strict=True):
                p.sub_(momentum.view_as(p) / momentum.norm(), alpha=group["lr"])

    def stacked(self, grads):
        return torch.stack(grads)


class Distributed(Stacking):
    def stacked(self, grads):
        dist.broadcast(stack := torch.stack(grads), 0)
        return stack


@on_ranks()
def test_the_remedies_for_an_optimizer_that_communicates_and_stacks(tmp_path):
    with pytest.raises(ValueError, match=r"communicates.*broadcast.*zero_stage=0.*single-device.*group of its own"):
        start(2, Stack, Distributed, compiler=None)
    check(0, model=Stack, optimizer=Distributed, compiler=None)
    with pytest.raises(ValueError, match=r"Stacking keeps the state of several.*group of its own"):
        start(2, Stack, Stacking, compiler=None)

    oracle = Oracle(model := build(Stack), Stacking(model))
    plain_training(oracle, 4)
    first, resumed = (start(stage, Stack, lambda model: Stacking(model, apart=True), compiler=None) for stage in (3, 0))
    plain_training(first, 3)
    deepcompile.save(tmp_path, first.model, first.optimizer)
    deepcompile.load(tmp_path, resumed.model, resumed.optimizer)
    resumed.loss(3).backward()
    resumed.step()
    assert_same(resumed.weights(), oracle.weights())


class CouplingLate(Normalised):
    def update(self, p, name, group):
        if group["count"] == 6 and p.grad is not None:
            group["total"] = group.get("total", 0) + float(p.grad.norm())
        super().update(p, name, group)


@on_ranks()
def test_refusals():
    for kind, cause in ((ClippingRarely, "clip_grad_norm_"), (Noisy, "random numbers")):
        with pytest.raises(ValueError, match=rf"{kind.__name__} couples parameters.*{cause}"):
            start(2, optimizer=kind, compiler=None)
    with pytest.raises(ValueError, match=r"fails on small trial weights.*zero_stage=0"):
        start(2, Long, OnlyForItsOwnShapes, compiler=None)
    for kind in (ClippingRarely, OnlyForItsOwnShapes):
        check(0, model=Long, optimizer=kind, compiler=None)
    with pytest.raises(ValueError, match="offload_optimizer=False"):
        start(2, optimizer=CountingInATensor, compiler=None, **OFFLOAD)
    run = start(2, optimizer=CouplingLate, compiler=None)
    with pytest.raises(RuntimeError, match=r"CouplingLate couples parameters.*zero_stage=0"):
        plain_training(run, 6)


class Failing(Normalised):
    def update(self, p, name, group):
        if name == "blocks.1.linear.weight" and p.numel():  # which no trial has
            raise ArithmeticError("no convergence")
        super().update(p, name, group)


@on_ranks()
def test_a_step_that_fails_on_one_owner_raises_on_all():
    run = start(2, Stack, Failing, compiler=None, bucket_mb=TINY_BUCKET_MB)
    with pytest.raises((ArithmeticError, RuntimeError), match=r"no convergence|Failing\.step\(\) raised on rank"):
        plain_training(run, 1)
    run.weights()  # the ranks are still in step


@on_ranks(world=3, cpu=True)  # a GPU's pool has no world of three
def test_each_entry_of_the_state_is_on_one_rank():
    run = start(2, Stack, OPTIMIZERS["preconditioned"], compiler=None)
    plain_training(run, 1)
    owned = [None] * run.world
    dist.all_gather_object(owned, [name for name, p in run.model.named_parameters() if run.optimizer.state.get(p)])
    assert sorted(name for names in owned for name in names) == sorted(dict(run.model.named_parameters()))
    assert list(map(len, owned)) == [2, 2, 2]
    with pytest.raises(RuntimeError, match=r"Preconditioned\.largest_factor\(\).*zero_stage=0"):
        run.optimizer.largest_factor()

    run = start(2, functools.partial(Stack, 1), OPTIMIZERS["preconditioned"], compiler=None)
    plain_training(run, 1)
    with pytest.raises(RuntimeError, match=r"deepcompile\.save"):  # also on the rank that owns nothing
        run.optimizer.state_dict()


@pytest.mark.parametrize("options", [{}, OFFLOAD])
@on_ranks()
def test_state_from_a_plain_optimizer(options):
    runs = []
    for kind in (Oracle, functools.partial(Subject, **options)):
        model = build(Mlp)
        optimizer = Preconditioned(model.parameters())
        plain_training(Oracle(model, optimizer), 2)
        saved = copy.deepcopy(optimizer.state_dict())
        runs.append(kind(model, optimizer, 3))
        plain_training(runs[-1], 2)
        optimizer.load_state_dict(saved)
        plain_training(runs[-1], 2)
    assert_same_records(runs[1], runs[0])


@on_ranks()
def test_bitsandbytes_keeps_a_module_in_32_bits():
    """Trainer asks that for embeddings."""
    manager = pytest.importorskip("bitsandbytes").optim.GlobalOptimManager.get_instance()

    def optimizer(model):
        manager.register_module_override(model.middle, "weight", {"optim_bits": 32})
        return OPTIMIZERS["8-bit"](model)

    try:
        run = start(2, Wide, optimizer, compiler=None)
        plain_training(run, 1)
        for layer, dtype in ((run.model.middle, torch.float32), (run.model.last, torch.uint8)):
            assert all(
                entry["state1"].dtype == dtype for entry in filter(None, [run.optimizer.state.get(layer.weight)])
            )
    finally:
        manager.initialize()


@on_ranks()
@by_shapes_alone()
def test_a_budget_counts_the_owners_workspace():
    def least(optimizer, remark=None):
        with pytest.raises(ValueError, match=remark) as refusal:
            start(2, Wide, optimizer, compiler=None, memory_budget=1)
        return int(str(refusal.value).split("(")[1].split()[0])

    budget = least(muon_and_adamw, "optimizer workspace")
    assert budget > least(lambda model: optim.SGD(model.parameters(), 0.1, momentum=0.5))
    with_the_subjects_gradients(
        2, Wide, muon_and_adamw, compiler=None, memory_budget=4 * budget, offload_optimizer="auto"
    )


@pytest.mark.parametrize("stage", [2, 3])
@on_ranks()
def test_a_captured_step(stage):
    def muon(model):
        return optim.Muon([p for p in model.parameters() if p.dim() == 2], 0.02)

    def matrices():
        model = Stack()
        for block in model.blocks:
            block.linear.bias.requires_grad_(False)
        return model

    def weights_after_steps(capture):
        run = start(stage, matrices, muon, bucket_mb=TINY_BUCKET_MB)

        @capture
        def step(batch):
            run.forward(batch).backward()
            run.optimizer.step()
            run.optimizer.zero_grad()

        for number in range(9):
            step(*run.batch(number, run.rank))
        return run.weights(), deepcompile.explain(run.model)

    with replaying():
        (expected, _), (actual, report) = map(weights_after_steps, (lambda function: function, deepcompile.capture))
    assert re.search(r"replays: [1-9]", dict(report.sections)["Replays"])
    assert_same(actual, expected, tolerance=1e-6)


@on_ranks()
def test_transfers_overlap_the_updates():
    run = start(2, lambda: Stack(8), OPTIMIZERS["adafactor"], compiler=None, bucket_mb=TINY_BUCKET_MB)
    run.loss(0).backward()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        run.optimizer.step()
    marks = {
        "deepcompile: all-to-all of gradients to": "i",
        "deepcompile: wait for all-to-all of gradients to": "I",
        "deepcompile: all-to-all of weights from": "o",
        "deepcompile: wait for all-to-all of weights from": "O",
        "aten::lerp_": "u",
    }
    events = sorted(profile.events(), key=lambda event: event.time_range.start)
    order = "".join(mark for event in events for name, mark in marks.items() if event.name.startswith(name))
    assert re.fullmatch(r"iIiu+o(Iiu+Oo)+Iu+OoO", order), order
