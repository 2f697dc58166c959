"""Optimizers that torch doesn't ship: what their steps may do on shards, and their own protocols."""

import copy
import io
import itertools
import pickle
import types
from unittest import mock

import pytest
import torch
from support import (
    TINY_BUCKET_MB,
    Oracle,
    Subject,
    against_eager,
    assert_same,
    assert_same_records,
    build,
    check,
    device,
    on_ranks,
    sgd,
    start,
    train,
)
from support.models import Heads, Mlp
from torch import nn, optim

import deepcompile
from deepcompile._features.offload.optimizer_state import Offload

OFFLOAD = {"offload_optimizer": True, "bucket_mb": TINY_BUCKET_MB}
DECLARED = {"elementwise": True}
LATE = 4  # after the steps of prepare()'s trial


class Ruled(optim.Optimizer):
    """SGD along what `rule(p, name, group, state)` returns."""

    def __init__(self, model, rule):
        super().__init__(model.named_parameters(), {"lr": 0.1, "count": 0})
        self.rule = rule

    @torch.no_grad()
    def step(self, closure=None, scale=1.0):
        for group in self.param_groups:
            group["count"] += 1
            for name, p in zip(group["param_names"], group["params"], strict=False):
                if p.grad is not None:
                    p.sub_(self.rule(p, name, group, self.state[p]), alpha=group["lr"] * scale)


def ruled(rule):
    return lambda model: Ruled(model, rule)


def plain(p, name, group, state):
    return p.grad


def adaptive_rate(p, name, group, state):
    """As in Prodigy, a sum over all parameters sets the rate, and takes a while to matter."""
    group["distance"] = group.get("distance", 0.0) + 1e-12 * torch.dot(p.grad.flatten(), p.grad.flatten()).item()
    return p.grad * (1 + group["distance"])


def rare_projection(p, name, group, state):
    """As in AdamP, random gradients never take the branch."""
    return p.grad / 2 if (p.grad * p).sum().abs() < 1e-3 else p.grad


@on_ranks()
def test_steps_that_only_look_elementwise():
    for options in ({}, DECLARED):
        with pytest.raises(ValueError, match=r"Ruled couples parameters.*zero_stage=0"):
            start(2, optimizer=ruled(adaptive_rate), compiler=None, **options)
        check(0, optimizer=ruled(adaptive_rate), compiler=None, **options)
    check(2, optimizer=ruled(rare_projection), compiler=None)


@on_ranks(world=1)
def test_a_world_of_one_may_couple_parameters():
    check(2, optimizer=ruled(adaptive_rate), compiler=None)


NOT_ELEMENTWISE = {
    "norm": lambda p, name: p.grad / p.grad.norm(),
    "max": lambda p, name: p.grad / float(p.data.abs().max()),
    "position": lambda p, name: p.grad.cumsum(0),
    "by rank": lambda p, name: p.grad + 0.5 * p if p.ndim == 2 else p.grad,
    "by shape": lambda p, name: p.grad.T.flip(0).T if p.shape == (5, 7) else p.grad,
    "by name": lambda p, name: p.grad.roll(1) if name == "last.bias" else p.grad,
}


def from_step(first, turn):
    return ruled(lambda p, name, group, state: turn(p, name) if group["count"] >= first else p.grad)


@on_ranks()
def test_a_step_that_stops_being_elementwise():
    check(3, lambda run: train(run, LATE), optimizer=from_step(LATE, NOT_ELEMENTWISE["by shape"]), compiler=None)


@on_ranks()
def test_a_false_declaration():
    for turn in NOT_ELEMENTWISE.values():
        with pytest.raises(ValueError, match=r"Ruled was declared elementwise.*Leave out elementwise=True"):
            start(2, optimizer=from_step(0, turn), compiler=None, **DECLARED)
        with pytest.raises(RuntimeError, match="Ruled was declared elementwise"):
            train(start(2, optimizer=from_step(LATE, turn), compiler=None, **DECLARED), LATE)


class Renamed(optim.SGD):
    def __init__(self, model):
        super().__init__(model.parameters(), 0.1, momentum=0.5)


class Overriding(Renamed):
    def step(self):
        super().step()


@on_ranks()
def test_only_known_or_declared_optimizers_run_on_flat_parts():
    for kind, options, is_flat in ((Renamed, {}, True), (Overriding, {}, False), (Overriding, DECLARED, True)):
        train(run := start(2, optimizer=kind, compiler=None, **options), 1)
        dims = {entry["momentum_buffer"].dim() for entry in run.optimizer.state.values()}
        assert (dims == {1}) is is_flat


