"""Frozen weights keep every bit under param_dtype, and trainable_only leaves out only the pretrained ones."""

import json

import pytest
import safetensors.torch
import torch
from support import assert_same, build, on_ranks, sgd, start, train
from support.models import Mlp

import deepcompile


def half_frozen():
    model = Mlp()
    model.first.requires_grad_(False)
    return model


def frozen_part(weights):
    return {key: value for key, value in weights.items() if key.startswith("first")}


@pytest.mark.parametrize("stage", [2, 3])
@on_ranks()
def test_frozen_weights_are_saved_and_loaded_with_every_bit(stage, tmp_path):
    run = start(stage, half_frozen, compiler=None, param_dtype=torch.bfloat16)
    train(run, 1)
    deepcompile.save(tmp_path, run.model, None)
    plain = build(Mlp, seed=1)
    deepcompile.load(tmp_path, plain, None)
    for weights in (run.weights(), plain.state_dict()):
        assert_same(frozen_part(weights), frozen_part(build(Mlp).state_dict()), tolerance=0)


@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.parametrize("loader", ["load", "load_state_dict"])
@on_ranks()
def test_weights_that_are_loaded_while_frozen_train_from_every_bit(stage, loader, tmp_path):
    source = build(Mlp, seed=1)
    deepcompile.save(tmp_path, source, None)
    runs = [start(stage, model, compiler=None, param_dtype=torch.bfloat16) for model in (half_frozen, Mlp)]
    for run in runs:
        deepcompile.load(tmp_path, run.model, None) if loader == "load" else run.model.load_state_dict(
            source.state_dict()
        )
        run.model.requires_grad_()
        train(run, 2)
    assert_same(runs[0].weights(), runs[1].weights(), tolerance=0)


@pytest.mark.parametrize(("stage", "change"), [(3, "trained"), (0, "unfrozen for a while"), (3, "edited")])
@on_ranks()
def test_trainable_only_keeps_what_differs_from_the_base(stage, change, tmp_path):
    run = start(stage, Mlp if change == "trained" else half_frozen, compiler=None)
    weight = run.model.first.weight.requires_grad_(change != "edited")
    run.model.first.bias.requires_grad_(False)
    train(run, 1)
    if change == "edited":
        weight.data[0, 0] += 1  # in one rank's part
    weight.requires_grad_(False)
    for folder in (tmp_path / "first", tmp_path / "after a resume"):
        expected = run.weights()
        deepcompile.save(folder, run.model, run.optimizer, trainable_only=True)
        run = start(stage, half_frozen, compiler=None)
        deepcompile.load(folder, run.model, run.optimizer)
        assert_same(run.weights(), expected, tolerance=0)
    assert json.loads((folder / "deepcompile.json").read_text())["omitted"] == ["first.bias"]


@on_ranks()
def test_a_base_that_is_loaded_after_prepare_is_left_out(tmp_path):
    run = start(3, half_frozen, sgd, compiler=None)
    file = tmp_path / f"{run.rank}.safetensors"
    safetensors.torch.save_file(build(Mlp, seed=1).state_dict(), file)
    deepcompile.load(file, run.model, None)
    deepcompile.save(tmp_path / "run", run.model, run.optimizer, trainable_only=True)
    assert json.loads((tmp_path / "run/deepcompile.json").read_text())["omitted"] == ["first.weight", "first.bias"]
