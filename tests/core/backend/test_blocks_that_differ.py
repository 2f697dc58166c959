"""Blocks of one form share a graph, and calls share it too. Whatever differs between them must still count."""

import operator

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import assert_same, build, check, compiled, device, on_ranks, train
from support.models import WIDTH, Block, Stack, randn
from torch import nn
from torch.nn.modules import module as hooks
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

import deepcompile
from deepcompile._backend.records import records_of

QUICK = {"options": {"compiler": "eager"}}


def check_blocks(loop, model, stage=2, **options):
    def compile_first(run):
        if not run.is_oracle:
            deepcompile.compile_blocks(run.model, **QUICK)
        loop(run)

    check(stage, compile_first, model, compiler=None, **options)


class Valued(Block):
    def __init__(self, value, use):
        super().__init__()
        self.value, self.use = value, use

    def forward(self, x):
        return x + self.use(self.linear(x), self.value)


def stack_of(blocks, kind=Stack):
    model = kind(0)
    model.blocks.extend(blocks)
    return model


def scale_and_norm(h, value):
    return F.rms_norm(h * value, (WIDTH,), eps=value + 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("values", "use"),
    [
        ([0.1 * number for number in range(1, 13)], scale_and_norm),
        (list(range(12)), torch.roll),
        (np.linspace(0.1, 0.4, 3), torch.mul),
        ([torch.tensor(0.1), torch.tensor(0.2), torch.tensor(0.3)], torch.mul),
    ],
    ids=["floats", "ints", "numpy", "tensors"],
)
@on_ranks(world=1)
def test_blocks_with_other_values_even_past_the_recompile_limit(values, use):
    check_blocks(train, lambda: stack_of(Valued(value, use) for value in values))


@on_ranks(world=1)
def test_a_float_that_changes_at_every_step():
    def loop(run):
        for step in range(10):
            for number, block in enumerate(run.model.blocks):
                block.value = 1.0 + step + number / 10
            train(run, 1)
        assert run.is_oracle or len(records_of(run.model.parameters())) <= 3

    check_blocks(loop, lambda: stack_of(Valued(1.0, operator.truediv) for _ in range(6)))


def doubling(module, args, output):
    return 2 * output if isinstance(module, nn.Linear) else None


def scaling(factor):
    return lambda module, args, output: factor * output


def hook_globally(block):
    with hooks.register_module_forward_hook(doubling):
        yield
    with hooks.register_module_forward_pre_hook(lambda module, args: args[0] / 2):
        yield
    with hooks.register_module_full_backward_pre_hook(lambda module, grads: (2 * grads[0],)):
        yield


def swap_hooks(block):
    for hook in (doubling, scaling(3), scaling(4)):
        with block.linear.register_forward_hook(hook):
            yield
    with block.linear.register_forward_pre_hook(lambda module, args: args[0] / 2):
        yield
    with block.linear.register_full_backward_hook(lambda module, grads, _: (2 * grads[0],)):
        yield


def replace_a_child(block):
    block.after = nn.Softsign()
    yield
    with block.after.register_forward_hook(scaling(3)):
        yield
    block.after.forward = torch.sin
    yield


def patch_classes(block):
    for kind in (Dropping, nn.Dropout):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(kind, "forward", lambda self, x, forward=kind.forward: forward(self, x).sin())
            yield


def switch_flags(block):
    block.after.eval()
    yield
    block.linear.weight.requires_grad_(False)
    yield
    block.linear.weight.requires_grad_(True)
    with torch.autocast(device().type, torch.bfloat16):
        yield


def reparametrize(block):
    prune.l1_unstructured(block.linear, "bias", 0.5)
    yield
    parametrizations.weight_norm(block.linear)
    yield


