"""Finds the variables outside an object that its code names: globals, closures, attributes of classes and modules."""

import dis
import functools
import inspect
import sys
import sysconfig
import types
from collections.abc import Iterable, Iterator, MutableMapping
from typing import Any

_INSTALLED = tuple(map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))
_NEVER_FOLLOWED = "builtins", "deepcompile", "torch"


class Variables(MutableMapping[str, Any]):
    """A view of the named variables of a module's dictionary, a class or a closure's cell."""

    def __init__(self, owner: Any) -> None:
        self._owner, self.names = owner, set[str]()

    def _all(self) -> Any:
        if isinstance(self._owner, types.CellType):
            return {} if self._owner == types.CellType() else {"cell_contents": self._owner.cell_contents}
        return self._owner if isinstance(self._owner, dict) else vars(self._owner)

    def __getitem__(self, name: str) -> Any:
        return self._all()[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self._owner.update({name: value}) if isinstance(self._owner, dict) else setattr(self._owner, name, value)

    def __delitem__(self, name: str) -> None:
        self._owner.pop(name) if isinstance(self._owner, dict) else delattr(self._owner, name)

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(filter(self._all().__contains__, self.names)))

    def __len__(self) -> int:
        return sum(1 for _ in self)


def variables_of(instance: object) -> list[Variables]:
    """Finds what its methods and functions name. It follows their calls within its package and the user's code."""
    packages = {each.__module__.partition(".")[0] for each in type(instance).__mro__}
    owners: list[Any] = [each for each in type(instance).__mro__ if _is_followed(each.__module__, packages)]
    reached = [*vars(instance).values(), *(value for owner in owners for value in vars(owner).values())]
    found: dict[int, Variables] = {}
    seen: set[int] = set()

    def note(owner: Any, names: Iterable[str]) -> None:
        variables = found.setdefault(id(owner), Variables(owner))
        variables.names.update(names)
        for value in variables.values():
            if id(value) not in seen:
                seen.add(id(value))
                reached.append(value)
                if isinstance(value, type) and _is_followed(value.__module__, packages):
                    owners.append(value)
                elif isinstance(value, types.ModuleType) and _is_followed(value.__name__, packages):
                    owners.append(vars(value))

    for value in reached:
        function = value.__func__ if isinstance(value, types.MethodType | classmethod | staticmethod) else value
        function = inspect.unwrap(function) if inspect.isfunction(function) else None
        if inspect.isfunction(function) and _is_followed(str(function.__module__), packages):
            global_names, attributes = _names_in(function.__code__)
            note(function.__globals__, global_names)
            for cell in function.__closure__ or ():
                note(cell, ["cell_contents"])
            for owner in owners:
                note(owner, attributes)
    return list(found.values())


def _is_followed(module: str, packages: set[str]) -> bool:
    package, file = module.partition(".")[0], getattr(sys.modules.get(module), "__file__", None)
    return package not in _NEVER_FOLLOWED and (package in packages or bool(file and not file.startswith(_INSTALLED)))


@functools.lru_cache(maxsize=1024)
def _names_in(code: types.CodeType) -> tuple[set[str], set[str]]:
    """The names of the globals, and of the attributes, that the code uses."""
    codes = [code]
    for each in codes:
        codes += filter(inspect.iscode, each.co_consts)
    steps = [step for each in codes for step in dis.get_instructions(each) if step.opcode in dis.hasname]
    attributes = {step.argval for step in steps if step.opname.endswith(("_ATTR", "_METHOD"))}
    global_names = {step.argval for step in steps if step.opname.endswith("_GLOBAL")}
    return global_names, {name for name in attributes if not name.startswith("__")}