class NeedingAGradient(Renamed):
    @torch.no_grad()
    def step(self):
        params = [p for p in self.param_groups[0]["params"] if p.grad is not None]
        torch._foreach_add_(params, [p.grad for p in params], alpha=-0.1)


@on_ranks()
def test_an_optimizer_that_needs_the_declaration():
    with pytest.raises(ValueError, match=r"NeedingAGradient.*Pass elementwise=True"):
        start(2, optimizer=NeedingAGradient, compiler=None)
    check(2, optimizer=NeedingAGradient, compiler=None, **DECLARED)


SWITCH = {"limit": None}
CLIPS = {
    "global": lambda optimizer, scale: SWITCH["limit"],
    "attribute": lambda optimizer, scale: optimizer.limit,
    "group": lambda optimizer, scale: optimizer.param_groups[0].get("limit"),
    "argument": lambda optimizer, scale: scale,
    "count": lambda optimizer, scale: 0.01 * (optimizer.param_groups[0]["count"] == LATE),
    "state": lambda optimizer, scale: 0.01 * any(each.get("step", 0) == LATE for each in optimizer.state.values()),
}


class Clipping(Ruled):
    """Clips the norm of the model's gradients, once `switch` gives a limit. It needs whole tensors anyway."""

    def __init__(self, model, switch, normalises):
        super().__init__(model, self.direction)
        self.model, self.switch, self.normalises, self.limit = model, switch, normalises, None

    def direction(self, p, name, group, state):
        state["step"] = state.get("step", 0) + 1
        return p.grad * (p.norm() if self.normalises else 1)

    def step(self, scale=None):
        if limit := CLIPS[self.switch](self, scale):
            nn.utils.clip_grad_norm_(self.model.parameters(), limit)
        super().step()


@pytest.mark.parametrize("switch", CLIPS)
@on_ranks()
def test_a_clip_that_is_switched_on_late(switch):
    def loop(run):
        SWITCH["limit"] = None
        for step in range(LATE + 1):
            if step == LATE:
                SWITCH["limit"] = run.optimizer.limit = run.optimizer.param_groups[0]["limit"] = 0.01
            run.loss(step).backward()
            run.record("weight", run.weights())
            run.optimizer.step(0.01 if step == LATE else None)
            run.optimizer.zero_grad()
        run.record("weight", run.weights())

    for stage, options in [(3, {}), (1, DECLARED)][: 2 if switch == "global" else 1]:
        SWITCH["limit"] = None
        run = start(stage, optimizer=lambda model: Clipping(model, switch, not options), compiler=None, **options)  # noqa: B023
        with pytest.raises(RuntimeError, match=r"Clipping (couples parameters|failed its trial on rank)"):
            loop(run)
        assert_same(run.weights(), run.records[-1][1], tolerance=0)
    check(0, loop, optimizer=lambda model: Clipping(model, switch, True), compiler=None)


@on_ranks()
def test_a_step_that_starts_mixing_parameters():
    def rule(p, name, group, state):
        earlier, group["earlier"] = group.get("earlier"), p.grad if group["count"] >= LATE else None
        return p.grad if earlier is None else p.grad + earlier.sum()

    with pytest.raises(RuntimeError, match="couples parameters"):
        train(start(2, optimizer=ruled(rule), compiler=None), LATE)


class OwnLoss(Ruled):
    def step(self, closure):
        super().step(scale=float(closure()))


@on_ranks()
def test_a_step_that_steers_by_the_loss():
    with pytest.raises(RuntimeError, match=r"OwnLoss's step\(\).*steers by its loss.*needs no closure"):
        start(0, optimizer=lambda model: OwnLoss(model, plain), compiler=None).optimizer.step(lambda: 1.0)


def in_roundabout_ways(p, name, group, state):
    if not state:
        state.update(sum=torch.zeros(p.shape, device=p.device), flat=p.new_zeros(p.numel()), calls=torch.zeros(1))
    state["calls"] += 1
    state["sum"].add_(copy.deepcopy(p.grad).double().to(p))
    state["flat"][:] = torch.max(state["flat"], p.grad.reshape(-1).abs())
    update = torch.nn.functional.softsign(state["sum"]) * (1 + state["flat"].view(p.size())) / state["calls"].item()
    update[update * p.grad < 0] = 0
    return torch.where(update > 0, update, update.clip(-0.1) ** 3)


