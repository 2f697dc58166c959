"""The state of optimizers that have owners, or wrap others, resumes at any world size and stage."""

import collections
import copy
from pathlib import Path
from unittest import mock

import pytest
import torch
from support import TINY_BUCKET_MB, Subject, assert_same, build, device, on_ranks, start
from support.models import Mlp
from support.optimizers import OPTIMIZERS, Preconditioned, Several, Wide
from torch import optim

import deepcompile
from deepcompile._features.offload.optimizer_state import Offload

OFFLOAD = {"offload_optimizer": True, "bucket_mb": TINY_BUCKET_MB}


def train(model, optimizer, steps):
    """Every rank gets gradients that average without rounding, so that the world's size changes no bit."""
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        for param in model.parameters():
            param.grad = (torch.randint(-8, 9, param.shape, generator=generator) * 3 / 64).to(param.device)
        Several(optimizer).step()
        Several(optimizer).zero_grad()


def leg(name, folder, number, stage, options):
    make = (OPTIMIZERS | FORMS)[name]
    run = start(stage, Wide, make, compiler=None, **options)
    if number:
        deepcompile.load(folder, run.model, run.optimizer)
    train(run.model, run.optimizer, [2 * number])
    saving = deepcompile.save(folder, run.model, run.optimizer, background=number % 2 == 0)
    train(run.model, run.optimizer, [99])  # which the checkpoint must not hold
    if saving:
        saving.result()
    deepcompile.load(folder, run.model, run.optimizer)
    train(run.model, run.optimizer, [2 * number + 1])
    deepcompile.save(folder, run.model, run.optimizer)

    plain = build(Wide)
    train(plain, make(plain), range(2 * number + 2))
    assert_same(run.weights(), plain.state_dict(), f"leg {number}", tolerance=1e-6)


