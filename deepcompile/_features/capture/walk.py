"""One walk over what some code can reach. It leaves facts, and flat lists of places that are quick to check again."""

import array
import contextvars
import functools
import gc
import inspect
import itertools
import re
import sys
import threading
import weakref
from collections import Counter, OrderedDict, deque
from collections.abc import Hashable
from types import BuiltinMethodType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import numpy
from torch import Tensor, nn
from torch.optim import Optimizer

from ..._torch import compat, extras, ops
from .facts import PLAIN, Arrays, Facts
from .reading import NamesRead, is_watched

_MOST_ITEMS = 100_000  # in all containers together, and a hundred more for each module
_CONTAINERS = list, tuple, set, frozenset, deque, dict, MappingProxyType
_KEYS: type = type({}.keys())
_ARRAYS = Tensor, numpy.ndarray, bytearray, array.array, memoryview
_MODULE_INTERNALS = vars(nn.Module()).keys() - {"training"}
# Their code is not watched and may run compiled, so it may read any attribute of their objects.
_LIBRARY_CLASSES = re.compile(r"(torch\.nn|transformers(?!\.train)|peft|collections|enum)\b")
_PARTS: dict[type, tuple[str, ...]] = {  # attributes that take effect though no code names them
    functools.partial: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    Tensor: extras.TENSOR_HOOKS,
    Optimizer: extras.STEP_HOOKS,
}