def by_shape_and_name(p, name, group, state):
    decay = 0.5 * p if p.ndim > 1 and p.size(0) == 7 else 0
    return (p.grad + decay) * (2 if name == "last.bias" else 1) / p.numel() ** 0.5 * (group["count"] < LATE)


def through_raw_memory(p, name, group, state):
    values = p.grad.cpu().numpy().reshape(p.numel())
    return torch.from_numpy(values / (1 + abs(values))).to(p.device).view(p.shape)


@pytest.mark.parametrize(
    ("rule", "options"),
    [(in_roundabout_ways, DECLARED | OFFLOAD), (by_shape_and_name, OFFLOAD), (through_raw_memory, DECLARED)],
)
@on_ranks()
def test_elementwise_steps_of_other_styles(rule, options):
    check(2, lambda run: train(run, LATE + 1), optimizer=ruled(rule), compiler=None, **options)


@on_ranks()
def test_a_step_may_copy_a_sharded_parameter():
    check(3, optimizer=ruled(lambda p, name, group, state: p.grad + copy.deepcopy(p)), compiler=None)


@on_ranks()
def test_bitsandbytes_gets_no_parts():
    """On a GPU its kernels would end the process on an empty one."""
    adamw = pytest.importorskip("bitsandbytes").optim.AdamW

    def loop(run):
        train(run)
        assert all(entry["state1"].shape == p.shape for p, entry in run.optimizer.state.items())

    check(2, loop, optimizer=lambda model: adamw(model.parameters(), 0.01, eps=0.01), compiler=None, **DECLARED)


class CountingInATensor(Ruled):
    def step(self, closure=None):
        super().step(scale=1 / float(self.state.setdefault("calls", torch.zeros(())).add_(1)))


@on_ranks()
def test_a_step_that_offload_would_count_twice():
    with pytest.raises(ValueError, match=r"once for each bucket.*offload_optimizer=False"):
        start(2, optimizer=lambda model: CountingInATensor(model, plain), compiler=None, **OFFLOAD)
    check(2, optimizer=lambda model: CountingInATensor(model, plain), compiler=None)


class Decaying(Ruled):
    def step(self, closure=None):
        super().step()
        for p in self.param_groups[0]["params"]:
            p.data.mul_(0.9)


@against_eager([0, 2], model=Heads, optimizer=lambda model: Decaying(model, plain), compiler=None)
def test_a_step_that_moves_weights_without_gradients(run):
    train(run)


@against_eager([0, 2], optimizer=ruled(plain), compiler=None)
def test_arguments_of_step(run):
    for args, kwargs in [((), {"scale": 0.5}), ((None, 2.0), {})]:
        run.loss(0).backward()
        run.optimizer.step(*args, **kwargs)
        run.record("weight", run.weights())
    if not run.is_oracle:
        with pytest.raises(RuntimeError, match=r"(?s)rank 0: .*arguments \[0\.0\].*rank 1: .*arguments \[1\.0\]"):
            run.optimizer.step(scale=torch.tensor(float(run.rank)))


class ScheduleFree(optim.Optimizer):
    """It trains at one point and evaluates at another, and steps only in training mode."""

    def __init__(self, model):
        super().__init__(model.parameters(), {"lr": 0.1, "training": False, "count": 0})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            assert group["training"], "call train() first"
            group["count"] += 1
            for p in (p for p in group["params"] if p.grad is not None):
                z = self.state[p].setdefault("z", p.clone()).sub_(p.grad, alpha=group["lr"])
                p.lerp_(z, 1 / (1 + group["count"]))

    def train(self):
        self._switch(True, 0.5)

    def eval(self):
        self._switch(False, -1.0)

    def _switch(self, training, weight):
        for group in self.param_groups:
            for p in group["params"] if group["training"] != training else ():
                if "z" in self.state[p]:
                    p.data.lerp_(self.state[p]["z"], weight)
            group["training"] = training

    def halve(self):
        for entry in self.state.values():
            entry["z"].mul_(0.5)

    def restart(self):
        for p, entry in self.state.items():
            entry["z"].copy_(p.detach())

    def spread(self):
        return sum(entry["z"].norm() for entry in self.state.values())


