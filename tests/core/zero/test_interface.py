"""What `prepare` and the functions beside it promise."""

import pytest
import torch
import torch.distributed as dist
from support import (
    TINY_BUCKET_MB,
    against_eager,
    assert_same,
    build,
    check,
    compiled,
    device,
    on_ranks,
    sgd,
    snapshot,
    start,
    train,
)
from support.models import WIDTH, Decoder, Mlp, Stack
from torch import nn

import deepcompile


class Assorted(Decoder):
    """Tied, frozen and trainable parameters, and buffers of each sort."""

    def __init__(self):
        super().__init__()
        self.out.requires_grad_(False)
        self.register_buffer("table", torch.randn(3))
        self.register_buffer("count", torch.randint(2**40, ()))
        self.register_buffer("mask", torch.randn(9) > 0)
        self.register_buffer("scratch", torch.randn(2), persistent=False)


@pytest.mark.parametrize("stage", [0, 2, 3])
@on_ranks()
def test_prepare_returns_the_same_objects_with_the_state_of_rank_zero(stage):
    model, plain = build(Assorted, seed=dist.get_rank()), build(Assorted, seed=0)
    optimizer = sgd(model)
    model.qkv.weight.note = "kept"
    prepared, same_optimizer = deepcompile.prepare(model, optimizer, zero_stage=stage)
    assert prepared is model and same_optimizer is optimizer and isinstance(model, Assorted)
    assert model.head.weight is model.embedding.weight and model.qkv.weight.note == "kept"

    def describe(module):
        return [
            (name, p.shape, p.dtype, p.device, p.requires_grad, isinstance(p, nn.Parameter))
            for name, p in module.named_parameters()
        ]

    assert describe(model) == describe(plain)
    assert_same(deepcompile.full_state_dict(model), plain.state_dict(), tolerance=0)
    assert_same(dict(model.named_buffers()), dict(plain.named_buffers()), tolerance=0)


@pytest.mark.parametrize("stage", [2, 3])
@on_ranks()
def test_full_state_dict_and_its_options(stage):
    run = start(stage, Assorted, compiler=None)
    train(run, 1)
    state = deepcompile.full_state_dict(run.forward)
    assert list(state) == list(Assorted().state_dict())
    assert all(type(value) is torch.Tensor and value.device.type == "cpu" for value in state.values())
    Assorted().load_state_dict(state, strict=True)

    on_first = deepcompile.full_state_dict(run.model, rank0_only=True)
    assert_same(on_first, state if run.rank == 0 else {}, tolerance=0)
    trainable = [name for name, p in run.model.named_parameters(remove_duplicate=False) if p.requires_grad]
    subset = deepcompile.full_state_dict(run.model, trainable_only=True)
    assert_same(subset, {name: state[name] for name in trainable}, tolerance=0)


@pytest.mark.parametrize("stage", [0, 2, 3])
@on_ranks()
def test_full_state_dict_and_full_grads_are_copies(stage):
    run = start(stage, compiler=None)
    assert set(deepcompile.full_grads(run.forward).values()) == {None}
    run.loss(0).backward()
    results = {"weights": run.weights(), "grads": run.grads()}
    before = snapshot(results)
    train(run, 2)
    for name in results:
        assert_same(results[name], before[name], name, tolerance=0)


@pytest.mark.parametrize("max_norm", [0.01, 100.0])
@against_eager([0, 2, 3], bucket_mb=TINY_BUCKET_MB, model=Assorted, compiler=None)
def test_clipping(run, max_norm):
    for step in range(3):
        run.loss(step).backward()
        norm = run.clip(max_norm)
        assert type(norm) is torch.Tensor
        run.record("norm", norm)
        run.step()


@against_eager([0, 2], optimizer=lambda model: torch.optim.AdamW(model.parameters(), 0.01, eps=0.01), compiler=None)
def test_clipping_twice_and_between_backwards(run):
    for step in range(3):  # nothing reads the gradients here, so a clip that is put off must not get lost
        run.loss(step).backward()
        run.record("first norm", run.clip(0.05))
        run.loss(step + 10).backward()
        run.record("second norm", run.clip(0.2))
        run.record("third norm", run.clip(0.1))
        if step != 1:
            run.optimizer.step()
        run.optimizer.zero_grad()
        run.record("weight", run.weights())
    train(run, 1)


