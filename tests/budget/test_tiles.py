"""A block whose working set doesn't fit runs its MLP in tiles."""

import functools
from unittest import mock

import pytest
import torch
import transformers
from budgets import Block, Dropping, Tower, budget_for, by_blocks, drawn_ahead, measuring, planner_of, with_inductor
from support import assert_same_records, build, check, device, on_ranks, start, train
from support.models import Model, tokens
from support.oracle import Oracle, sgd
from support.pretrained import COMMON, VOCABULARY, with_lora
from torch import nn

from deepcompile._features.budget import recompute
from deepcompile._features.budget.planner import Planner

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64} | COMMON
GROUPED = SIZES | {"num_key_value_heads": 1}
MODELS = {
    "gated, with adapters": lambda: with_lora(causal(transformers.LlamaConfig(**GROUPED)), init_lora_weights=False),
    "one matmul for gate and up": lambda: causal(transformers.Phi3Config(**GROUPED)),
    "a norm after the MLP": lambda: causal(transformers.Gemma2Config(head_dim=8, **GROUPED)),
    "biases": lambda: causal(transformers.GPTNeoXConfig(**SIZES)),
}


def causal(config):
    return transformers.AutoModelForCausalLM.from_config(config)


class Language(Model):
    def __init__(self, name):
        super().__init__()
        self.inner = MODELS[name]()

    def batch(self, step, rank):
        return (tokens(step, rank, VOCABULARY, 3, 13 + 2 * rank),)  # the last tile is longer

    def forward(self, text):
        return self.inner(input_ids=text, labels=text, use_cache=False).loss


def check_in_tiles(stage, model, steps=1):
    """Compares with eager, with tiles wherever there are any. Gives the number of graphs that were tiled and run."""
    tiled = []

    def apply(cut, *args, apply=recompute.apply):
        tiled.append(cut.in_tiles)
        return apply(cut, *args)

    with (
        mock.patch.object(Planner, "before_graph", lambda *args: 0),
        mock.patch.multiple(recompute, _TILED_PEAK=100, apply=apply),
    ):
        options = {"compiler": None, "recompute": "auto", "memory_budget": "1GiB"}
        check(stage, lambda run: train(by_blocks(run), steps), model, **options)
    return sum(tiled)


@pytest.mark.parametrize("name", MODELS)
@on_ranks()
def test_transformers_blocks_give_eagers_gradients(name):
    assert check_in_tiles(3, functools.partial(Language, name)) > 0


@on_ranks()
def test_dropout_and_lengths_that_vary():
    model = functools.partial(Tower, Dropping, 2, rows=lambda step, rank: [64, 101, 5, 250][step] + rank)
    assert check_in_tiles(2, model, steps=4) > 1


class Gated(Block):
    def __init__(self, width):
        super().__init__(width)
        self.gate = nn.Linear(width, 4 * width, bias=False)

    def forward(self, x):
        return x + self.down(nn.functional.silu(self.gate(x)) * self.up(x))


@on_ranks()
def test_a_job_that_fits_only_in_tiles_stays_under_its_budget():
    scale = 128 if device().type == "cuda" else 1  # cuBLAS and the tuning of kernels take over 100 MiB there
    model = drawn_ahead(functools.partial(Tower, Gated, 2, 32, rows=lambda step, rank: scale * (8192 + 1001 * step)), 3)
    budget = budget_for(0.01, 3, model, with_inductor, step=2, compiler=None) + torch.cuda.memory_allocated()

    def loop(run):
        for step in (2, 0, 1):
            run.loss(step).backward()
            run.step()

    with measuring() as peak:
        loop(run := with_inductor(start(3, model, compiler=None, recompute="auto", memory_budget=budget)))
    call = planner_of(run).ledger.largest[1]
    assert 0.85 * budget < peak[0] <= budget < call.options[1].peak, (peak, budget)
    oracle = Oracle(module := build(model), sgd(module), 3, None)
    loop(oracle)
    assert_same_records(run, oracle)


@on_ranks()
def test_a_job_with_room_compiles_no_tiles():
    with mock.patch.object(recompute, "apply", wraps=recompute.apply) as apply:
        run = by_blocks(
            start(3, functools.partial(Tower, Gated), compiler=None, recompute="auto", memory_budget="1GiB")
        )
        for step in range(3):
            run.loss(step).backward()
            run.step()
    leanest, next_one, *_ = planner_of(run).ledger.latest[1].call.options
    assert leanest.saved == next_one.saved and leanest.peak < next_one.peak
    assert not any(each.args[0].in_tiles for each in apply.call_args_list)
