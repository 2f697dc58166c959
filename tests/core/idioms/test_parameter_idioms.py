"""What a training loop may do to parameters. See docs/idioms.md."""

import copy
import io

import pytest
import torch
from support import (
    ALONE,
    TINY_BUCKET_MB,
    against_eager,
    build,
    check,
    device,
    on_ranks,
    sgd,
    start,
    train,
)
from support.models import WIDTH, Mlp, Model, Stack, randn
from torch import nn


class Adapted(Mlp):
    def __init__(self):
        super().__init__()
        self.requires_grad_(False)
        self.down = nn.Linear(WIDTH, 2, bias=False)
        self.up = nn.Linear(2, 7, bias=False)

    def forward(self, x):
        return self.last((self.first(x) + self.up(self.down(x))).tanh()).square().mean()


@against_eager([ALONE, 3], model=Adapted, inductor=[3])
def test_a_frozen_base_with_adapters(run):
    train(run)


@against_eager([ALONE, 2, 3], model=Stack, bucket_mb=2 * TINY_BUCKET_MB)
def test_freezing_and_unfreezing(run):
    for trainable in (True, False, True):
        run.model.blocks[1].requires_grad_(trainable)
        train(run, 2)


def half_frozen():
    model = Mlp()
    model.first.requires_grad_(False)
    return model


@pytest.mark.parametrize("held", [True, False], ids=["in the optimizer", "added to it"])
@pytest.mark.parametrize("stage", [ALONE, 0, 2, 3])
@on_ranks()
def test_unfreezing_what_was_frozen_at_prepare(stage, held):
    def loop(run):
        train(run, 1)
        run.model.first.requires_grad_(True)
        if not held:
            run.optimizer.add_param_group({"params": run.model.first.parameters()})
        train(run, 2)

    check(stage, loop, half_frozen, lambda model: sgd(model if held else model.last))


@against_eager([2, 3], bucket_mb=TINY_BUCKET_MB)
def test_load_state_dict(run):
    for seed in (1, 2):
        run.model.load_state_dict(build(Mlp, seed).state_dict())
        run.record("loaded", run.weights())
        train(run, 2)
    run.model.last.load_state_dict(build(Mlp, 3).last.state_dict())
    train(run, 1)


@on_ranks()
def test_saving_a_state_dict_at_stage_3():
    with pytest.raises(RuntimeError, match="full_state_dict"):
        torch.save(start(3).model.state_dict(), io.BytesIO())


@against_eager([0, 2], bucket_mb=TINY_BUCKET_MB, compiler=None)
def test_saving_a_state_dict(run):
    for _ in range(2):
        train(run, 1)
        file = io.BytesIO()
        torch.save(run.model.state_dict(), file)
        file.seek(0)
        run.record("saved", dict(torch.load(file)))


EDITS = [
    lambda p: p.clamp_(-0.2, 0.2),
    lambda p: p.data.mul_(1.5),
    lambda p: p.detach().add_(0.1),
    lambda p: p[1].zero_(),
    lambda p: p.unsafe_chunk(2)[1].add_(0.2),
    lambda p: p.data[:, 2:4].fill_(0.3),
    lambda p: p.copy_(p.flip(0)),
    lambda p: p.copy_(p),
    lambda p: p.div_(p.norm(dim=1, keepdim=True)),
    lambda p: torch._foreach_mul_([p], 0.5),
    lambda p: torch.mul(p.flip(1), 2, out=p),
    lambda p: nn.init.eye_(p),
]


@against_eager([0, 2, 3], bucket_mb=TINY_BUCKET_MB)
def test_editing_weights_in_place(run):
    for step, edit in enumerate(EDITS):
        with torch.no_grad():
            edit(run.model.first.weight)
        run.loss(step).backward()
        with torch.no_grad():
            edit(run.model.last.weight)
        run.step()


@against_eager([0, 2, 3], bucket_mb=TINY_BUCKET_MB)
def test_assigning_to_data(run):
    for _ in range(2):
        run.model.first.weight.data = run.model.first.weight.data * 0.5
        run.record("assigned", run.weights())
        train(run, 2)
    vector = nn.utils.parameters_to_vector(run.model.parameters()).detach()
    nn.utils.vector_to_parameters(vector.flip(0), run.model.parameters())
    train(run, 2)


@against_eager([2, 3])
def test_swapping_data_for_an_evaluation(run):
    for _ in range(2):
        train(run, 1)
        weight = run.model.first.weight
        backup = weight.data.clone() if run.stage == 3 else weight.data
        weight.data = torch.ones(weight.shape, device=device())
        with torch.no_grad():
            run.record("evaluation", run.forward(*run.batch(9, run.rank)))
        weight.data = backup
    train(run, 1)


@on_ranks()
def test_swapping_data_without_a_clone_at_stage_3():
    run = start(3)
    weight = run.model.first.weight
    backup, weight.data = weight.data, torch.ones(weight.shape, device=device())
    with pytest.raises(RuntimeError, match="clone"):
        weight.data = backup