def squash(grad):
    return (20 * grad).tanh() / 20


def transformed_loop(run):
    def backward(step):
        run.loss(step).backward()
        for parameter in run.model.parameters() if run.is_oracle else ():
            parameter.grad = squash(parameter.grad)

    for step in range(3):
        with run.no_sync():
            run.loss(step + 10).backward()
        backward(step)
        backward(step + 20)
        run.step()


@against_eager([0, 1, 2], inductor=[2], grad_transform=squash, bucket_mb=TINY_BUCKET_MB)
def test_grad_transform_sees_the_reduced_gradient(run):
    transformed_loop(run)


@pytest.mark.parametrize("stage", [0, 3])
@on_ranks()
def test_grad_transform_runs_once_on_a_weight_shared_between_graphs(stage):
    class Twice(Mlp):
        def forward(self, x):
            loss = super().forward(x)
            torch._dynamo.graph_break()
            return loss + super().forward(x.cos())

    check(stage, transformed_loop, Twice, grad_transform=squash, bucket_mb=TINY_BUCKET_MB)


@against_eager([0, 2], grad_transform=lambda grad: grad + 0.01, bucket_mb=TINY_BUCKET_MB, compiler=None)
def test_grad_transform_leaves_the_padding_out_of_the_norm(run):
    for step in range(3):
        run.loss(step).backward()
        for parameter in run.model.parameters() if run.is_oracle else ():
            parameter.grad += 0.01
        run.record("norm", run.clip(0.1))
        run.step()


@against_eager([0, 2, 3], model=Stack, bucket_mb=TINY_BUCKET_MB)
def test_edits_inside_gathered_last(run):
    for step in range(3):
        run.loss(step).backward()
        run.step()
        with run.gathered(), torch.no_grad():
            run.record("read", run.model.blocks[0].linear.weight)
            run.model.blocks[0].linear.weight[step].fill_(0.25)
        with run.gathered(run.model.blocks[1]):
            run.model.blocks[1].linear.bias.data.mul_(2)
        run.record("edited", run.weights())


@against_eager([3], model=Stack)
def test_each_rank_runs_the_model_as_it_likes_inside_gathered(run):
    for step in range(2):
        run.loss(step).backward()
        with run.gathered(), torch.no_grad():  # the gradients must outlast it
            for turn in range(1 + 2 * run.rank):
                run.record("compiled", run.forward(*run.batch(turn, run.rank)))
                run.record("eager", run.model(*run.batch(turn, run.rank)))
        run.step()


@against_eager([2, 3], model=Stack, bucket_mb=TINY_BUCKET_MB)
def test_a_state_dict_taken_inside_gathered_outlasts_it(run):
    train(run, 1)
    with run.gathered():
        state = run.model.state_dict()
    run.loss(1).backward()
    run.record("state", state)


@against_eager([1, 3])
def test_gathered_nests_and_survives_an_exception(run):
    with pytest.raises(KeyError), run.gathered(), torch.no_grad():
        with run.gathered(run.model.first):
            run.model.first.bias.add_(1)
        run.record("still whole", run.model.first.weight)
        raise KeyError
    train(run)


@against_eager([2, 3], compiler=None)
def test_an_eager_read_straight_after_the_step_sees_the_new_weight(run):
    for step in range(3):
        run.loss(step).backward()
        run.optimizer.step()
        run.record("read", {name: p.detach() * 1 for name, p in run.model.named_parameters()})
        run.optimizer.zero_grad()


@pytest.mark.parametrize("stage", [2, 3])
@on_ranks()
def test_buffers_and_random_streams_stay_per_rank(stage):
    def make():
        return nn.Sequential(nn.BatchNorm1d(WIDTH), nn.Linear(WIDTH, 2))

    model, plain = build(make), build(make)
    torch.manual_seed(dist.get_rank())
    expected = torch.randn(4, WIDTH, device=device())
    torch.manual_seed(dist.get_rank())
    _, optimizer = deepcompile.prepare(model, sgd(model), zero_stage=stage)
    x = torch.randn(4, WIDTH, device=device())
    assert torch.equal(x, expected)
    compiled(model)(x).square().mean().backward()
    optimizer.step()
    plain(x)
    assert_same(dict(model.named_buffers()), dict(plain.named_buffers()))
