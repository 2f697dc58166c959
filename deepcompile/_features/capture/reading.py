"""Finds the names that a captured function's code reads, in the bytecode of all that is found or was seen to run."""

import dis
import functools
import inspect
import re
import sys
import traceback
import weakref
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

import torch

# Packages whose code isn't watched. Their counters, caches and unused branches would make every call look new.
_TRUSTED = {"torch", "deepcompile", "transformers", "accelerate", "peft", "triton", "numpy", *sys.builtin_module_names}
_IMPLIED = "forward", "backward", "__call__", "__getattr__", "__getitem__", "__iter__", "__enter__", "__wrapped__"
_LOOKUPS = {"getattr", "hasattr", "vars", "asdict", "astuple"}  # these read the attributes of their first argument
_READ_ANYTHING = {"__dict__", "attrgetter", "globals", "eval"}
_FIRST_ARGUMENT = re.compile(r"(LOAD_\w+ (?:LOAD_ATTR )*)(LOAD_CONST (?:LOAD_\w+ )?(?:PRE)?CALL)?")
# Built-in functions whose results no fact foretells.
_UNFORESEEABLE = re.compile(r"(time|perf_counter|monotonic|process_time)(_ns)?|now|utcnow|today|urandom|open")
_PACKAGES = f"{Path(torch.__file__).parent}/", f"{Path(__file__).parents[2]}/"
_PYTHON = f"{Path(traceback.__file__).parent}/"

Place = tuple[str, int, str]


class Names(NamedTuple):
    """What some code mentions, with its inner functions."""

    variables: set[str]
    attributes: set[str]
    imports: set[str]
    read: set[str]  # not only called, or added to as in `calls += 1`
    inspected: set[Any]  # whose attributes it reads by computed names. "self" stands for all its arguments
    functions: set[Place]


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


class NamesRead:
    """Collects all names that the code may read. An attribute's name counts on whichever object has it."""

    def __init__(self, function: Any) -> None:
        self._root = getattr(function, "__code__", None) if not hasattr(function, "__wrapped__") else None
        self.attributes, self.read = set(_IMPLIED), set[str]()
        self.methods = set(_IMPLIED)  # names of those that may run unseen, because Dynamo has inlined them
        self.inspected: set[Any] = set()  # names, and the classes and Python modules that were found under them
        self.functions: set[Place] = set()  # that have been added
        self.packages: set[str] = set()  # that define a module, so that they may run unseen even if they are installed
        self.by_class: defaultdict[str, set[str]] = defaultdict(set)  # what a library's methods name, if they ran
        self.ran: defaultdict[Place, set[CodeType]] = defaultdict(set)
        self._runs = 0

    @property
    def size(self) -> int:
        """Grows with each name that is added. None is ever removed."""
        return self._runs + sum(map(len, (self.attributes, self.read, self.methods, self.inspected, self.packages)))

    def note_run(self, code: CodeType, package: str) -> bool:
        """Notes code that ran, and returns whether it is watched. If not, its names count only for its own class."""
        if is_watched(package) or code is self._root:
            self._runs += code not in self.ran[place_of(code)]
            self.ran[place_of(code)].add(code)
            return True
        if package not in ("deepcompile", "logging") and class_of(code):
            self._runs += not names_in(code).attributes <= self.by_class[class_of(code)]
            self.by_class[class_of(code)] |= names_in(code).attributes
        return False

    def inspects(self, kind: type) -> bool:
        """Whether some code may read any attribute of such an object."""
        is_ours = str(kind.__module__).startswith("deepcompile.")
        return not is_ours and not self.inspected.isdisjoint([kind, *(base.__qualname__ for base in kind.__mro__)])

    def named_by(self, kind: type) -> set[str]:
        return set[str]().union(*(self.by_class.get(base.__qualname__, ()) for base in kind.__mro__))

    def may_run(self, name: str, method: FunctionType) -> bool:
        """Whether a method ran or may run unseen. Its name isn't enough: `optimizer.step()` names every step()."""
        return name in self.methods or place_of(method.__code__) in self.ran

    def add(self, function: FunctionType) -> Names | None:
        """Counts the function's names, if it ran or may have run unseen."""
        code, package = function.__code__, package_of(function.__globals__)
        is_own = is_watched(package) and ("-packages/" not in code.co_filename or package in self.packages)
        if not self.ran or not (is_own or place_of(code) in self.ran):
            return None
        names, ran_plainly = names_in(code), self.ran.get(place_of(code)) == {code} and code.co_name != "forward"
        self.attributes |= names.attributes
        self.read |= names.read
        self.methods |= names.read if ran_plainly else names.attributes
        self.inspected |= {class_of(code) if name == "self" else name for name in names.inspected}
        self.functions |= names.functions
        return names