class Momentum(optim.Optimizer):
    """Subclasses keep the moment in other forms."""

    def __init__(self, model):
        super().__init__(model.parameters(), {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        for p in (p for p in self.param_groups[0]["params"] if p.grad is not None):
            p.sub_(self.direction(self.state[p], p.grad), alpha=0.1)


class InAnObject(Momentum):
    def direction(self, state, grad):
        moment = state.setdefault("holder", Holder(grad)).moments[0].lerp_(grad, 0.5)
        return moment / moment.norm()


class Holder:
    def __init__(self, like):
        self.moments = [torch.zeros_like(like)]


class Quantized(Momentum):
    """As torchao's are, its state is a tensor subclass that has few operators."""

    def direction(self, state, grad):
        moment = state["moment"].codes * state["moment"].scale + grad if state else grad
        scale = moment.abs().max() / 127
        state["moment"] = Codes((moment / scale).to(torch.int8), scale)
        return moment


class Codes(torch.Tensor):
    def __new__(cls, codes, scale):
        tensor = torch.Tensor._make_wrapper_subclass(cls, codes.shape, device=codes.device)
        tensor.codes, tensor.scale = codes, scale
        return tensor

    def __tensor_flatten__(self):
        return ["codes", "scale"], None

    @staticmethod
    def __tensor_unflatten__(inner, *_):
        return Codes(**inner)

    @classmethod
    def __torch_dispatch__(cls, op, *_):
        raise NotImplementedError(op)


class ElementwiseInADict(Momentum):
    def direction(self, state, grad):
        moments = state.setdefault("moments", {rate: torch.zeros_like(grad) for rate in (0.1, 0.5)})
        return sum(moment.lerp_(grad, rate) for rate, moment in moments.items())


class ElementwiseWithACounter(Momentum):
    def direction(self, state, grad):
        return grad / state.setdefault("calls", torch.zeros(1, device=grad.device)).add_(1).item()


class InAQueue(Momentum):
    """As AdaShift does, it keeps its last few gradients."""

    def direction(self, state, grad):
        state.setdefault("queue", collections.deque(maxlen=2)).append(grad.clone())
        return sum(state["queue"])


class WarmUp(optim.Optimizer):
    """It shares the state of the optimizer that it wraps, and adds a count to its state_dict()."""

    def __init__(self, model):
        self.inner, self.count = optim.SGD(model.parameters(), 0.1, momentum=0.5), 0
        self.param_groups, self.state, self.defaults = self.inner.param_groups, self.inner.state, {}

    def step(self):
        self.count += 1
        self.param_groups[0]["lr"] = self.count / 100
        self.inner.step()

    def zero_grad(self):
        self.inner.zero_grad()

    def state_dict(self):
        return {"inner": self.inner.state_dict(), "count": self.count}

    def load_state_dict(self, state_dict):
        self.inner.load_state_dict(state_dict["inner"])
        self.count = state_dict["count"]


class Lookahead(WarmUp):
    """It has state of its own, around a wrapper."""

    def __init__(self, model):
        self.inner, self.count, self.state = WarmUp(model), 0, collections.defaultdict(dict)
        self.param_groups, self.defaults = self.inner.param_groups, {}

    @torch.no_grad()
    def step(self):
        self.count += 1
        self.inner.step()
        for p in self.param_groups[0]["params"] if self.count % 2 else ():
            p.copy_(self.state[p].setdefault("slow", p.clone()).lerp_(p, 0.5))


KINDS = InAnObject, Quantized, ElementwiseInADict, ElementwiseWithACounter, InAQueue, WarmUp, Lookahead
FORMS = {kind.__name__: kind for kind in KINDS}
torch.serialization.add_safe_globals([Holder, Codes])


@pytest.mark.parametrize("name", FORMS)
def test_state_of_other_forms(ranks, tmp_path, name):
    declared = {"elementwise": True} if name in ("ElementwiseWithACounter", "WarmUp") else OFFLOAD
    for number, (world, stage, options) in enumerate([(2, 1, declared), (2, 0, {}), (3, 3, {})]):
        ranks.run(leg, name, tmp_path, number, stage, options, world=world)
    # Each rank writes this file, so it must not hold the state.
    assert max(file.stat().st_size for file in tmp_path.glob("data-*/rank*.pt")) < 25_000


@pytest.mark.parametrize("kind", [InAnObject, Quantized, Lookahead])
@on_ranks(world=1)
def test_offloading_takes_state_of_any_form(kind):
    run, on_host, allocate = start(2, Mlp, kind, compiler=None, **OFFLOAD), [], Offload.empty_on_host
    with mock.patch.object(Offload, "empty_on_host", lambda *args: on_host.append(allocate(*args)) or on_host[-1]):
        train(run.model, run.optimizer, [0])
    entry = getattr(run.optimizer, "inner", run.optimizer).state[run.model.first.weight]
    (held,) = entry.values()
    tensor = held.moments[0] if kind is InAnObject else held.codes if kind is Quantized else held
    assert any(tensor is each for each in on_host)


class Signed(Momentum):
    def direction(self, state, grad):
        calls = state.setdefault("calls", torch.zeros(1)).add_(1).item()
        return state.setdefault("moment", torch.zeros_like(grad)).lerp_(grad, 0.5).sign() / calls


@pytest.mark.parametrize("elementwise", [False, True])
@on_ranks(world=3)
def test_flat_parts_that_an_earlier_release_saved(elementwise):
    """Two ranks saved the sample at stage 2, after steps 0 and 1."""
    run = start(3, Mlp, Signed, compiler=None, elementwise=elementwise)
    deepcompile.load(Path(__file__).parent / "sample_v1_elementwise", run.model, run.optimizer)
    train(run.model, run.optimizer, [2, 3])
    plain = build(Mlp)
    train(plain, Signed(plain), range(4))
    assert_same(run.weights(), plain.state_dict(), tolerance=1e-6)


class InBf16(Momentum):
    def direction(self, state, grad):
        moment = state.setdefault("moment", torch.zeros_like(grad, dtype=torch.bfloat16))
        return moment.lerp_(grad.bfloat16(), 0.5).to(grad)

    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict)  # which casts to the weights' dtype
        for entry in self.state.values():
            entry["moment"] = entry["moment"].bfloat16()


class NormalisedInBf16(InBf16):
    def direction(self, state, grad):
        return super().direction(state, grad) / grad.norm()


@pytest.mark.parametrize("kind", [InBf16, NormalisedInBf16])
@pytest.mark.parametrize("route", ["before prepare", "load_state_dict", "load"])
@on_ranks()
def test_state_keeps_a_dtype_that_the_optimizer_chose(tmp_path, kind, route):
    plain = build(Wide)
    train(plain, optimizer := kind(plain), [0])
    deepcompile.save(tmp_path, plain, optimizer)
    model, saved = copy.deepcopy(plain), copy.deepcopy(optimizer.state_dict())
    resumed = kind(model)
    if route == "before prepare":
        resumed.load_state_dict(saved)
    run = Subject(model, resumed, 2)
    if route == "load_state_dict":
        resumed.load_state_dict(saved)
    if route == "load":
        deepcompile.load(tmp_path, model, resumed)
    train(plain, optimizer, [1])
    train(model, resumed, [1])
    assert_same(run.weights(), plain.state_dict(), tolerance=1e-6)


@pytest.mark.parametrize("route", ["before prepare", "load"])
@on_ranks()
def test_state_of_bf16_weights_follows_the_masters(tmp_path, route):
    model = build(Wide).bfloat16()
    optimizer = Preconditioned(model.parameters())
    model(torch.ones(6, dtype=torch.bfloat16, device=device())).backward()
    optimizer.step()
    deepcompile.save(tmp_path, model, optimizer)
    deepcompile.prepare(model, optimizer, zero_stage=2)
    if route == "load":
        deepcompile.load(tmp_path, model, optimizer)
    entries = optimizer.state.values()
    assert {each.dtype for entry in entries for each in (entry["moment"], *entry["factors"])} == {torch.float32}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_run_moves_between_worlds_and_stages(ranks, tmp_path, name):
    pytest.importorskip({"8-bit": "bitsandbytes", "lamb": "torch_optimizer"}.get(name, "torch"))
    legs = [(2, 2, {}), (2, 0, {}), (3, 3, OFFLOAD)]
    legs += [(4, 1, {"shard_size": 2}), (1, 2, {})] if name == "preconditioned" else []
    for number, (world, stage, options) in enumerate(legs):
        ranks.run(leg, name, tmp_path, number, stage, options, world=world)