class Dropping(Block):
    def __init__(self):
        super().__init__()
        self.after = nn.Dropout(1.0)

    def forward(self, x):
        h = self.linear(x)
        return x + h.tanh() + self.after(h)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "whole"),
    [
        *((each, False) for each in (hook_globally, swap_hooks, replace_a_child, patch_classes)),
        *((each, False) for each in (switch_flags, reparametrize)),
        *((each, True) for each in (hook_globally, replace_a_child)),
    ],
)
@on_ranks(world=1)
def test_changes_after_the_first_step(changes, whole):
    records = []
    for is_compiled in (False, True):
        model = forward = build(lambda: stack_of([Dropping(), Dropping()]))
        if is_compiled and whole:
            forward = compiled(lambda x, model=model: model(x))
        elif is_compiled:
            deepcompile.compile_blocks(model, **QUICK)

        def results(model=model, forward=forward):
            loss = forward(x := randn(0, 0, 4, WIDTH).to(device()).requires_grad_())
            wanted = {"x": x} | {name: param for name, param in model.named_parameters() if param.requires_grad}
            return dict(zip(wanted, torch.autograd.grad(loss, list(wanted.values()), allow_unused=True), strict=True))

        records.append([results(), *(results() for _ in changes(model.blocks[1])), results()])
    for number, (expected, actual) in enumerate(zip(*records, strict=True)):
        assert_same(actual, expected, f"call {number}")


class Checkpointed(Stack):
    reentrant = False

    def forward(self, x):
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=self.reentrant)
        return x.square().mean()


@on_ranks(world=1)
def test_a_checkpoints_second_run_takes_the_graph_of_its_first():
    def wave(h, value):
        return (h * value).sin() @ (h / value).cos().T @ h

    def loop(run):
        batches = [randn(0, 0, rows, WIDTH).to(device()).requires_grad_() for rows in (3, 4)]
        sum(map(run.model, batches)).backward()
        run.step()

    check_blocks(loop, lambda: stack_of((Valued(value, wave) for value in (1.5, 2.5)), Checkpointed))


class Counting(Block):
    """A second run counts again, but stops before it would take another note."""

    def __init__(self, is_inside):
        super().__init__()
        self.is_inside, self.notes = is_inside, []
        self.runs = torch.zeros((), device=device())

    def body(self, x):
        self.runs = self.runs + 1
        x = super().forward(x)
        self.notes.append(None)
        return x

    def forward(self, x):
        return checkpoint(self.body, x, use_reentrant=False) if self.is_inside else self.body(x)


@pytest.mark.parametrize("is_inside", [False, True])
@on_ranks(world=1)
def test_side_effects_in_a_checkpoint(is_inside):
    def loop(run):
        run.model.blocks[0](run.batch(0, 0)[0])
        for block in run.model.blocks:
            block.notes.clear()
        for _ in range(2):
            train(run, 1)
            for block in run.model.blocks:
                run.record("effects", {"runs": block.runs, "notes": len(block.notes)})
                block.notes.clear()

    check_blocks(loop, lambda: stack_of((Counting(is_inside) for _ in range(2)), Stack if is_inside else Checkpointed))


class Normed(Block):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(WIDTH)

    def forward(self, x):
        return x + checkpoint(lambda x: self.norm(self.linear(x)).tanh(), x, use_reentrant=False)


@on_ranks(world=1)
def test_a_checkpoint_inside_a_block_updates_buffers_as_in_eager():
    check_blocks(train, lambda: stack_of([Normed(), Normed()]))


class Noisy(nn.Module):
    """Linear in its weight, so the gradient follows from the output if both runs draw the same numbers."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(4, WIDTH))

    def forward(self, x):
        first, second = x.new_empty(4, 1).bernoulli_(0.6), x.new_empty(4, WIDTH).exponential_()
        return self.weight * (F.dropout(second * x, 0.3) + torch.rand_like(x) + first)


@pytest.mark.slow
@pytest.mark.parametrize("reentrant", [False, True])
@on_ranks(world=1)
def test_a_checkpoints_two_runs_draw_the_same_numbers(reentrant):
    block = deepcompile.compile_blocks(build(Noisy))
    for step in range(2):
        output = checkpoint(block, randn(step, 0, 4, WIDTH).to(device()).requires_grad_(), use_reentrant=reentrant)
        output.sum().backward()
        assert_same(block.weight.grad, output.detach())
        block.zero_grad()