@on_ranks()
def test_an_embedding_with_max_norm():
    with pytest.raises(ValueError, match="max_norm"):
        start(2, lambda: nn.Embedding(9, WIDTH, max_norm=0.5))


class Constrained(Mlp):
    def forward(self, x):
        with torch.no_grad():
            self.first.weight.clamp_(-0.2, 0.2)
        return super().forward(x)


@on_ranks(world=1)
def test_editing_a_weight_in_a_compiled_forward_at_stage_3():
    if torch.__version__ >= "2.16":  # it copies the new values in after the graph
        check(3, train, Constrained)
        check(3, train, Constrained, compiler="inductor")
    else:
        with pytest.raises(RuntimeError, match=r"outside torch\.compile"):
            train(start(3, Constrained))


@against_eager([ALONE, 2], model=Constrained, world=1)
def test_editing_a_weight_in_forward(run):
    train(run)


@pytest.mark.parametrize("stage", [0, 2, 3])
@on_ranks()
def test_stepping_between_forward_and_backward(stage):
    run = start(stage, compiler=None)
    run.loss(0).backward()
    stale = run.loss(1)
    run.optimizer.step()
    with pytest.raises(RuntimeError, match="modified"):
        stale.backward()


@against_eager([0, 3])
def test_replacing_a_parameter(run):
    train(run, 1)
    run.model.last.bias = nn.Parameter(torch.ones(5, device=device()))  # the optimizer keeps the old one
    train(run, 2)


@pytest.mark.parametrize("stage", [2, 3])
@on_ranks()
def test_a_cast_after_prepare(stage):
    run = start(stage, compiler=None)
    train(run, 1)
    with pytest.raises(RuntimeError, match="prepare"):
        run.model.double()
        run.forward(run.batch(0, run.rank)[0].double()).backward()
        run.optimizer.step()


@on_ranks()
def test_a_cast_and_back_after_prepare():
    run = start(2, compiler=None)
    run.model.double().float()
    with pytest.raises(RuntimeError, match="prepare"):
        train(run, 1)


@pytest.mark.parametrize("compiler", [None, "eager"])
@on_ranks()
def test_resizing_a_weight_after_prepare(compiler):
    run = start(2, compiler=compiler)
    for param in run.model.last.parameters():
        param.data = param.data[:3].clone()
    with pytest.raises(RuntimeError, match=r"resized|shape"):
        train(run, 1)


@against_eager([2, 3], compiler=None)
def test_a_move_that_changes_nothing(run):
    for _ in range(2):
        run.model.to(device()).float()
        train(run, 2)


@against_eager([ALONE, 2, 3])
def test_deepcopy(run):
    train(run, 1)
    twin = copy.deepcopy(run.model)
    train(run, 1)
    twin(*run.batch(0, run.rank)).backward()  # a plain model, with gradients of its own
    run.record("twin's gradient", {name: p.grad for name, p in twin.named_parameters()})
    sgd(twin).step()
    train(run, 1)
    run.record("twin", twin.state_dict())


@against_eager([2, 3], compiler=None)
def test_a_moving_average_of_the_weights(run):
    swa = torch.optim.swa_utils
    average = swa.AveragedModel(run.model, multi_avg_fn=swa.get_ema_multi_avg_fn(0.5))
    for _ in range(3):
        train(run, 1)
        average.update_parameters(run.model)
    run.record("average", average.module.state_dict())


class Convolutional(Model):
    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv2d(3, 4, (2, 3)).to(memory_format=torch.channels_last)
        self.transposed = nn.Parameter(torch.randn(5, 4).t())

    def batch(self, step, rank):
        return (randn(step, rank, 2, 3, 5, 5).to(memory_format=torch.channels_last),)

    def forward(self, x):
        return (self.convolution(x).tanh().mean((2, 3)) @ self.transposed).square().mean()


@against_eager([ALONE, 2, 3], model=Convolutional, inductor=[2], bucket_mb=TINY_BUCKET_MB)
def test_memory_formats(run):
    train(run)
    assert run.model.convolution.weight.is_contiguous(memory_format=torch.channels_last)


def parametrized():
    model = Mlp()
    nn.utils.parametrizations.weight_norm(model.first)
    return model


@against_eager([ALONE, 3], model=parametrized)
def test_parametrizations(run):
    train(run)


@against_eager([ALONE, 3])
def test_functional_call(run):
    def shifted(x):
        weights = {"first.weight": 2 * run.model.first.weight, "last.bias": run.model.first.bias[:5]}
        return torch.func.functional_call(run.model, weights, (x,))

    shifted = run.compile(shifted)
    for step in range(3):
        run.loss(step, shifted).backward()
        run.step()


class Spectral(Model):
    def __init__(self):
        super().__init__()
        self.filter = nn.Parameter(torch.randn(WIDTH, dtype=torch.complex64))

    def forward(self, x):
        return (torch.fft.fft(x) * self.filter).abs().mean()


@against_eager([ALONE, 3], model=Spectral)
def test_complex_parameters(run):
    train(run)
