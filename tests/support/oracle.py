"""Runs one training loop twice, with deepcompile and as the oracle, and compares what it recorded.

The oracle is one eager process that averages the ranks' losses. Every rank computes it for itself.
"""

import contextlib

import torch
import torch.distributed as dist

import deepcompile
from support.models import Mlp
from support.pool import device

ALONE = "alone"  # in place of a stage: the backend without `prepare`
STAGES = [0, 1, 2, 3]
MODES = [ALONE, *STAGES]
TINY_BUCKET_MB = 64 / 2**20  # 16 fp32 elements


def sgd(model):
    # Adam would hide a gradient of the wrong scale.
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)


def train(run, steps=3):
    for step in range(steps):
        run.loss(step).backward()
        run.step()


def build(make_model, seed=0):
    torch.manual_seed(seed)
    return make_model().to(device())


def compiled(target, compiler="eager", **kwargs):
    options = {"compiler": "eager"} if compiler == "eager" else None
    return torch.compile(target, backend="deepcompile", options=options, **kwargs)


def snapshot(value):
    if isinstance(value, dict):
        return {name: snapshot(item) for name, item in value.items()}
    if isinstance(value, torch.Tensor):
        return (value.to_dense() if value.is_sparse else value).detach().to("cpu", copy=True)
    return value


def assert_same(actual, expected, label="value", tolerance=1e-5):
    """Compare tensors, or dicts of tensors and `None`, to within `tolerance` of each tensor's scale."""
    __tracebackhide__ = True
    if not isinstance(expected, dict):
        actual, expected = {"": actual}, {"": expected}
    assert actual.keys() == expected.keys(), f"{label}: keys differ by {actual.keys() ^ expected.keys()}"
    scales = {
        name: value.double().nan_to_num(0, 0, 0).abs().max().item()
        for name, value in expected.items()
        if isinstance(value, torch.Tensor) and value.is_floating_point() and value.numel()
    }
    # A gradient that is zero on paper is rounding noise, whose size its neighbours set.
    floor = max(scales.values(), default=0) / 100
    for name, want in expected.items():
        got, where = actual[name], f"{label} {name}".strip()
        if not (isinstance(got, torch.Tensor) and isinstance(want, torch.Tensor)):
            assert type(got) is type(want) and got == want, f"{where}: got {got}, expected {want}"
            continue
        torch.testing.assert_close(
            got.cpu(),
            want.cpu(),
            rtol=tolerance if name in scales else 0,
            atol=tolerance * max(scales[name], floor) if name in scales else 0,
            equal_nan=True,
            msg=lambda text, where=where: f"{where}: " + " ".join(text.split()),
        )


class Oracle:
    """What a loop is given. `model` is the plain module, and `forward` the one to call."""

    is_oracle = True

    def __init__(self, model, optimizer, stage=None, group=None):
        self.model = self.forward = model
        self.optimizer, self.stage = optimizer, stage
        self.rank, self.world = dist.get_rank(group), dist.get_world_size(group)
        self.records = []

    def batch(self, step, rank):
        return [x.to(device()) if isinstance(x, torch.Tensor) else x for x in self.model.batch(step, rank)]

    def mean(self, loss_of_rank):
        """This rank's loss; for the oracle, the mean over all ranks."""
        return sum(loss_of_rank(rank) for rank in range(self.world)) / self.world

    def loss(self, step, forward=None):
        forward = self.forward if forward is None else forward
        return self.mean(lambda rank: forward(*self.batch(step, rank)))

    def grads(self):
        return {name: parameter.grad for name, parameter in self.model.named_parameters()}

    def weights(self):
        return self.model.state_dict()

    def record(self, label, value):
        self.records.append((label, snapshot(value)))

    def step(self):
        self.record("gradient", self.grads())
        self.optimizer.step()
        self.record("weight", self.weights())
        self.optimizer.zero_grad()

    def clip(self, max_norm):
        return torch.nn.utils.clip_grad_norm_(self.model.parameters(), max_norm)

    def no_sync(self):
        return contextlib.nullcontext()

    def gathered(self, module=None):
        return contextlib.nullcontext()

    def compile(self, target, **kwargs):
        return target


class Subject(Oracle):
    """The same, with deepcompile on this rank."""

    is_oracle = False

    def __init__(self, model, optimizer, stage, compiler="eager", **options):
        super().__init__(model, optimizer, stage, options.get("process_group"))
        self.compiler = compiler
        if stage != ALONE:
            deepcompile.prepare(model, optimizer, zero_stage=stage, **options)

    def mean(self, loss_of_rank):
        return loss_of_rank(self.rank)

    def grads(self):
        return super().grads() if self.stage == ALONE else deepcompile.full_grads(self.model)

    def weights(self):
        return super().weights() if self.stage == ALONE else deepcompile.full_state_dict(self.model)

    def clip(self, max_norm):
        return deepcompile.clip_grad_norm_(self.model, max_norm)

    def no_sync(self):
        return deepcompile.no_sync(self.model)

    def gathered(self, module=None):
        return deepcompile.gathered(self.model if module is None else module)

    def compile(self, target, **kwargs):
        return compiled(target, self.compiler, **kwargs) if self.compiler else target


def start(stage, model=Mlp, optimizer=sgd, compiler="eager", compile_args=None, **options):
    """A `Subject`, built, prepared and compiled, for tests that need no oracle."""
    module = build(model)
    run = Subject(module, optimizer(module), stage, compiler, **options)
    run.forward = run.compile(module, **(compile_args or {}))
    return run


def check(stage, loop=train, model=Mlp, optimizer=sgd, tolerance=1e-5, **options):
    """Assert that `loop(run)` records the same with deepcompile as with the oracle.

    `model()` builds a module whose `batch(step, rank)` gives the arguments of a forward that returns the
    loss. `compiler` is "eager", "inductor", or None not to compile; `compile_args` go to `torch.compile`
    and the remaining options to `prepare`, so the backend alone goes without them.
    """
    module = build(model)
    oracle = Oracle(module, optimizer(module), stage, options.get("process_group"))
    loop(oracle)
    subject = start(stage, model, optimizer, **options)
    loop(subject)
    assert_same_records(subject, oracle, tolerance)


def assert_same_records(subject, oracle, tolerance=1e-5):
    assert oracle.records, "the loop recorded nothing"
    pairs = zip(subject.records, oracle.records, strict=True)
    for index, ((_, actual), (label, expected)) in enumerate(pairs):
        assert_same(actual, expected, f"stage {subject.stage}, record {index}, {label}", tolerance)
