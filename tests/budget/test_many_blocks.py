"""The work of keeping to a budget grows with the blocks, not with their square."""

import itertools
import random
import sys

from budgets import Tower, budget_for, by_blocks, choice_of
from support import by_shapes_alone, on_ranks, start

from deepcompile._features.budget.calls import Activations, Call, Calls
from deepcompile._features.budget.speed import Speed
from deepcompile._torch import compat


def calls_in_a_step(run, step):
    """Of Python functions that plan memory. Each turn of a generator counts."""
    count = 0

    def on_event(frame, event, _):
        nonlocal count
        count += event == "call" and "/_features/budget/" in frame.f_code.co_filename

    sys.setprofile(compat.never_compiled(on_event))
    try:
        run.loss(step).backward()
        run.optimizer.step()
        run.optimizer.zero_grad()
    finally:
        sys.setprofile(None)
    return count


@on_ranks(world=1, cpu=True)
def test_the_first_step_a_later_one_and_a_larger_batch():
    def counts(depth):
        def model():
            return Tower(depth=depth, width=4, rows=lambda step, rank: 32 + 8 * (step == 2))

        budget = budget_for(0.5, 0, model, by_blocks, compiler=None)
        run = by_blocks(start(0, model, recompute="auto", memory_budget=budget, compiler=None))
        found = [calls_in_a_step(run, step) for step in range(3)]
        assert choice_of(run).kept < choice_of(run).kept_without
        return found

    with by_shapes_alone():
        few, many = counts(50), counts(200)
    assert all(more < 6 * fewer for fewer, more in zip(few, many, strict=True)), (few, many)


def test_levels_are_those_of_trying_each_offer_in_turn():
    generator, speed = random.Random(0), Speed(1e11, 1e10)

    def call():
        sizes = itertools.accumulate(generator.randrange(1, 50) for _ in range(generator.randrange(1, 5)))
        curve = [(generator.randrange(9), generator.randrange(200))]
        return Call([Activations(size, size + 9, curve, 10**4 // size) for size in sizes], generator.randrange(40))

    for count in range(40):
        calls = Calls([call() for _ in range(count)], lambda made: 2 * made)
        levels = [0] * count
        room = calls.needs_from(levels)[0] + generator.randrange(40 * count + 1)
        for _, _, index, level in sorted(calls._offers(speed), reverse=True):
            tried = [*levels[:index], level, *levels[index + 1 :]]
            levels = tried if calls.needs_from(tried)[0] <= room else levels
        assert calls.keep(room, speed) == levels
