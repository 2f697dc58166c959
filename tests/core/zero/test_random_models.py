"""Random small models against the oracle. The same few run by default; `--examples 500` tries new ones."""

import contextlib
from dataclasses import dataclass

import hypothesis
import pytest
import torch
from hypothesis import strategies as st
from support import ALONE, MODES, TINY_BUCKET_MB, check
from support.models import randn
from torch import nn
from torch.utils.checkpoint import checkpoint

SIZE, POOL = 4, 3
LAYERS = {  # h, m and b are square, so the gradient of h can be a parameter's too; v is a row
    "linear": lambda h, m, b, v: nn.functional.linear(h, m, v),
    "matmul": lambda h, m, b, v: h @ m,
    "matmul twice": lambda h, m, b, v: h @ m @ m.t(),
    "product of weights": lambda h, m, b, v: h + m @ b,
    "add": lambda h, m, b, v: h + m,
    "add two": lambda h, m, b, v: h + (m + b),
    "add transposed": lambda h, m, b, v: h @ b + m.t(),
    "broadcast row": lambda h, m, b, v: h * v,
    "broadcast column": lambda h, m, b, v: h + v[:, None],
    "slice": lambda h, m, b, v: h * m[1] + b.view(-1)[2 : 2 + SIZE],
    "concatenate": lambda h, m, b, v: torch.cat([h, h.cos()], 1) @ torch.cat([m, b]),
    "detach": lambda h, m, b, v: h * m.detach() + v,
}


@dataclass(frozen=True)
class Layer:
    kind: str
    weights: tuple  # indices into the pools, so that layers share weights
    place: str  # "graph", "after break", "eager", "checkpoint" or "reentrant"
    skipped_by: int | None  # a rank that leaves this layer out on odd steps


@dataclass(frozen=True)
class Case:
    layers: list
    frozen: frozenset
    stage: int | str
    world: int
    bucket: float
    backwards: list  # for each step, whether each backward is under no_sync


@st.composite
def cases(draw):
    stage, world = draw(st.sampled_from(MODES[::-1])), draw(st.sampled_from([2, 3, 1]))
    prepared = stage != ALONE  # the backend alone may refuse eager layers and ranks that differ
    index = st.integers(0, POOL - 1)
    places = ["graph", "graph", "after break", "checkpoint"] + ["eager", "reentrant"] * prepared
    layer = st.builds(
        Layer,
        st.sampled_from(list(LAYERS)),
        st.tuples(index, index, index),
        st.sampled_from(places),
        st.sampled_from([None, None, None] + [0, 1] * prepared),
    )
    step = st.lists(st.booleans() if prepared else st.just(False), min_size=1, max_size=3)
    return Case(
        draw(st.lists(layer, min_size=2, max_size=5)),
        draw(st.frozensets(st.integers(0, 2 * POOL - 1), max_size=3)),
        stage,
        world,
        draw(st.sampled_from([0.2, 1, 2.5, 1000])),
        draw(st.lists(step, min_size=3, max_size=3)),
    )


class RandomModel(nn.Module):
    def __init__(self, case):
        super().__init__()
        self.layers = case.layers
        self.matrices = nn.ParameterList(torch.randn(SIZE, SIZE) / 2 for _ in range(POOL))
        self.vectors = nn.ParameterList(torch.randn(SIZE) for _ in range(POOL))
        for index, parameter in enumerate(self.parameters()):
            parameter.requires_grad_(index not in case.frozen)
        self.gain = nn.Parameter(torch.ones(()))

    def batch(self, step, rank):
        skipped = [step % 2 == 1 and layer.skipped_by == rank for layer in self.layers]
        return randn(step, rank, SIZE, SIZE), skipped


def segments(run, skipped):
    """The model as functions to call in turn: one for each stretch of layers that shares a graph."""
    model = run.model

    def apply(layer, h):
        m, b, v = layer.weights
        return LAYERS[layer.kind](h, model.matrices[m], model.matrices[b], model.vectors[v]).sin()

    def chain(layers):
        def function(h):
            for layer in layers:
                if layer.place == "checkpoint":
                    h = checkpoint(lambda h, layer=layer: apply(layer, h), h, use_reentrant=False)
                else:
                    h = apply(layer, h)
            return h

        return function

    stretches = []
    for layer, skip in zip(model.layers, skipped, strict=True):
        if not skip:
            joins = layer.place in ("graph", "checkpoint") and stretches
            stretches[-1].append(layer) if joins else stretches.append([layer])
    yield run.compile(lambda h: h * model.gain)
    for layers in stretches:
        function = chain(layers) if layers[0].place == "eager" else run.compile(chain(layers))
        if layers[0].place == "reentrant":
            yield lambda h, function=function: checkpoint(function, h, use_reentrant=True)
        else:
            yield function


def check_case(case):
    def loop(run):
        def forward(h, skipped):
            for segment in segments(run, skipped):
                h = segment(h)
            return h.square().mean()

        for step, backwards in enumerate(case.backwards):
            for turn, quiet in enumerate(backwards):
                with run.no_sync() if quiet else contextlib.nullcontext():
                    run.loss(step + 3 * turn, forward).backward()
            run.step()

    with torch._dynamo.config.patch(recompile_limit=64):
        check(case.stage, loop, lambda: RandomModel(case), bucket_mb=case.bucket * TINY_BUCKET_MB)


@pytest.mark.slow
def test_random_models_match_eager(ranks, pytestconfig):
    examples = pytestconfig.getoption("--examples")

    @hypothesis.settings(
        max_examples=examples or 10,
        derandomize=examples is None,
        phases=[hypothesis.Phase.generate] + [hypothesis.Phase.shrink] * bool(examples),
        deadline=None,
        database=None,
        report_multiple_bugs=False,
        suppress_health_check=[hypothesis.HealthCheck.too_slow],
    )
    @hypothesis.given(cases())
    def matches(case):
        ranks.run(check_case, case, world=case.world)

    matches()