def place_of(code: CodeType) -> Place:
    """Identifies code by where it is defined, which is the same for the code that Dynamo makes of it."""
    return code.co_filename, code.co_firstlineno, code.co_name


def class_of(code: CodeType) -> str:
    return code.co_qualname.rpartition(".")[0]


def package_of(globals_: dict[str, Any]) -> str:
    return str(globals_.get("__name__")).partition(".")[0]


@functools.cache
def is_watched(module: str) -> bool:
    package = module.partition(".")[0]
    file = getattr(sys.modules.get(package), "__file__", None) or "<built-in>"
    return package not in _TRUSTED and not (package in sys.stdlib_module_names and is_library(file))


@functools.cache
def names_in(code: CodeType) -> Names:
    names, steps = Names(set(), set(), set(), set(), set(), {place_of(code)}), list(dis.get_instructions(code))
    starts = [(each.positions.lineno, each.positions.col_offset) if each.positions else (0, None) for each in steps]
    counting = {start for start, each in zip(starts, steps, strict=True) if each.argrepr.endswith(("+=", "append"))}
    for index, each in enumerate(steps):
        name = each.argval
        if each.opname == "IMPORT_NAME":
            names.imports.update((name, name.partition(".")[0]))
        elif each.opcode in dis.hasname or "DEREF" in each.opname:
            is_attribute = each.opname.endswith(("ATTR", "METHOD", "IMPORT_FROM"))
            (names.attributes if is_attribute else names.variables).add(name)
            is_called = each.opname == "LOAD_METHOD" or "NULL|self" in each.argrepr
            if not is_called and (starts[index] not in counting or starts[index][1] is None):
                names.read.add(name)
            if name in _LOOKUPS:
                found = _FIRST_ARGUMENT.match(" ".join(later.opname for later in steps[index + 1 : index + 12]))
                last = steps[index + len(found[1].split())] if found else None
                if last and found and found[2]:
                    constant = steps[index + len(found[1].split()) + 1].argval
                    names.attributes.add(constant)
                    names.read.add(constant)
                else:
                    is_local = not last or "FAST" in last.opname or last.argval in code.co_cellvars
                    names.inspected.add(last.argval if last and not is_local else "self")
    for inner in map(names_in, filter(inspect.iscode, code.co_consts)):
        for field in Names._fields:
            getattr(names, field).update(getattr(inner, field))
    names.attributes.discard("__init__")  # one super().__init__() would bring in every constructor
    if "self" in names.inspected or _READ_ANYTHING & (names.variables | names.attributes):
        names.inspected.update(names.variables, names.attributes, ["self"])
    return names


def place_in(frames: Iterable[traceback.FrameSummary]) -> str:
    """The innermost line that is neither torch's, this package's nor Python's."""
    own = [frame for frame in frames if not is_library(frame.filename) and frame.name != "__torch_dispatch__"]
    return f"{own[-1].filename}:{own[-1].lineno} ({own[-1].line})" if own else "an unknown line"


def is_library(file: str) -> bool:
    is_python = file.startswith(_PYTHON) and "-packages/" not in file
    return is_python or file.startswith((*_PACKAGES, "<")) or "torchinductor" in file
