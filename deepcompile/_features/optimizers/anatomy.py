"""Looks into an optimizer: whether its class is known, what it wraps, and where it keeps its settings and counts."""

import collections
import contextlib
import inspect
import itertools
import sys
import sysconfig
import types
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from typing import Any

from torch import Tensor, nn, optim
from torch.optim import Optimizer

from ..._zero.step.optimizers import ELEMENTWISE, class_of, family_of, groups_of, tables_of
from ..capture.reading import names_in

_PER_TENSOR = optim.Adafactor, optim.Muon
_HOLD_NO_SETTINGS = Tensor | nn.Module | Optimizer | type | types.ModuleType | types.FunctionType | types.MethodType
_INSTALLED = tuple(map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))
_NEVER_FOLLOWED = "builtins", "deepcompile", "torch"

Holder = MutableMapping[Any, Any]


def known_class(optimizer: Optimizer) -> type | None:
    """Its class, if it runs torch's code or ours: that treats each tensor on its own, and edits no gradient."""
    cls = class_of(optimizer)
    return cls if cls in (*ELEMENTWISE, *_PER_TENSOR) or cls.__module__.startswith("deepcompile.") else None


def add_hook_tables(optimizer: Optimizer) -> None:
    """Adds the tables of hooks that Optimizer's own methods need, since wrappers often skip its __init__()."""
    for call, when in itertools.product(("step", "state_dict", "load_state_dict"), ("pre", "post")):
        vars(optimizer).setdefault(f"_optimizer_{call}_{when}_hooks", collections.OrderedDict())


def group_numbers(optimizer: Optimizer) -> set[tuple[int, str, str]]:
    """The numbers in its groups, each with its group and key. They are text, which is equal for NaNs too."""
    groups = enumerate(groups_of(optimizer))
    return {(n, key, repr(each)) for n, group in groups for key, each in group.items() if isinstance(each, int | float)}


def holders_of(optimizer: Optimizer) -> list[Holder]:
    """The mappings where a step may keep things: groups, attributes, variables that it names, and what those hold."""
    holders: list[Holder] = [*tables_of(optimizer), *groups_of(optimizer)]
    for each in family_of(optimizer):
        for holder in (vars(each), *variables_of(each)):
            held = (value for value in holder.values() if not isinstance(value, _HOLD_NO_SETTINGS))
            inner = (value if isinstance(value, dict) else getattr(value, "__dict__", None) for value in held)
            holders += [holder, *(value for value in inner if isinstance(value, dict))]
    return list({id(holder): holder for holder in holders}.values())


@contextlib.contextmanager
def as_one_step(optimizer: Optimizer) -> Iterator[Callable[[], None]]:
    """Makes the numbers that step() counts advance once, though it is called for each bucket or round.

    Call the yielded function before each call: it sets those numbers back. On leaving, they have their new values.
    """
    holders = [] if known_class(optimizer) else holders_of(optimizer)

    def numbers(holder: Holder) -> dict[Any, Any]:
        return {key: value for key, value in holder.items() if isinstance(value, int | float)}

    before = [(dict(holder), numbers(holder)) for holder in holders]
    changes: list[dict[Any, Any]] = [{} for _ in holders]

    def rewind() -> None:
        for holder, (old, old_numbers), changed in zip(holders, before, changes, strict=True):
            for key, value in numbers(holder).items() - old_numbers.items():
                changed[key] = value
                if key in old:
                    holder[key] = old[key]
                else:
                    del holder[key]

    yield rewind
    rewind()
    for holder, changed in zip(holders, changes, strict=True):
        for key, value in changed.items():
            holder[key] = value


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
    """Finds the variables outside it that its code names, following calls within its package and the user's code."""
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
            names = names_in(function.__code__)
            note(function.__globals__, names.variables)
            for cell in function.__closure__ or ():
                note(cell, ["cell_contents"])
            for owner in owners:
                note(owner, (name for name in names.attributes if not str(name).startswith("__")))
    return list(found.values())


def _is_followed(module: str, packages: set[str]) -> bool:
    package, file = module.partition(".")[0], getattr(sys.modules.get(module), "__file__", None)
    return package not in _NEVER_FOLLOWED and (package in packages or bool(file and not file.startswith(_INSTALLED)))
