"""offload_activations="auto" keeps a step within a budget that recomputing can't, and changes no result."""

import contextlib
import functools
import gc
from unittest import mock

import numpy
import pytest
import torch
from budget.budgets import Block, Dropping, Tower, by_blocks, measuring, planner_of, with_inductor
from support import by_shapes_alone, check, device, on_ranks, start, train
from support.models import Model, tokens
from support.pretrained import VOCABULARY, decoder
from torch.utils.checkpoint import checkpoint

import deepcompile
from deepcompile._features.budget import host
from deepcompile._features.budget.sizes import format_size
from deepcompile._features.offload import activations
from deepcompile._features.offload.optimizer_state import Offload

DEPTH, WIDTH, ROWS = 24, 16, 1024
HIDDEN = ROWS * WIDTH * 4  # the bytes that pass between two blocks
OPTIONS = {"compiler": None, "offload_activations": "auto"}


def tower(block=Block, rows=lambda step, rank: ROWS, kind=Tower):
    return functools.partial(kind, block, DEPTH, WIDTH, rows)


class Checkpointed(Tower):
    def forward(self, x):
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False)
        return x.square().mean()


@contextlib.contextmanager
def small_chunks():
    """A tensor then spans several."""
    with by_shapes_alone(), mock.patch.object(activations, "_CHUNK", 2**14):
        yield


def check_parking(stage, model, budget, loop=train, **options):
    """Compares with eager, and gives the most bytes that were gone in the last forward."""
    gone = []

    def watched(run):
        loop(by_blocks(run))
        if not run.is_oracle:
            gone.append(max(entry.gone for entry in planner_of(run).ledger.latest))

    with small_chunks():
        check(stage, watched, model, memory_budget=budget, **OPTIONS | options)
    return gone[0]


@pytest.mark.parametrize(("stage", "recompute"), [(3, "auto"), (2, False)])
@on_ranks()
def test_dropout_and_lengths_that_differ_by_step_and_rank(stage, recompute):
    model = tower(Dropping, lambda step, rank: ROWS - 300 * ((step + rank) % 2))
    assert check_parking(stage, model, 80 * HIDDEN, recompute=recompute) > 10 * HIDDEN


@on_ranks()
def test_the_inputs_of_the_users_checkpoints_leave():
    assert check_parking(3, tower(kind=Checkpointed), 32 * HIDDEN) > 5 * HIDDEN


