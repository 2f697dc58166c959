"""save() and load() beside aliases, swapped weights, other heads and a dead peer."""

import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from core.ranks.test_group_lifetime import outlive_a_peer
from support import (
    Subject,
    against_eager,
    assert_same,
    build,
    device,
    on_ranks,
    sgd,
    start,
    train,
)
from support.models import Mlp
from support.pretrained import decoder

import deepcompile
from deepcompile._zero import kernels


@against_eager([0, 2], compiler=None)
def test_saving_while_other_weights_are_swapped_in(run, tmp_path):
    train(run, 1)
    weight = run.model.first.weight
    backup, weight.data = weight.data, torch.ones_like(weight)
    if not run.is_oracle:
        deepcompile.save(tmp_path, run.model, run.optimizer)
    weight.data = backup
    train(run, 1)
    weight.data.fill_(1) if run.is_oracle else deepcompile.load(tmp_path, run.model, None)
    run.record("saved", weight)


@on_ranks()
def test_aliases_from_before_prepare_follow_a_load(tmp_path):
    aliases = (model := build(Mlp)).state_dict()
    run = Subject(model, sgd(model), 2, compiler=None)
    deepcompile.save(tmp_path, model, None)
    train(run, 1)
    deepcompile.load(tmp_path, model, None)
    assert_same(aliases, build(Mlp).state_dict(), tolerance=0)


@on_ranks(world=1)
def test_saves_and_loads_switch_to_the_models_device(tmp_path):
    run = start(0, compiler=None)
    for call in (deepcompile.save, deepcompile.load):
        with mock.patch.object(kernels, "on_device", wraps=kernels.on_device) as switch:
            call(tmp_path, run.model, run.optimizer)
        switch.assert_called_with(run.model.first.weight.device)


def save_into(folder, run):
    deepcompile.save(folder, run.model, run.optimizer)


def test_a_save_names_a_dead_peer(cpu_ranks, tmp_path):
    cpu_ranks.run(outlive_a_peer, tmp_path, 3, functools.partial(save_into, tmp_path / "checkpoint"), group=False)
    cpu_ranks.restart()


@on_ranks()
def test_a_new_head_is_refused_with_the_ways_out(tmp_path):
    from transformers import AutoModelForSequenceClassification

    saved = build(decoder)
    if dist.get_rank() == 0:
        saved.save_pretrained(tmp_path)
    model = AutoModelForSequenceClassification.from_config(saved.config)
    deepcompile.prepare(model, None, zero_stage=3, device=device())
    expected = deepcompile.full_state_dict(model) | saved.state_dict()
    del expected["lm_head.weight"]
    with pytest.raises(RuntimeError, match=r"score\.weight.*lm_head\.weight.*strict=False.*from_pretrained"):
        deepcompile.load(tmp_path, model, None)
    with pytest.warns(UserWarning, match=r"Missing in the file: score\.weight\. Not in the model: lm_head\.weight"):
        deepcompile.load(tmp_path, model, None, strict=False)
    assert_same(deepcompile.full_state_dict(model), expected, tolerance=0)


@on_ranks()
def test_a_checkpoint_loads_in_part_without_strict(tmp_path):
    saved, model = build(Mlp), build(Mlp, seed=1)
    saved.register_buffer("count", torch.ones(1))
    model.extra = torch.nn.BatchNorm1d(2, device=device())
    for each in (saved, model):
        deepcompile.prepare(each, None, zero_stage=3)
    deepcompile.save(tmp_path, saved, None)
    expected = deepcompile.full_state_dict(model) | deepcompile.full_state_dict(saved)
    del expected["count"]
    with pytest.warns(UserWarning, match=r"extra\.bias.*Not in the model: count"):
        deepcompile.load(tmp_path, model, None, strict=False)
    assert_same(deepcompile.full_state_dict(model), expected, tolerance=0)
