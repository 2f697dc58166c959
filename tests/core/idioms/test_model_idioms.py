"""How a training loop may run its models. See docs/idioms.md."""

import gc
import time
import weakref

import pytest
import torch
from support import (
    ALONE,
    TINY_BUCKET_MB,
    Oracle,
    Subject,
    against_eager,
    assert_same_records,
    build,
    check,
    device,
    on_ranks,
    sgd,
    start,
    train,
)
from support.models import WIDTH, Block, Mlp, Model, Stack, randn
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint


@against_eager([ALONE, 3], inductor=[2], tolerance=4 * torch.finfo(torch.bfloat16).eps)
def test_autocast(run):
    for step in range(3):
        with torch.autocast(device().type, torch.bfloat16):
            loss = run.loss(step)
        loss.backward()
        run.step()


class Checkpointed(Stack):
    def forward(self, x, reentrant):
        x = self.blocks[0](x)
        for block in [*self.blocks, self.blocks[1]]:
            x = checkpoint(block, x, use_reentrant=reentrant)
        return x.square().mean()


@pytest.mark.parametrize("reentrant", [False, True])
@against_eager([ALONE, 3], model=Checkpointed, bucket_mb=TINY_BUCKET_MB)
def test_checkpointing_inside_a_graph(run, reentrant):
    for step in range(3):
        run.loss(step, lambda x: run.forward(x, reentrant)).backward()
        run.step()


@against_eager([], inductor=[3], model=Checkpointed, bucket_mb=TINY_BUCKET_MB)
def test_inductor_recomputes_a_checkpoint_from_gathered_weights(run):
    run.loss(0, lambda x: run.forward(x, False)).backward()
    run.step()


@pytest.mark.parametrize("reentrant", [False, True])
@against_eager([ALONE, 2, 3], model=Checkpointed, bucket_mb=TINY_BUCKET_MB)
def test_checkpointing_around_graphs(run, reentrant):
    for block in run.model.blocks:
        block.forward = run.compile(block.forward)
    for step in range(3):
        run.loss(step, lambda x: run.model(x, reentrant)).backward()
        run.step()


@against_eager([ALONE, 2, 3], inductor=[3])
def test_evaluation(run):
    for step, mode in enumerate([torch.inference_mode, torch.no_grad, torch.inference_mode]):
        with mode():
            run.record("compiled", run.forward(*run.batch(9, run.rank)))
            run.record("eager", run.model(*run.batch(9, run.rank)))
        run.loss(step).backward()
        with mode():
            run.record("before the step", run.forward(*run.batch(9, run.rank)))
        run.step()


class Stock(Model):
    def __init__(self):
        super().__init__()
        self.recurrent = nn.LSTM(WIDTH, 4, batch_first=True)
        self.encoder = nn.TransformerEncoderLayer(4, 2, 8, dropout=0, batch_first=True)

    def batch(self, step, rank):
        return (randn(step, rank, 2, 3, WIDTH),)

    def forward(self, x):
        return self.encoder(self.recurrent(x)[0])[..., 0].square().mean()


@pytest.mark.slow
@against_eager([3], model=Stock)
def test_recurrent_and_attention_layers(run):
    train(run)


class TwoOutputs(Stack):
    def forward(self, x):
        return self.blocks[0](x), self.blocks[1](x), self.blocks[2].linear.bias


@against_eager([ALONE, 3], model=TwoOutputs)
def test_an_output_that_the_loss_ignores(run):
    for step in range(3):

        def loss(x):
            used, _, parameter = run.forward(x)
            return (used * parameter).square().mean()

        run.loss(step, loss).backward()
        run.step()


class Generator(Block, Model):
    pass


@pytest.mark.parametrize("stages", [(ALONE, ALONE), (0, 2), (3, 1), (3, 3)], ids=str)
@on_ranks()
def test_two_models_in_one_backward(stages):
    runs = []
    for kind in (Oracle, Subject):
        models = build(Generator), build(Mlp, seed=1)
        maker, critic = (kind(m, sgd(m), stage) for m, stage in zip(models, stages, strict=True))
        critic.records = maker.records
        make, judge = maker.compile(maker.model), critic.compile(critic.model)
        for step in range(3):
            maker.loss(step, lambda x, make=make, judge=judge: judge(make(x).detach()) - judge(x)).backward()
            critic.step()
            maker.loss(step, lambda x, make=make, judge=judge: -judge(make(x))).backward()
            maker.step()
            critic.record("critic's gradient", critic.grads())
            critic.optimizer.zero_grad()
        runs.append(maker)
    assert_same_records(runs[1], runs[0])


@against_eager([3])
def test_a_frozen_reference_model(run):
    reference = type(run)(build(Mlp, seed=1).requires_grad_(False), None, run.stage)
    forward = run.compile(reference.model)
    for step in range(3):
        run.loss(step, lambda x: (run.forward(x) - forward(x)).square()).backward()
        run.step()
    run.record("reference", reference.weights())


@pytest.mark.slow
@pytest.mark.parametrize("stage", [ALONE, 2, 3])
@on_ranks()
def test_deleting_a_model(stage):
    run = start(stage)
    train(run, 2)
    run.loss(0).backward()
    watched = [weakref.ref(item) for item in (run.model, run.optimizer, *run.model.parameters())]
    storage = StorageWeakRef(run.model.first.weight.untyped_storage()) if stage != 3 else None
    del run
    gc.collect()
    assert [reference() is None for reference in watched] == [True] * len(watched)
    deadline = time.monotonic() + 10  # gloo's thread lets go of a collective's tensors a little after wait() returns
    while storage is not None and not storage.expired():
        assert time.monotonic() < deadline, "the weights outlive their model"
        time.sleep(0.01)
    check(stage)  # the next model takes over its graphs, and nothing else


class Branching(Mlp):
    def forward(self, x, clone):
        weight = self.first.weight.clone() if clone else self.first.weight
        return torch.cond(x.sum() > 0, lambda x: (weight @ x[0]).sin(), lambda x: (weight @ x[1]).cos(), (x,)).mean()


@pytest.mark.slow
@against_eager([2, 3], model=Branching)
def test_cond(run):
    for step in range(3):
        run.loss(step, lambda x: run.forward(x, run.stage == 3)).backward()
        run.step()
    if run.stage == 3 and not run.is_oracle:
        with pytest.raises((RuntimeError, AssertionError)):  # torch's own error; 2.11 has the second
            run.forward(*run.batch(0, 0), False)


class Jagged(Mlp):
    def batch(self, step, rank):
        rows = [randn(step, rank, length, WIDTH) for length in (2, 3 + step + rank)]
        return (torch.nested.nested_tensor(rows, layout=torch.jagged),)

    def forward(self, x):
        return self.last(self.first(x).tanh()).values().square().mean()


@pytest.mark.slow
@on_ranks()
def test_a_jagged_input():
    check(2, train, Jagged)
