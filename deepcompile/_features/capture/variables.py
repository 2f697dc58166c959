"""Watches the variables that a captured function's code can reach, from call to call."""

import gc
import re
import sys
import traceback
import weakref
from collections.abc import Iterator
from types import CellType, CodeType, FrameType, FunctionType
from typing import Any

from torch import nn

from ..._torch import compat
from .facts import TOO_LARGE, Facts
from .obstacle import is_library, place_in
from .reading import NamesRead, is_watched, names_in, package_of, place_of
from .walk import Walk

# Built-in functions whose results no fact foretells.
_UNFORESEEABLE = re.compile(r"(time|perf_counter|monotonic|process_time)(_ns)?|now|utcnow|today|urandom|open")


class TracedCode:
    """The Python code that one run was seen to call."""

    def __init__(self) -> None:
        self.globals: dict[CodeType, dict[str, Any]] = {}
        self.selves: weakref.WeakValueDictionary[tuple[CodeType, int], Any] = weakref.WeakValueDictionary()
        self.inspected: set[type] = set()
        self.unforeseeable: str | None = None

    def note(self, frame: FrameType, event: str, builtin: Any) -> None:
        """Takes a profiler's event."""
        code, package = frame.f_code, package_of(frame.f_globals)
        if package not in sys.modules and is_library(code.co_filename):
            return  # generated, as Dynamo's guards are
        if event == "c_call" and is_watched(package) and _UNFORESEEABLE.fullmatch(builtin.__name__):
            self.unforeseeable = f"{builtin.__name__}() at {place_in(traceback.extract_stack(frame))}"
        if event == "call":
            self.globals[code] = frame.f_globals
        if event == "call" and is_watched(package):
            if type(owner := frame.f_locals.get("self")).__weakrefoffset__:
                self.selves[code, id(owner)] = owner
            if "self" in names_in(code).inspected:
                self.inspected.update(map(type, frame.f_locals.values()))


class Variables:
    """Walks arguments, variables and modules apart, so that a new argument costs no walk through a large model."""

    def __init__(self, function: Any) -> None:
        self.reading = NamesRead(function)
        self._roots = [("the function", function), ("the global hooks", compat.global_hook_tables())]
        self._walks: dict[str, Walk] = {}

    def update(self, arguments: list[Any], used: list[Any]) -> None:
        """Repeats each walk that is out of date. `used` are the models and optimizers that the function has used."""
        self._last_update, size = (arguments, used), None
        while size != self.reading.size:  # code that a walk finds may name more of what it has passed
            size = self.reading.size
            found = used + self._walk(
                "arguments", [(f"the {type(each).__name__} argument", each) for each in arguments]
            )
            found += self._walk("variables", self._roots + _by_type(used))
            self._walk("modules", _by_type([each for each in found if issubclass(type(each), nn.Module)]))

    def _walk(self, name: str, roots: list[tuple[str, Any]]) -> list[nn.Module]:
        if not (old := self._walks.get(name)) or not old.is_current(roots):
            self._walks[name] = new = Walk(roots, self.reading, opens_modules=name == "modules")
            if old and old.facts == new.facts:
                new.facts = old.facts  # which compares at once with those of the recordings
        return self._walks[name].unopened_modules

    def add_facts(self, facts: Facts) -> str | None:
        """Adds the facts of all walks. Returns the name of anything that is too large to watch."""
        too_large = None
        for name, walk in self._walks.items():
            tensors, arrays = walk.arrays.facts()
            facts.update({name: walk.facts, f"the tensors in {name}": tensors, f"the arrays in {name}": arrays})
            too_large = next((label for label in arrays if arrays[label] is TOO_LARGE), walk.too_large or too_large)
        return too_large

    def all(self, part: str) -> Iterator[tuple[str, Any]]:
        """The arrays, objects or counters of all walks, each under its name."""
        return (each for walk in self._walks.values() for each in getattr(walk, part).items())

    def learn(self, calls: TracedCode) -> bool:
        """Takes in the code that ran, and tells whether any is new. What no walk leads to becomes a root."""
        reading, size = self.reading, self.reading.size
        reading.inspected |= calls.inspected
        watched = [code for code, globals_ in calls.globals.items() if reading.note_run(code, package_of(globals_))]
        self.update(*self._last_update)
        unreached = [code for code in watched if place_of(code) not in reading.functions]
        # A frame doesn't tell its function, and only that leads to the closure.
        closures = [code for code in unreached if code.co_freevars]
        found = [each for each in (gc.get_referrers(*closures) if closures else ()) if type(each) is FunctionType]
        for code in unreached:
            cells = tuple(CellType() for _ in code.co_freevars)
            found.append(FunctionType(code, calls.globals[code], closure=cells))
        self._roots += _by_type(found + [each for (code, _), each in calls.selves.items() if code in unreached])
        return size != reading.size


def _by_type(values: list[Any]) -> list[tuple[str, Any]]:
    return [(type(each).__name__, each) for each in {id(each): each for each in values}.values()]
