"""Python that steers a captured function takes effect, wherever it hides: through another graph or a plain run."""

import random
from types import SimpleNamespace

import numpy
import pytest
import torch
from captured import calls, check_captured, reasons, replays, whole_step
from frameworks.trainers import fresh_accelerate
from support import device, on_ranks
from support.models import Heads, Stack

GAIN = REVERSAL = 1.0


class Weighted(Stack):
    def __init__(self):
        super().__init__(depth=1)
        self.config = SimpleNamespace(loss=SimpleNamespace(weight=1.0))

    def forward(self, x):
        return super().forward(x) * self.config.loss.weight


class Objective:
    def __init__(self):
        self.schedule, self.options = SimpleNamespace(weight=1.0), SimpleNamespace(scale=1.0)
        self.terms, self.mix = {"plain": 1.0}, numpy.ones(2)

    def __call__(self, loss, options):
        terms = sum(len(name) * weight for name, weight in self.terms.items()) / 5
        return amplified(loss) * options.scale * self.schedule.weight * terms * float(self.mix.mean())


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value):
        return value.clone()

    @staticmethod
    def backward(ctx, grad):
        return -REVERSAL * grad


def amplified(loss):
    return Reversed.apply(loss * GAIN)


def swap_hook(run, objective):
    objective.hook.remove()
    run.model.blocks[0].linear.bias.register_hook(lambda grad: 3 * grad)


CHANGES = {
    "a global of a helper": lambda run, objective: globals().update(GAIN=2.0),
    "a global of a custom backward": lambda run, objective: globals().update(REVERSAL=2.0),
    "an attribute of a method": lambda run, objective: setattr(objective.schedule, "weight", 2.0),
    "a module's config": lambda run, objective: setattr(run.model.config.loss, "weight", 2.0),
    "an argument of a helper": lambda run, objective: setattr(objective.options, "scale", 2.0),
    "a key": lambda run, objective: objective.terms.update(contrastive=objective.terms.pop("plain")),
    "an array": lambda run, objective: objective.mix.fill(2.0),
    "a hook in place of another": swap_hook,
}


@pytest.mark.parametrize("change", CHANGES)
@on_ranks(world=1)
def test_what_helpers_methods_and_hooks_use(change):
    def loop(run, capture):
        globals().update(GAIN=1.0, REVERSAL=1.0)
        objective = Objective()
        objective.hook = run.model.blocks[0].linear.bias.register_hook(lambda grad: 2 * grad)

        @capture
        def step(x):
            objective(run.forward(x), objective.options).backward()
            run.optimizer.step()
            run.optimizer.zero_grad()

        calls(run, step, 6)
        CHANGES[change](run, objective)
        calls(run, step, 4, first=6)

    run = check_captured(1, loop, Weighted, compiler=None)
    assert replays(run.model) >= 4, reasons(run.model)


@on_ranks()
def test_ranks_in_different_functions():
    """Each function has one graph, and replaying both at once would average one head's gradients with the other's."""

    def loop(run, capture):
        def backward_of(head):
            return capture(lambda x: run.forward(x, head).backward())

        backwards = [backward_of("a"), backward_of("b")]
        for number, index in enumerate([0] * 6 + [1] * 6 + [run.rank] * 2):
            backwards[index](run.batch(number, run.rank)[0])
            run.step()

    assert replays(check_captured(2, loop, Heads, compiler=None).model) >= 4


@on_ranks(world=1)
def test_the_gradient_of_a_parameter_outside_the_model():
    def loop(run, capture):
        scale = torch.ones((), device=device(), requires_grad=True)
        scale.grad = torch.zeros_like(scale)
        backward, kept = capture(lambda x: (run.forward(x) * scale).backward()), []
        for number in range(12):
            backward(*run.batch(number, 0))
            run.step()
            if number == 5:
                kept.append(scale.grad)
                scale.grad = torch.zeros_like(scale)
        run.record("gradients", torch.stack([*kept, scale.grad]))

    assert replays(check_captured(1, loop, compiler=None).model) >= 4


@pytest.mark.parametrize("kind", ["python", "numpy", "torch"])
@on_ranks(world=1)
def test_a_generator_of_the_host(kind):
    def loop(run, capture):
        generator = {"python": random.Random, "numpy": numpy.random.default_rng, "torch": torch.Generator().manual_seed}
        generator = generator[kind](0)

        @capture
        def step(x):
            weight = torch.rand((), generator=generator) if kind == "torch" else generator.random()
            (run.forward(x) * weight).backward()
            run.optimizer.step()

        calls(run, step, 6)

    assert replays(check_captured(0, loop, compiler=None, warns="random numbers on the host").model) == 0


@on_ranks(world=1)
def test_a_generator_that_nothing_draws_from():
    def loop(run, capture):
        train, generator, noise = whole_step(run), random.Random(0), 0

        @capture
        def step(x):
            return train(x + noise * generator.random() if noise else x)

        calls(run, step)

    assert replays(check_captured(0, loop, compiler=None).model) > 0


@pytest.mark.parametrize("edit", ["data", "replacement"])
@on_ranks(world=1)
def test_edits_of_arguments_that_leave_their_versions(edit):
    def loop(run, capture):
        train = whole_step(run)

        @capture
        def step(batch):
            if edit == "data":
                batch["x"].data.mul_(2)
            else:
                batch["x"] = 2 * batch["x"]
            train(batch["x"])

        for number in range(6):
            step(batch := {"x": run.batch(number, 0)[0]})
            run.record("argument", batch)

    assert replays(check_captured(0, loop, compiler=None, warns="replaces a tensor in an argument").model) == 0


@pytest.mark.parametrize("captured", ["step", "micro_batch", "backward"])
@on_ranks(world=1)
def test_accelerates_accumulation(captured):
    """accumulate() counts in Accelerate's own code, and the name of its count is also that of optimizer.step()."""
    from accelerate import Accelerator

    def loop(run, capture):
        fresh_accelerate()
        accelerator = Accelerator(cpu=device().type == "cpu", gradient_accumulation_steps=4)

        def capture_if(name):
            return capture if name == captured else lambda function: function

        @capture_if("backward")
        def backward(x):
            accelerator.backward(run.forward(x))

        @capture_if("micro_batch")
        def micro_batch(x):
            with accelerator.accumulate(run.model):
                backward(x)

        @capture_if("step")
        def step(x):
            micro_batch(x)
            if accelerator.sync_gradients:
                run.optimizer.step()
                run.optimizer.zero_grad()

        calls(run, step, 20)

    if captured == "backward":
        assert replays(check_captured(2, loop, compiler=None).model) >= 8
    else:
        assert replays(check_captured(2, loop, compiler=None, warns="the attribute step of accelerator").model) == 0