@pytest.mark.parametrize(("stage", "options"), [(0, {}), (2, OFFLOAD | DECLARED), (3, OFFLOAD)])
@on_ranks()
def test_train_and_eval_of_a_schedule_free_optimizer(stage, options):
    def loop(run):
        for _ in range(2):
            run.optimizer.train()
            train(run, 2)
            run.optimizer.eval()
            run.record("averaged", run.weights())
            with torch.no_grad():
                run.record("loss", run.model(*run.batch(0, 0)))
            if "elementwise" in options:
                run.optimizer.halve()

    check(stage, loop, optimizer=ScheduleFree, compiler=None, **options)


@pytest.mark.parametrize("stage", [0, 3])
@on_ranks()
def test_eval_moves_the_master_weights(stage):
    run = start(stage, optimizer=ScheduleFree, compiler=None, param_dtype=torch.bfloat16)
    run.optimizer.train()
    train(run, 2)
    before = run.weights()
    run.optimizer.eval()
    assert not torch.equal(run.weights()["last.weight"], before["last.weight"])
    run.optimizer.train()
    assert_same(run.weights(), before)


@on_ranks()
def test_resuming_a_schedule_free_optimizer(tmp_path):
    saved, resumed = (start(stage, optimizer=ScheduleFree, compiler=None) for stage in (2, 3))
    saved.optimizer.train()
    train(saved, 2)
    saved.optimizer.eval()
    deepcompile.save(tmp_path, saved.model, saved.optimizer)
    deepcompile.load(tmp_path, resumed.model, resumed.optimizer)
    for run in (saved, resumed):
        run.optimizer.train()
        train(run, 2)
    assert_same(resumed.weights(), saved.weights())


@on_ranks()
def test_other_methods_that_need_whole_state():
    for stage in (0, 2):
        run = start(stage, optimizer=ScheduleFree, compiler=None)
        run.optimizer.train()
        train(run, 1)
        if stage == 0:
            run.optimizer.restart()
            assert_same(run.optimizer.spread(), sum(p.detach().norm() for p in run.model.parameters()))
        for name in ("halve", "restart", "spread") if stage else ():
            with pytest.raises(RuntimeError, match=rf"ScheduleFree\.{name}\(\) uses .*elementwise=True.*zero_stage=0"):
                getattr(run.optimizer, name)()


class Sam(optim.Optimizer):
    """It takes the gradient again at a point uphill."""

    def __init__(self, model):
        super().__init__(model.parameters(), {})
        self.base = optim.SGD(self.param_groups, lr=0.1, momentum=0.5)
        self.param_groups = self.base.param_groups

    @torch.no_grad()
    def first_step(self):
        params = self.param_groups[0]["params"]
        norm = torch.stack([p.grad.norm() for p in params]).norm()
        for p in params:
            self.state[p]["before"] = p.data.clone()
            p.add_(0.1 * p.grad / norm)
        self.zero_grad()

    @torch.no_grad()
    def second_step(self):
        for p in self.param_groups[0]["params"]:
            p.data = self.state[p]["before"]
        self.base.step()

    def step(self, closure=None):
        self.first_step()
        closure()
        self.second_step()


@pytest.mark.parametrize("stage", [0, 3])
@on_ranks()
def test_an_optimizer_that_runs_the_closure_itself(stage):
    with pytest.raises((ValueError, RuntimeError), match=r"Sam's step\(\) runs the closure.*optimizer\.base, to prep"):
        start(stage, optimizer=Sam, compiler=None).optimizer.step(lambda: None)
    runs = []
    for kind in (Oracle, Subject):
        sam = Sam(model := build(Mlp))
        runs.append(run := kind(model, sam.base, stage))
        for step in range(3):
            run.loss(step).backward()
            if step == 1:
                sam.first_step()
                run.loss(step).backward()
                sam.second_step()
            else:
                sam.step(lambda run=run, step=step: run.loss(step).backward())
            sam.zero_grad()
            run.record("weight", run.weights())
    assert_same_records(runs[1], runs[0])


@on_ranks()
def test_copies_of_an_optimizer():
    def adam(model):
        return optim.Adam(model.parameters())

    run = start(2, optimizer=adam, compiler=None)
    train(run, 1)
    for route in (copy.copy, copy.deepcopy, pickle.dumps, lambda value: torch.save(value, io.BytesIO())):
        for value in (run.optimizer, run.optimizer.state)[: 1 if route is copy.copy else 2]:
            with pytest.raises(RuntimeError, match=r"deepcompile\.save"):
                route(value)
    run = start(0, optimizer=adam, compiler=None)
    train(run, 1)
    copied = pickle.loads(pickle.dumps(run.optimizer)).state_dict()["state"]
    assert_same(copied[0], run.optimizer.state_dict()["state"][0], tolerance=0)


