"""Python that steers a captured function takes effect, wherever it hides: through another graph or a plain run."""

import collections
import contextvars
import dataclasses
import enum
import functools
import logging
import os
import random
import threading
import time
import weakref
from types import ModuleType, SimpleNamespace
from unittest import mock

import numpy
import pytest
import torch
from captured import calls, check_captured, reasons, replays, whole_step
from frameworks.trainers import fresh_accelerate
from support import device, on_ranks
from support.models import Heads, Stack

import deepcompile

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


@dataclasses.dataclass(slots=True)
class Slotted:
    weight: float = 1.0


def hiding_places():
    """By name: a function that reads a number, and one that changes it."""

    class Holder:
        weight = 1.0

        @property
        def computed(self):
            return self.hidden

        def method(self):
            return 1.0

    class Other(Holder):
        weight = 2.0

    def default(weight=1.0, *, keyword=1.0):
        return weight * keyword * getattr(default, "attribute", 1.0)

    def setting(holder, name, value=2.0):
        return lambda: setattr(holder, name, value)

    config, holder, slotted, event = ModuleType("config"), Holder(), Slotted(), threading.Event()
    config.WEIGHT = holder.hidden = 1.0
    tags, queue, long, array = {"a"}, collections.deque([1.0]), [1.0] * 2000, numpy.ones(2000)
    nested, mapping = {"a": [({"b": 1.0},)]}, collections.UserDict(a=1.0)
    deep = SimpleNamespace(a=SimpleNamespace(b=SimpleNamespace(c=SimpleNamespace(d=SimpleNamespace(e=1.0)))))
    partial, member = functools.partial(default, keyword=1.0), enum.Enum("Mode", {"A": [1.0]}).A
    computed, index, ordered = SimpleNamespace(w0=1.0), 0, collections.OrderedDict(a=1.0, b=2.0)
    variable, reference, get = contextvars.ContextVar("weight", default=1.0), weakref.ref(holder), {"a": 1.0}.get

    def imports():
        from captured import TINY_BUCKET_MB

        return 1.0 + TINY_BUCKET_MB

    return {
        "an imported module": (lambda: config.WEIGHT, setting(config, "WEIGHT")),
        "an import inside": (imports, lambda: mock.patch("captured.TINY_BUCKET_MB", 1.0)),
        "a set": (lambda: len(tags), lambda: tags.add("b")),
        "a deque": (lambda: queue[0], lambda: queue.appendleft(2.0)),
        "nested containers": (lambda: nested["a"][0][0]["b"], lambda: nested["a"][0][0].update(b=2.0)),
        "an order": (lambda: next(iter(ordered.values())), lambda: ordered.move_to_end("a")),
        "a UserDict": (lambda: mapping["a"], lambda: mapping.update(a=2.0)),
        "the end of a list": (lambda: long[-1], lambda: long.__setitem__(-1, 2.0)),
        "the end of an array": (lambda: float(array[-1]), lambda: array.put(-1, 2.0)),
        "a deep attribute": (lambda: deep.a.b.c.d.e, setting(deep.a.b.c.d, "e")),
        "a computed name": (lambda: getattr(computed, f"w{index}"), setting(computed, "w0")),
        "vars()": (lambda: sum(vars(computed).values()), setting(computed, "w1")),
        "a class attribute": (lambda: type(holder).weight, setting(Holder, "weight")),
        "another class": (lambda: holder.method() * holder.weight, setting(holder, "__class__", Other)),
        "a property": (lambda: holder.computed, setting(holder, "hidden")),
        "a replaced method": (lambda: holder.method(), setting(Holder, "method", lambda self: 2.0)),
        "a shadowed method": (lambda: holder.method(), setting(holder, "method", lambda: 2.0)),
        "a slot": (lambda: slotted.weight, setting(slotted, "weight")),
        "a default": (default, setting(default, "__defaults__", (2.0,))),
        "a keyword's default": (default, lambda: default.__kwdefaults__.update(keyword=2.0)),
        "a function's attribute": (default, setting(default, "attribute")),
        "a partial": (partial, lambda: partial.keywords.update(keyword=2.0)),
        "a bound built-in": (lambda: get("a"), lambda: get.__self__.update(a=2.0)),
        "an enum's value": (lambda: member.value[0], lambda: member.value.insert(0, 2.0)),
        "a library's object": (lambda: 1.0 + event.is_set(), event.set),
        "a context variable": (lambda: variable.get(), lambda: variable.set(2.0)),
        "a weak reference": (lambda: reference().hidden, setting(holder, "hidden")),
        "the environment": (lambda: float(os.getenv("WEIGHT", "1")), lambda: mock.patch.dict(os.environ, WEIGHT="2")),
    }


def follows(prepare, model=lambda: Stack(depth=1), compiler=None):
    """`prepare(run)` gives the loss's factor and its change, as functions. A change may be a patch to enter."""

    def loop(run, capture):
        factor, change = prepare(run)

        @capture
        def step(x):
            (loss := run.forward(x) * factor()).backward()
            run.optimizer.step()
            run.optimizer.zero_grad()
            return loss.detach()

        calls(run, step, 5)
        with patch if hasattr(patch := change(), "start") else torch.enable_grad():
            calls(run, step, 4, first=5)

    run = check_captured(0, loop, model, compiler=compiler)
    assert replays(run.model) >= 3, reasons(run.model)