class Walk:
    """Opens all of a container, and of any other object the attributes that the code may read."""

    def __init__(self, roots: list[tuple[str, Any]], reading: NamesRead, opens_modules: bool) -> None:
        self.facts = Facts()
        self.arrays = Arrays()
        self.objects: dict[str, Any] = {}
        self.counters: dict[str, Hashable] = {}  # numbers and logs that the code at most adds to, which are no facts
        self.unopened_modules: list[nn.Module] = []
        self.too_large: str | None = None
        self._roots, self._reading, self._size = [value for _, value in roots], reading, reading.size
        self._opens_modules, self._items_left = opens_modules, _MOST_ITEMS
        self._places: list[Any] = []  # see csrc/compile/features/places.h for these three
        self._tables: list[Any] = []
        self._held: list[Any] = []
        self._repeats = Counter[str]()
        self._seen: dict[Hashable, Hashable] = {}
        self._pending: list[tuple[str, str, Any, bool]] = []
        for label, value in roots:
            self._add(label, "", value)
        for each in self._pending:
            self._open(*each)
        self._checker = ops.load().PlaceChecker(self._places, self._tables)

    def is_current(self, roots: list[tuple[str, Any]]) -> bool:
        is_same = [id(value) for _, value in roots] == list(map(id, self._roots))
        return is_same and self._size == self._reading.size and self._checker.holds_same(self._places, self._held)

    def _get(self, *call: Any) -> Any:
        """Calls a getter with its arguments, and has each check call it again."""
        try:
            value = call[0](*call[1:])
        except Exception:  # nothing is assigned there
            value = None
        self._places.append(call)
        self._tables.append(_dict_behind(call[0]))
        self._held += value, call
        return value

    def _watch(self, collection: Any) -> None:
        """Has each check compare the items."""
        if type(collection) is not tuple:
            self._places.append(collection)
            self._tables.append(collection if isinstance(collection, dict) else _dict_behind(collection))
            self._held += itertools.chain(*dict.items(collection)) if isinstance(collection, dict) else collection
            self._held.append(collection)

    def _note(self, label: str, fact: Any) -> str:
        if label in self.facts:
            self._repeats[label] += 1
            label = f"{label} ({self._repeats[label]})"
        self.facts[label] = fact
        return label

    def _add(self, path: str, where: str, value: Any, is_inspected: bool = False) -> None:
        """Notes what is at a path such as `config.loss.weight`, and queues it to be opened."""
        kind, key = type(value), (id(value), is_inspected)
        if kind in PLAIN or issubclass(kind, numpy.generic):
            self._note(path + where, self.facts.of(value))
        elif key in self._seen:
            self._note(path + where, self._seen[key])
        else:
            is_by_content = issubclass(kind, (*_CONTAINERS, *_ARRAYS, MethodType))
            label = self._note(path + where, kind if is_by_content else self.facts.of_identity(value))
            self._seen[key] = label if is_by_content else id(value)
            (self.arrays if issubclass(kind, _ARRAYS) else self.objects)[label] = value
            self._pending.append((path, where, value, is_inspected))

    def _add_named(self, path: str, where: str, name: str, value: Any, is_read: bool = False) -> None:
        if not is_read and name not in self._reading.read and type(value) in (int, list, dict):
            items = [value] if type(value) is int else value.values() if type(value) is dict else value
            if set(map(type, items)) <= PLAIN:
                self.counters[path + where] = tuple(items)
                self._watch(items)
                return
        self._add(path, where, value, name in self._reading.inspected)

    def _open(self, path: str, where: str, value: Any, is_inspected: bool) -> None:
        kind = type(value)
        if issubclass(kind, _CONTAINERS):
            self._open_container(path, where, value, is_inspected)
        elif kind is FunctionType:
            self._open_function(value)
        elif kind in (MethodType, BuiltinMethodType):
            self._add(path, where, getattr(value, "__func__", None))
            self._add(type(value.__self__).__name__, where, value.__self__)
        elif issubclass(kind, weakref.ref | contextvars.ContextVar):
            self._add(path, where, self._get(getattr(value, "get", value)), is_inspected)
        if issubclass(kind, ModuleType | type):
            self._open_namespace(path, where, value, is_inspected)
        elif kind not in _CONTAINERS:
            self._open_object(path, where, value, is_inspected)

    def _open_container(self, path: str, where: str, container: Any, is_inspected: bool) -> None:
        if len(container) > self._items_left:
            self._get(lambda room: len(container) > room, self._items_left)
            self.too_large = path + where
            return
        self._items_left -= len(container)
        is_mapping = isinstance(container, dict | MappingProxyType)
        keys, values = (list(container), list(container.values())) if is_mapping else ([], list(container))
        has_views = is_mapping and (isinstance(container, OrderedDict) or not isinstance(container, dict))
        for each in (container.keys(), container.values()) if has_views else (container,):
            self._watch(each)
        if set(kinds := tuple(map(type, keys + values))) <= PLAIN:
            self._note(f"an item of {path}{where}", (*keys, *values, kinds))
            return
        for key in keys:
            self._add(f"a key of {path}", where, key)
        for key, value in zip(keys or range(len(values)), values, strict=False):
            self._add(f"{path}[{repr(key) if type(key) in PLAIN else '...'}]", where, value, is_inspected)

    def _open_function(self, function: FunctionType) -> None:
        if not (names := self._reading.add(function)):
            return
        where, globals_, get = f" in {function.__code__.co_name}()", function.__globals__, self._get
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        for name in ("__code__", "__defaults__", "__kwdefaults__"):
            self._add(name, where, get(getattr, function, name), "self" in names.inspected)
        for name in sorted(globals_ if "globals" in names.variables else names.variables):
            place = id(cells.get(name, globals_)), name
            if place not in self._seen and not name.startswith("__"):  # Dynamo adds such names
                self._seen[place] = name
                value = get(getattr, cells[name], "cell_contents") if name in cells else get(globals_.get, name)
                self._add_named(name, where, name, value, "globals" in names.variables)
                if type(value) is type:
                    self._add(f"{name}.__init__", where, vars(value).get("__init__"))
        parents = itertools.accumulate(str(globals_.get("__name__")).split("."), "{}.{}".format)
        for parent, name in itertools.product(["", *parents], sorted(names.imports)):  # an import may be relative
            self._add(name, where, get(sys.modules.get, f"{parent}.{name}".strip(".")))

    def _open_namespace(self, path: str, where: str, namespace: Any, is_inspected: bool) -> None:
        """Opens a class or a Python module: a library's only to find its functions, which may be replaced."""
        reading, table, is_class = self._reading, vars(namespace), isinstance(namespace, type)
        is_library = not is_watched(str(namespace.__module__ if is_class else table.get("__name__")))
        is_whole = not is_library and (is_inspected or namespace in reading.inspected)
        theirs = reading.named_by(namespace) if is_class else set()
        for base in namespace.__mro__[1:-1] if is_class else ():
            self._add(base.__name__, "", base)
        self._watch(table.keys())
        for name in list(table):
            if name in reading.attributes or name in theirs or (is_whole and not name.startswith("__")):
                value = self._get(table.get, name)
                is_idle = is_class and type(value) is FunctionType and not is_whole and not reading.may_run(name, value)
                if is_idle or (is_library and not issubclass(type(value), ModuleType | type | FunctionType)):
                    self._note(f"{path}.{name}{where}", self.facts.of(value))
                else:
                    self._add_named(f"{path}.{name}", where, name, value, is_whole)

    def _open_object(self, path: str, where: str, value: Any, is_inspected: bool) -> None:
        reading = self._reading
        kind: Any = type(value)
        is_closed = issubclass(kind, Tensor | Optimizer | FunctionType)  # their own methods don't count
        if is_inspected:
            reading.inspected.add(kind)
        if issubclass(kind, nn.Module) and not self._opens_modules:
            return self.unopened_modules.append(value)
        is_inspected = reading.inspects(kind) and not is_closed
        is_whole = is_inspected or _has_library_code(kind)
        if not issubclass(kind, Tensor | FunctionType):
            self._note(f"the class of {path}{where}", self.facts.of_identity(self._get(type, value)))
            if (id(kind), False) not in self._seen:
                self._add(kind.__name__, "", kind)
        if issubclass(kind, nn.Module):
            return self._open_module(path, value, is_whole)
        parts = [name for base in kind.__mro__ for name in _PARTS.get(base, ())]
        getters = dict.fromkeys([*parts, *_slots_of(kind)], (getattr, value))
        theirs = {*parts, *(() if is_closed else reading.named_by(kind))}
        if kind.__dictoffset__ or issubclass(kind, threading.local):
            table = vars(value) if is_closed else self._get(vars, value) or vars(value)
            self._watch(table.keys())
            getters |= dict.fromkeys(table, (table.get,))
        for name, getter in getters.items():
            if issubclass(kind, Optimizer) and name in ("param_groups", "state"):
                continue  # Workload.situation() knows which of these a replay follows
            if is_inspected and hasattr(kind, "__dataclass_fields__"):  # asdict() goes on into its fields
                self._add(f"{path}.{name}", where, self._get(*getter, name), True)
            elif name in reading.attributes or name in theirs or is_whole:
                self._add_named(f"{path}.{name}", where, name, self._get(*getter, name), is_whole or name in theirs)

    def _open_module(self, path: str, module: nn.Module, is_whole: bool) -> None:
        """Watches all of a module's attributes and hooks, and opens those that some code may read."""
        self._items_left += 100
        self._reading.packages.update(base.__module__.partition(".")[0] for base in type(module).__mro__)
        members, hooks = extras.member_tables(module), compat.hook_tables(module)
        for table in (vars(module), *members, *hooks):
            self._watch(table)
        for hook in itertools.chain(*(table.values() for table in hooks)):
            self._add(f"a hook of {path}", "", hook)
        for table in (*members, vars(module)):
            for name, value in table.items():
                if name in _MODULE_INTERNALS:
                    continue
                if is_whole or table is not vars(module) or name in self._reading.attributes or type(value) is Tensor:
                    self._add(f"{path}.{name}", "", value, name in self._reading.inspected)
                else:
                    self._note(f"{path}.{name}", self.facts.of(value))


def _dict_behind(reader: Any) -> Any:
    """The plain dict whose get() or keys() this is, also through a class's proxy. Only an edit changes its answer."""
    is_get = type(reader) is BuiltinMethodType and reader.__name__ == "get"
    table = reader.__self__ if is_get else gc.get_referents(reader)[0] if type(reader) is _KEYS else None
    table = gc.get_referents(table)[0] if type(table) is MappingProxyType else table
    return table if type(table) is dict else None


@functools.cache
def _has_library_code(kind: type) -> bool:
    homes = [str(base.__module__) for base in kind.__mro__ if base is not nn.Module]
    return not issubclass(kind, Tensor) and any(map(_LIBRARY_CLASSES.match, homes))


@functools.cache
def _slots_of(kind: type) -> list[str]:
    """The attributes that may live outside `__dict__`."""
    tables = [vars(base) for base in kind.__mro__ if "__slots__" in vars(base)]
    return [name for table in tables for name, each in table.items() if inspect.ismemberdescriptor(each)]