def assert_capture_is_refused(capture):
    run = start(2, optimizer=lambda model: optim.Adam(model.parameters()), compiler=None)
    train(run, 1)
    run.loss(1).backward()
    before = run.weights()
    with pytest.raises(RuntimeError, match=r"CUDA graph.*outside torch\.cuda\.graph"), capture():
        run.optimizer.step()
    assert_same(run.weights(), before, tolerance=0)
    run.optimizer.step()
    assert all(entry["step"] == 2 for entry in run.optimizer.state.values())


@on_ranks(world=1, cpu=True)
def test_a_step_while_a_stream_seems_to_be_capturing():
    assert_capture_is_refused(
        lambda: mock.patch.multiple(torch.cuda, is_initialized=lambda: True, is_current_stream_capturing=lambda: True)
    )


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@on_ranks(world=1)
def test_a_step_inside_a_cuda_graph():
    assert_capture_is_refused(lambda: torch.cuda.graph(torch.cuda.CUDAGraph()))


def test_offload_pins_memory_on_the_models_device():
    with mock.patch("torch.cuda.device") as switch, mock.patch("torch.empty_like") as allocate:
        offload = Offload(torch.device("cuda:1"))
        offload.away = {0}
        switch.return_value.__exit__.side_effect = lambda *_: allocate.assert_called_once()
        offload.place(torch.zeros(1), 0)
    switch.assert_called_once_with(torch.device("cuda:1"))


def add_adapter(model):
    torch.manual_seed(1)
    model.adapter = nn.Linear(5, 5).to(device())
    model.last.register_forward_hook(lambda module, args, output: output + model.adapter(output))
    return model


@against_eager([2], compiler=None)
def test_a_late_adapter_with_its_own_optimizer_beside_trained_layers(run):
    run.optimizer = sgd(add_adapter(run.model).adapter)
    train(run)


@pytest.mark.parametrize("route", ["group", "own optimizer", "new optimizer"])
@on_ranks()
def test_an_adapter_added_after_prepare(route):
    run = start(2, compiler=None)
    train(run, 1)
    adapter = add_adapter(run.model.requires_grad_(False)).adapter
    if route == "group":
        run.optimizer.add_param_group({"params": adapter.parameters()})
    else:
        run.optimizer = sgd(adapter if route == "own optimizer" else run.model)
    run.loss(1).backward()
    with pytest.raises(RuntimeError, match=r"build a new model.*full_state_dict"):
        run.optimizer.step()

    def rebuilt():
        model = add_adapter(Mlp())
        model.load_state_dict(deepcompile.full_state_dict(run.model))
        return model

    check(2, model=rebuilt, compiler=None)


class Clearing(optim.SGD):
    def __init__(self, model, clear):
        super().__init__(model.parameters(), 0.1)
        self.clear = clear

    def step(self):
        super().step()
        self.clear(self)


def clear_to_none(optimizer):
    optimizer.zero_grad()


def clear_in_place(optimizer):
    optimizer.zero_grad(set_to_none=False)


def clear_by_assignment(optimizer):
    for p in optimizer.param_groups[0]["params"]:
        if p.grad is not None:
            p.grad = torch.zeros_like(p)


@pytest.mark.parametrize(
    ("stage", "options", "clear"),
    [
        (0, {"param_dtype": torch.bfloat16}, clear_in_place),
        (1, DECLARED, clear_to_none),
        (1, DECLARED, clear_by_assignment),
        (3, OFFLOAD, clear_to_none),
        (3, OFFLOAD, clear_by_assignment),
    ],
)
@on_ranks()
def test_a_step_that_clears_its_gradients(stage, options, clear):
    ours = start(stage, optimizer=lambda model: Clearing(model, clear), compiler=None, **options)
    usual = start(stage, optimizer=lambda model: optim.SGD(model.parameters(), 0.1), compiler=None, **options)
    train(usual, 3)
    for step in range(3):
        ours.loss(step).backward()
        ours.optimizer.step()
    assert_same(ours.weights(), usual.weights())


RATES, RATES_BY_ID = {}, {}


