"""A budget beside a warm cache and a jagged input, and budgets that make no sense."""

import shutil

import pytest
from core.backend.test_caches import TwoLosses, in_cache
from core.idioms.test_model_idioms import Jagged
from core.zero.test_bad_input import refused
from support import build, check, on_ranks, sgd, train
from support.models import Mlp

import deepcompile
from deepcompile._backend.records import records_of
from deepcompile._features.budget.variants import options_of


def one_loss_within_a_budget():
    def loop(run):
        run.loss(0, lambda x: run.forward(x)[0]).backward()
        run.step()
        if not run.is_oracle:
            [record] = records_of(run.model.parameters())
            assert options_of(record)[0].footprint.at().saved > 0

    check(2, loop, TwoLosses, compiler="inductor", memory_budget="1GiB")


def test_a_cached_graph_knows_its_activations_and_unused_outputs_even_if_its_record_is_lost(ranks, tmp_path):
    def compilations():
        return sum(ranks.run(in_cache, tmp_path, one_loss_within_a_budget, world=1))

    compilations()
    shutil.rmtree(tmp_path / "deepcompile")
    compilations()
    assert compilations() == 0
    ranks.restart()


@on_ranks(world=1)
def test_a_jagged_input():
    check(2, train, Jagged, memory_budget="1GiB", recompute="auto")


@pytest.mark.parametrize("budget", ["plenty", -1])
@on_ranks()
def test_a_wrong_budget_is_refused(budget):
    optimizer = sgd(model := build(Mlp))
    with refused("memory_budget", model, optimizer):
        deepcompile.prepare(model, optimizer, memory_budget=budget)