@pytest.mark.parametrize("place", hiding_places())
@on_ranks(world=1)
def test_wherever_a_number_hides(place):
    follows(lambda run: hiding_places()[place])


class WithTable(Stack):
    settings = SimpleNamespace(gain=1.0)

    def __init__(self):
        super().__init__(depth=1)
        self.table, self.history = {"weights": [1.0]}, []

    def helper(self):
        return self.table["weights"][0] * self.settings.gain

    def forward(self, x):
        return super().forward(x) * self.helper()


@pytest.mark.parametrize("compiler", [None, "eager"])
@pytest.mark.parametrize("place", ["dict", "class", "forward hook", "global hook", "tensor hook"])
@on_ranks(world=1)
def test_what_modules_and_their_hooks_read(place, compiler):
    def prepare(run):
        weight, linear, WithTable.settings.gain = 1.0, run.model.blocks[0].linear, 1.0

        def hook(module, args, output):
            return weight * output if module is linear else None

        def change():
            nonlocal weight
            weight = 2.0
            run.model.table["weights"][0] += place == "dict"
            WithTable.settings.gain += place == "class"

        if place == "forward hook":
            linear.register_forward_hook(hook)
        if place == "global hook":
            handles.append(torch.nn.modules.module.register_module_forward_hook(hook))
        if place == "tensor hook":
            linear.bias.register_hook(lambda grad: weight * grad)
        return lambda: 1.0, change

    handles = []
    try:
        follows(prepare, WithTable, compiler)
    finally:
        for handle in handles:
            handle.remove()


@pytest.mark.parametrize("kind", ["closure", "object"])
@on_ranks(world=1)
def test_code_that_only_torch_holds(kind):
    class Unpacker:
        def __call__(self, saved):
            return saved * self.gain

    def loop(run, capture):
        step, unpacker = capture(whole_step(run)), Unpacker()
        unpacker.gain = gain = 1.0
        unpack = unpacker if kind == "object" else lambda saved: saved * gain
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, unpack):
            calls(run, step, 5)
            unpacker.gain = gain = 0.5
            calls(run, step, 4, first=5)

    assert replays(check_captured(0, loop, compiler=None).model) >= 3


@pytest.mark.gpu
@on_ranks(world=1)
def test_the_end_of_a_tensor_on_the_host():
    def prepare(run):
        weights = torch.ones(2000, device="cpu")
        return lambda: weights[-1], lambda: weights[-1].fill_(2.0)

    follows(prepare)


@on_ranks(world=1)
def test_what_the_code_does_not_read_may_change():
    def loop(run, capture):
        state, train, logger = SimpleNamespace(weight=1.0, step=0, epoch=0), whole_step(run), logging.getLogger("a")

        @capture
        def step(x):
            logger.info("a step")
            return train(x * getattr(state, "weight", 1.0))

        for number in range(8):
            state.step, state.epoch, state.weight = number, number / 8, float("1.5")
            run.model.history.append(number)
            calls(run, step, 1, number)

    assert replays(check_captured(0, loop, WithTable, compiler=None).model) >= 5


@on_ranks(world=1)
def test_edits_that_are_taken_back_keep_the_graph_and_hide_no_later_one():
    def loop(run, capture):
        step = capture(whole_step(run))
        for number in range(12):
            run.model.eval().train()
            run.model.table["weights"] = [2.0] if number == 8 else run.model.table["weights"]
            calls(run, step, 1, number)

    assert replays(check_captured(0, loop, WithTable, compiler=None).model) >= 7


@pytest.mark.parametrize("kind", [list, numpy.array])
@on_ranks(world=1)
def test_too_much_to_watch_runs_plainly_until_only_what_is_needed_is_passed(kind):
    def loop(run, capture):
        weights, train = kind([1.0] * 200_000), whole_step(run)
        step = capture(lambda x: train(x * float(weights[-1])))
        calls(run, step, 5)
        weights[-1] = 2.0
        calls(run, step, 2, first=5)
        assert capture is not deepcompile.capture or replays(run.model) == 0
        calls(run, functools.partial(capture(lambda weight, x: train(x * weight)), float(weights[-1])), 5)

    assert replays(check_captured(0, loop, compiler=None, warns=r"weights in <lambda>\(\) is too large").model) > 0


@on_ranks(world=1)
def test_a_count_that_is_read_once_and_still_steers():
    def loop(run, capture):
        state, train = SimpleNamespace(count=0), whole_step(run)

        @capture
        def step(x):
            state.count = count = state.count + 1
            return train(x / count)

        calls(run, step)

    check_captured(0, loop, compiler=None, warns=r"it changes state\.count")


@on_ranks(world=1)
def test_a_clock():
    def loop(run, capture):
        train = whole_step(run)
        step = capture(lambda x: (train(x), time.perf_counter_ns()))
        assert len({step(*run.batch(number, 0))[1] for number in range(8)}) == 8
        run.record("weight", run.weights())

    check_captured(0, loop, compiler=None, warns=r"calls perf_counter_ns\(\) at .*test_watching")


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
        assert replays(check_captured(2, loop, compiler=None, warns=r"changes accelerator\.step").model) == 0