def by_global(model):
    for number, p in enumerate(model.parameters()):
        RATES[p] = RATES_BY_ID[id(p)] = 0.5**number
    return Ruled(
        model, lambda p, *_: p.grad * RATES.get(p, 1) * RATES_BY_ID.get(id(p), 1) * isinstance(p, nn.Parameter)
    )


def by_object(model):
    model.names = {p: name for name, p in model.named_parameters()}
    return Ruled(model, lambda p, *_: p.grad * len(model.names[p]) / 10 * (p is not model.first.bias))


@pytest.mark.parametrize("make", [by_global, by_object])
@on_ranks()
def test_a_step_that_looks_parameters_up(make):
    for stage, options in ((0, {}), (2, DECLARED), (3, {})):
        check(stage, optimizer=make, compiler=None, **options)


@against_eager([3], optimizer=ruled(plain), compiler=None)
def test_a_step_under_a_profiler_that_keeps_its_tensors(run):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True):
        train(run, 1)
    run.loss(1).backward()
    with torch.inference_mode():
        run.optimizer.step()
    run.record("weight", run.weights())


CALLS = 0


class KeepingThingsElsewhere(Ruled):
    """Its moments are in a table of its own, and its counts in an object and a global."""

    def __init__(self, model):
        global CALLS
        super().__init__(model, self.direction)
        self.moments, self.schedule, CALLS = {}, types.SimpleNamespace(count=0), 0

    def direction(self, p, name, group, state):
        return self.moments.setdefault(p, torch.zeros_like(p)).mul_(0.5).add_(p.grad)

    def step(self):
        global CALLS
        CALLS += 1
        self.schedule.count += 1
        super().step(scale=1 / max(CALLS + self.schedule.count - LATE, 1))


@against_eager([2], optimizer=KeepingThingsElsewhere, compiler=None, bucket_mb=TINY_BUCKET_MB)
def test_neither_trials_nor_rounds_leave_a_trace(run):
    train(run, LATE)
    run.record("counts", (CALLS, run.optimizer.schedule.count))


def counting_further_away(model):
    """Its counts are in a class, a closure, a helper's global and two iterators."""
    global CALLS
    CALLS = enclosed = 0

    def tick():
        global CALLS
        nonlocal enclosed
        CALLS, enclosed = CALLS + 1, enclosed + 1
        return CALLS + enclosed

    class Counting(Ruled):
        count = 0

        def step(self):
            type(self).count += 1
            self.counts = self.count + tick() + next(self.numbers) + next(self.squares)
            super().step(scale=1 / self.counts)

    optimizer = Counting(model, plain)
    optimizer.numbers, optimizer.squares = itertools.count(), (n * n for n in itertools.count())
    return optimizer


@against_eager([2], optimizer=counting_further_away, compiler=None, bucket_mb=TINY_BUCKET_MB)
def test_trials_advance_no_count_that_the_code_names(run):
    train(run)
    run.record("counts", run.optimizer.counts)


def masked(model):
    optimizer = Ruled(model, lambda p, name, group, state: torch.where(state.get("mask", p > 0), p.grad, 0))
    optimizer.state.update({p: {"mask": p.detach() < 0} for p in model.parameters()})
    return optimizer


@against_eager([0, 2], optimizer=masked, compiler=None)
def test_state_that_is_no_float_keeps_its_dtype(run):
    train(run)


class Counting(Ruled):
    """One count is in `state`, as MADGRAD's is. The other is an attribute, which state_dict() adds."""

    def __init__(self, model):
        super().__init__(model, plain)
        self.count = 0

    def step(self):
        self.count += 1
        self.state["count"] = self.state.get("count", 0) + 1
        super().step(scale=1 / (self.count + self.state["count"]))

    def state_dict(self):
        return super().state_dict() | {"count": self.count}

    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict)
        self.count = state_dict["count"]


@pytest.mark.parametrize("stage", [0, 2])
@on_ranks()
def test_state_that_belongs_to_no_parameter_is_saved(tmp_path, stage):
    first, resumed = (start(stage, optimizer=Counting, compiler=None) for _ in range(2))
    train(first)
    deepcompile.save(tmp_path, first.model, first.optimizer)
    deepcompile.load(tmp_path, resumed.model, resumed.optimizer)
    for run in (first, resumed):
        train(run)
    assert_same(resumed.weights(), first.weights(), tolerance=0)
    if stage:
        first.optimizer.state["table"] = torch.zeros(2)
        with pytest.raises(RuntimeError, match="'table' can't be resharded"):
            deepcompile.save(tmp_path, first.model, first.optimizer)