class Llama(Model):
    def __init__(self):
        super().__init__()
        self.llama = decoder(num_hidden_layers=DEPTH, attention_dropout=0.1, use_cache=False)
        self.llama.gradient_checkpointing_enable({"use_reentrant": False})

    def batch(self, step, rank):
        torch.manual_seed(1 + 100 * step + rank)
        return (tokens(step, rank, VOCABULARY, ROWS // 8, 8),)

    def forward(self, text):
        return self.llama(text, labels=text).loss


@on_ranks()
def test_transformers_with_its_own_checkpoints_and_every_offload():
    pytest.importorskip("transformers")
    options = {"offload_params": True, "offload_optimizer": True}
    assert check_parking(3, Llama, 36 * HIDDEN, **options) > 5 * HIDDEN


@on_ranks()
def test_two_forwards_two_backwards_and_one_that_is_dropped():
    def loop(run):
        for step in range(3):
            run.loss(step + 20)
            first, second = run.loss(step), run.loss(step + 10)
            first.backward()
            second.backward(retain_graph=True)
            second.backward()
            run.step()

    assert check_parking(2, tower(), 80 * HIDDEN, loop) > 100 * HIDDEN


@on_ranks(1)
def test_an_edit_of_a_parked_tensor_raises_as_in_eager():
    with small_chunks():
        run = by_blocks(start(2, tower(), memory_budget=80 * HIDDEN, **OPTIONS))
        x = run.batch(0, 0)[0].requires_grad_() * 2
        loss = run.forward(x)
        assert planner_of(run).parker.gone
        x.add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@on_ranks(1)
def test_explain_tells_what_was_parked_and_not_what_the_plan_allows():
    with small_chunks():
        run = by_blocks(start(2, tower(rows=lambda step, rank: ROWS >> step), memory_budget=80 * HIDDEN, **OPTIONS))
        train(run, 2)
        loss = run.loss(1)
        gone = planner_of(run).parker.gone
        loss.backward()
    report = deepcompile.explain(run.model)
    assert 0 < gone < planner_of(run).plan.parked
    assert f"{format_size(gone)} of activations parked" in report.summary()
    assert f"activations parked on the host: {format_size(gone)}" in str(report)


@on_ranks()
def test_a_job_that_fits_takes_no_host_memory():
    with mock.patch.object(Offload, "empty_on_host", side_effect=AssertionError):
        run = by_blocks(start("auto", tower(), compiler=None))
        train(run)
    plan = planner_of(run).plan
    assert planner_of(run).parker and not (plan.parked or plan.hosted or plan.offloaded)


@on_ranks(1)
def test_the_refusals_name_the_option_and_the_host():
    options = {"memory_budget": 80 * HIDDEN, "compiler": None}
    with small_chunks():
        with pytest.raises(RuntimeError, match='offload_activations="auto"'):
            train(by_blocks(start(2, tower(), **options)))
        gc.collect()
        with (
            mock.patch.object(host, "share", lambda: 8 * HIDDEN),
            pytest.raises(RuntimeError, match="more host memory"),
        ):
            train(by_blocks(start(2, tower(), **options | OPTIONS)))
    with pytest.raises(ValueError, match='offload_activations must be False or "auto"'):
        start(2, offload_activations=True)


@on_ranks(1)
def test_host_memory_is_flat_over_lengths_that_vary():
    steps = 200 if device().type == "cuda" else 20
    model = tower(rows=lambda step, rank: ROWS - (step > 2) * (step * 97 % 700))
    with small_chunks():
        run = by_blocks(start(2, model, memory_budget=80 * HIDDEN, **OPTIONS))
        train(run)
        chunks = list(planner_of(run).parker.chunks)
        pinned = device().type == "cuda" and torch.cuda.host_memory_stats()["num_host_alloc"]
        for step in range(3, steps):
            run.loss(step).backward()
            run.optimizer.step()
            run.optimizer.zero_grad()
    now = planner_of(run).parker.chunks
    assert chunks and now[0] is chunks[0] and len(now) <= 1.05 * len(chunks)
    assert not pinned or torch.cuda.host_memory_stats()["num_host_alloc"] - pinned <= 0.05 * len(chunks)


@pytest.mark.slow
@on_ranks(1)
def test_the_measured_peak_is_under_the_budget_and_near_the_planned_one():
    on_gpu = device().type == "cuda"
    scale = 2048 if on_gpu else 8  # cuBLAS and the tuning of kernels take over 100 MiB there
    budget = 24 * scale * HIDDEN
    unseen = mock.patch.object(Offload, "empty_on_host", lambda _, like: torch.from_numpy(numpy.empty(len(like), "u1")))
    model, peaks = tower(rows=lambda step, rank: scale * ROWS), []
    run = with_inductor(start(3, model, memory_budget=budget, recompute="auto", **OPTIONS))
    for step in range(3):
        if on_gpu and step == 2:  # the first step fills the budget, since it parks as late as it can
            torch.cuda.reset_peak_memory_stats()
        with contextlib.nullcontext() if on_gpu else unseen, measuring() as peak:
            run.loss(step).backward()
            run.optimizer.step()
            run.optimizer.zero_grad()
        peaks += peak
    planner = planner_of(run)
    planned = sum(planner.ledger.peak_of(planner.ledger.latest, planner.model, planner.plan).values())
    assert planner.plan.parked and max(peaks) <= budget, (peaks, budget)
    assert peaks[-1] == pytest.approx(planned, rel=0.1), (peaks, planned)


@pytest.mark.gpu
@pytest.mark.parametrize("slow", ["copies", "compute"])
@on_ranks()
def test_no_race_when_a_stream_is_late(slow):
    usual = Offload.beside_compute

    @contextlib.contextmanager
    def delayed(*args):
        if slow == "compute":
            torch.cuda._sleep(4_000_000)  # about 2 ms
        with usual(*args) as done:
            if slow == "copies":
                torch.cuda._sleep(4_000_000)
            yield done

    def loop(run):
        for step in range(4):
            run.loss(step + 20)  # dropped while copies are under way
            for micro_batch in range(2):
                run.loss(step + 10 * micro_batch).backward()
            run.clip(0.5)  # or the weights would overflow
            run.step()

    with mock.patch.object(Offload, "beside_compute", delayed):
        assert check_parking(3, tower(Dropping), 80 * HIDDEN, loop, recompute="auto")
