"""Weights share a bucket's memory, but to savers and to earlier aliases each is a tensor of its own."""

import io

import pytest
import safetensors.torch
import torch
from support import against_eager, assert_same, build, device, on_ranks, sgd, start, train
from support.models import Mlp
from support.oracle import Oracle, Subject
from torch import nn


def stored_bytes(tensors):
    """What a file of torch.save() holds."""
    file = io.BytesIO()
    torch.save(tensors, file)
    return sum(each.untyped_storage().nbytes() for each in torch.load(io.BytesIO(file.getvalue())).values())


@pytest.mark.parametrize("stage", [0, 2, 3])
@on_ranks()
def test_stock_savers_write_each_weight_and_nothing_else(stage, tmp_path):
    run = start(stage, compiler=None)
    train(run, 1)
    expected, file = run.weights(), tmp_path / f"{run.rank}.safetensors"
    with run.gathered():
        assert stored_bytes(run.model.last.state_dict()) == sum(each.nbytes for each in run.model.last.parameters())
        safetensors.torch.save_model(run.model, file)
    assert_same(safetensors.torch.load_file(file), expected, tolerance=0)


@on_ranks()
def test_gradients_and_state_at_stage_0_hold_nothing_else():
    run = start(0, optimizer=lambda model: torch.optim.AdamW(model.parameters()), compiler=None)
    run.loss(0).backward()
    run.optimizer.step()
    bias = run.model.last.bias
    assert stored_bytes({"grad": bias.grad, "mean": run.optimizer.state[bias]["exp_avg"]}) == 2 * bias.nbytes


@pytest.mark.parametrize("stage", [0, 2])
@on_ranks()
def test_aliases_from_before_prepare_follow_the_weights(stage):
    reference = build(Mlp)
    oracle = Oracle(reference, sgd(reference))
    model = build(Mlp, seed=oracle.rank)
    aliases = model.state_dict()
    run = Subject(model, sgd(model), stage, compiler=None)
    for each in (oracle, run):
        train(each, 2)
    assert_same(aliases, reference.state_dict())
    model.load_state_dict(build(Mlp).state_dict())
    assert_same(aliases, build(Mlp).state_dict(), tolerance=0)

    address = model.last.bias.data_ptr()
    del aliases
    train(run, 1)
    assert model.last.bias.data_ptr() != address  # nothing holds it any more, so it has moved into its bucket


@against_eager([0, 2], compiler=None)
def test_what_is_assigned_to_data_and_what_it_replaces_stay_as_in_eager(run):
    weight = run.model.first.weight
    old, new = weight.data, torch.full(weight.shape, 0.1, device=device())
    weight.data = new
    train(run, 2)
    run.record("old", old)
    run.record("new", new)


@against_eager([1], compiler=None)
def test_a_frozen_weight_that_is_tied_through_data_follows(run):
    bias = run.model.first.bias
    follower = nn.Parameter(torch.zeros_like(bias), requires_grad=False)
    follower.data = bias.data
    train(run, 2)
    run.record("follower", follower)


@on_ranks()
def test_trained_weights_that_are_tied_through_data_are_refused():
    run = start(2, lambda: nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)), compiler=None)
    run.model[1].weight.data = run.model[0].weight.data
    run.model(torch.ones(3, device=device())).sum().backward()
    with pytest.raises(ValueError, match=r"\d.weight and \d.weight are on the same memory"):
        run.optimizer.step()
    run.model[1].weight.data = run.model[0].weight.data.clone()
    run.optimizer.step()
