"""compile_blocks(): one graph for all repetitions of a block, and one for each part around them."""

import hashlib
import inspect
import types
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

import torch
from torch import nn

from .._base import compat, observed
from .._base.modules import unwrap
from .._graph.compilers import read_options
from .methods import Override
from .transformers_calls import BlockMasks, ModelCall, is_model, without_caches

Model = TypeVar("Model", bound=nn.Module)
_CONTAINERS = nn.ModuleList | nn.ModuleDict | nn.Sequential
_MOST_GRAPHS_IN_A_ROW = 4  # half of Dynamo's recompile limit, since new shapes take as many again


def compile_blocks(model: Model, **compile_kwargs: Any) -> Model:
    """Compiles the model in place with this backend, each repeated block once, and the head and loss.

    The keywords are torch.compile's. Without any, parts that an earlier call compiled keep their settings.
    """
    module = unwrap(model)
    if compile_kwargs.pop("backend", "deepcompile") != "deepcompile":
        raise ValueError('compile_blocks() compiles with backend="deepcompile". Leave that keyword out.')
    read_options(compile_kwargs.get("mode"), compile_kwargs.get("options"))
    torch.compile(_call, backend="deepcompile", **compile_kwargs)  # for its checks
    functions = _Functions(compile_kwargs)
    for part, name in _targets(module):
        method = getattr(part, name)
        if isinstance(getattr(method, "run", None), _Compiled):
            if not compile_kwargs:
                continue
            method = method.__wrapped__
        setattr(part, name, Override(method, _Compiled(part, name, method, functions)))
    for each in module.modules():
        if is_model(each) and not isinstance(getattr(each.forward, "run", None), ModelCall):
            each.forward = Override(each.forward, ModelCall(each))
    return model


def has_compiled_blocks(model: nn.Module) -> bool:
    return any(isinstance(getattr(each.forward, "run", None), _Compiled) for each in model.modules())


def callable_parts(model: nn.Module) -> list[nn.Module]:
    """The model, and the parts that a loop may call in its place: all but plain layers and the repeated blocks."""
    parts = [model]
    for part in parts:
        parts += () if _repeats(part) else filter(_may_be_a_block, part.children())
    return list(dict.fromkeys(parts))


def _targets(model: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    """The methods to compile, each with its module."""
    parts = list(_parts(model))
    if not _has_blocks(model):  # its children too, for callers that never run the model's own forward
        parts.append(model)
    yield from ((part, "forward") for part in dict.fromkeys(parts))
    for each in model.modules():
        # transformers keeps its losses as functions. Those for detection match boxes on the host.
        names = getattr(getattr(inspect.unwrap(type(each).forward), "__code__", None), "co_names", ())
        if "loss_function" in names and hasattr(type(each), "loss_function"):
            loss = inspect.unwrap(each.loss_function)  # type: ignore[arg-type]
            if getattr(loss, "__module__", "") == "transformers.loss.loss_utils":
                yield each, "loss_function"


def _parts(module: nn.Module) -> Iterator[nn.Module]:
    """The blocks, and whatever else beside them holds parameters or computes a loss."""
    repeats = _repeats(module)
    for child in module.children():
        if type(child).forward is nn.Module.forward or (not repeats and _has_blocks(child)):
            yield from _parts(child)
        elif isinstance(child, nn.Embedding | nn.EmbeddingBag):
            continue  # its own backward is faster than Inductor's
        elif compat.parameters(child) or type(child).__module__ == nn.CrossEntropyLoss.__module__:
            yield child


def _has_blocks(module: nn.Module) -> bool:
    return any(map(_repeats, module.modules()))


def _repeats(module: nn.Module) -> bool:
    """Whether it is a container with two blocks of one form."""
    if not isinstance(module, _CONTAINERS):
        return False
    forms = [_form(block) for block in module.children() if _may_be_a_block(block)]
    return len(set(forms)) < len(forms)


def _may_be_a_block(module: nn.Module) -> bool:
    """Whether it has parameters, and is more than one of torch's plain layers."""
    is_plain_layer = type(module).__module__.startswith("torch.nn.") and next(module.children(), None) is None
    return not is_plain_layer and bool(compat.parameters(module))


def _form(module: nn.Module) -> str:
    shapes = [
        (name, tuple(param.shape)) for name, param in module.named_parameters() if not nn.parameter.is_lazy(param)
    ]
    return f"{type(module).__name__}_{hashlib.sha256(repr(shapes).encode()).hexdigest()[:8]}"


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
    def __init__(self, module: nn.Module, name: str, method: Callable[..., Any], functions: _Functions) -> None:
        self._module, self._name, self._functions = module, f"{_form(module)}_{name}", functions
        self._chosen: dict[tuple[Any, ...], Callable[..., Any]] = {}
        self._masks = BlockMasks()
        self._follows_class = getattr(method, "__func__", None) is type(module).forward  # which may be patched later
        inside = [each for each in module.modules() if each is not module and name == "forward"]
        self._classes: list[type[nn.Module]] = list(dict.fromkeys(map(type, [module, *inside])))
        self._hooks = [table for each in inside for table in compat.hook_tables(each)]

    def __call__(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._follows_class:
            if torch.compiler.is_compiling():  # Dynamo can't bind a method
                return type(self._module).forward(self._module, *args, **kwargs)
            method = types.MethodType(type(self._module).forward, self._module)
        if torch.compiler.is_compiling() or not (arguments := without_caches(args, kwargs)):
            return method(*args, **kwargs)
        args, kwargs = self._masks.as_rehearsed(*arguments) if observed.current else arguments
        # Hooks that come and go must not use up the recompiles of the usual calls.
        hooks = sum(map(len, self._hooks)) + len(compat.global_hooks())
        # torch 2.11 has no guard against a patched class.
        code = tuple(getattr(each.forward, "__code__", None) for each in self._classes)
        mode = self._module.training, torch.is_grad_enabled(), hooks, self._functions.number_of(code)
        # A checkpoint's second run needs the graph of its first, though a later one may accept the same arguments.
        compat.try_latest_graph_first(False)
        undo = compat.allow_side_effects_in_checkpoints()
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
