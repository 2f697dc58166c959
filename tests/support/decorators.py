"""Shorthand for tests whose whole body runs on the ranks."""

import functools
import inspect
from unittest import mock

import pytest

from support.oracle import MODES, check


def on_ranks(world=2, *, cpu=False, fresh=False, group=True):
    """Run the test's body on each rank. With `fresh`, the next test gets new processes."""
    fixture = "cpu_ranks" if cpu else "ranks"

    def decorate(body):
        def test(**arguments):
            pool = arguments.pop(fixture)
            pool.run(body, world=world, group=group, **arguments)
            if fresh:
                pool.restart()

        test.__name__, test.__module__, test.body = body.__name__, body.__module__, body
        test.__signature__ = _signature([fixture, *inspect.signature(body).parameters])
        body.__qualname__ = f"{body.__name__}.body"  # where pickle finds it
        return test

    return decorate


def against_eager(stages=MODES, *, world=2, inductor=(), compiler="eager", **options):
    """Make a test of a training loop: `check` it at each of `stages`, and with Inductor at `inductor`."""
    cases = [(stage, compiler) for stage in stages]
    cases += [pytest.param(stage, "inductor", marks=pytest.mark.slow) for stage in inductor]

    def decorate(loop):
        def body(stage, compiler, **arguments):
            check(stage, functools.partial(loop, **arguments), compiler=compiler, **options)

        body.__name__, body.__module__ = loop.__name__, loop.__module__
        body.__signature__ = _signature(["stage", "compiler", *list(inspect.signature(loop).parameters)[1:]])
        return pytest.mark.parametrize(("stage", "compiler"), cases)(on_ranks(world)(body))

    return decorate


def by_shapes_alone():
    """Budgets count as on a CPU. A GPU's allocator also shows cuBLAS's workspaces, which dwarf a test's model."""
    from deepcompile._features.budget import allocator

    return mock.patch.object(allocator, "read", lambda device: allocator.Reading())


def _signature(names):
    return inspect.Signature([inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in names])
