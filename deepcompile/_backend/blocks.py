"""compile_blocks(): one graph for all repetitions of a block, and one for each part around them."""

import inspect
import types
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import nn

from .._hooks import BlockAdapter
from .._torch import compat
from .._zero.blocks import form_of, parts_to_compile
from .._zero.loop import Override
from .compilers import read_options

_MOST_GRAPHS_IN_A_ROW = 4  # half of Dynamo's recompile limit, since new shapes take as many again


def compile_blocks(model: nn.Module, compile_kwargs: dict[str, Any], adapter: BlockAdapter) -> None:
    """Puts a compiled method in front of each part's own."""
    if compile_kwargs.pop("backend", "deepcompile") != "deepcompile":
        raise ValueError('compile_blocks() compiles with backend="deepcompile". Leave that keyword out.')
    read_options(compile_kwargs.get("mode"), compile_kwargs.get("options"))
    torch.compile(_call, backend="deepcompile", **compile_kwargs)  # for its checks
    functions = _Functions(compile_kwargs)
    for part, name in [*((part, "forward") for part in parts_to_compile(model)), *adapter.other_methods(model)]:
        method = getattr(part, name)
        if isinstance(getattr(method, "run", None), _Compiled):
            if not compile_kwargs:
                continue
            method = method.__wrapped__
        setattr(part, name, Override(method, _Compiled(part, name, method, functions, adapter)))
    adapter.install(model)


def has_compiled_blocks(model: nn.Module) -> bool:
    return any(map(compiled_forward, model.modules()))


def compiled_forward(module: nn.Module) -> "_Compiled | None":
    """What compile_blocks() has put before the module's forward, even if other wrappers have come since."""
    forward = inspect.unwrap(module.forward, stop=lambda each: isinstance(getattr(each, "run", None), _Compiled))
    return run if isinstance(run := getattr(forward, "run", None), _Compiled) else None


def _call(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return method(*args, **kwargs)


class _Functions:
    """Compiled copies of `_call`. Dynamo counts recompiles and changes of shape by code, so each key gets its own.

    Where block after block needs another graph, as for a rate of stochastic depth, the rest get a copy each.
    Sharing one would end at the recompile limit, and leave them eager.
    """

    def __init__(self, compile_kwargs: dict[str, Any]) -> None:
        self._compile_kwargs = compile_kwargs
        self._copies: dict[str, Callable[..., Any]] = {}
        self._graphs_in_a_row: Counter[str] = Counter()
        self._numbers: dict[Hashable, int] = {}
        self.breaks: dict[Callable[..., Any], list[Any]] = {}  # Dynamo's, by copy, for explain()

    def number_of(self, code: Hashable) -> int:
        return self._numbers.setdefault(code, len(self._numbers))

    def for_next_block(self, key: str) -> Callable[..., Any]:
        if self._graphs_in_a_row[key] >= _MOST_GRAPHS_IN_A_ROW:
            key = f"{key}_{len(self._copies)}"
        if key not in self._copies:
            function = types.FunctionType(_call.__code__.replace(co_name=key), globals())
            self._copies[key] = torch.compile(function, backend="deepcompile", **self._compile_kwargs)
        return self._copies[key]

    def note_first_call(self, key: str, has_compiled: bool) -> None:
        self._graphs_in_a_row[key] = self._graphs_in_a_row[key] + 1 if has_compiled else 0


class _Compiled:
    """Runs one method of one module, through the compiled function that suits its mode."""

    def __init__(
        self, module: nn.Module, name: str, method: Callable[..., Any], functions: _Functions, adapter: BlockAdapter
    ) -> None:
        self._module, self._name, self._functions = module, f"{form_of(module)}_{name}", functions
        self._chosen: dict[tuple[Any, ...], Callable[..., Any]] = {}
        self._adapter = adapter
        self._follows_class = getattr(method, "__func__", None) is type(module).forward  # which may be patched later
        inside = [each for each in module.modules() if each is not module and name == "forward"]
        self._classes: list[type[nn.Module]] = list(dict.fromkeys(map(type, [module, *inside])))
        self._hooks = [table for each in inside for table in compat.hook_tables(each)]

    def __call__(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._follows_class:
            if torch.compiler.is_compiling():  # Dynamo can't bind a method
                return type(self._module).forward(self._module, *args, **kwargs)
            method = types.MethodType(type(self._module).forward, self._module)
        if torch.compiler.is_compiling():
            return method(*args, **kwargs)
        return self._adapter.call(self._module, self._run, method, args, kwargs)

    def _run(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # Hooks that come and go must not use up the recompiles of the usual calls.
        hooks = sum(map(len, self._hooks)) + len(compat.global_hooks())
        # torch 2.11 has no guard against a patched class.
        code = tuple(getattr(each.forward, "__code__", None) for each in self._classes)
        mode = self._module.training, torch.is_grad_enabled(), hooks, self._functions.number_of(code)
        # A checkpoint's second run needs the graph of its first, though a later one may accept the same arguments.
        compat.try_latest_graph_first(False)
        undo, breaks = compat.allow_side_effects_in_checkpoints(), len(compat.graph_breaks)
        try:
            if function := self._chosen.get(mode):
                return function(method, *args, **kwargs)
            key, graphs = "_".join(map(str, (self._name, *mode))), compat.count_graphs()
            function = self._chosen[mode] = self._functions.for_next_block(key)
            result = function(method, *args, **kwargs)
            self._functions.note_first_call(key, compat.count_graphs() != graphs)
            return result
        finally:
            undo()
            compat.try_latest_graph_first(True)
            if new := compat.graph_breaks[breaks:]:
                self._functions.breaks.setdefault(self._chosen[mode], []).extend(new)

    def functions(self) -> dict[Callable[..., Any], list[Any]]:
        """The compiled functions that it has used, each with its graph breaks."""
        return {each: self._functions.breaks.get(each, []) for each in self._chosen.values()}
