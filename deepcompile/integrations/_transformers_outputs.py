"""Compiles blocks from whose insides transformers captures outputs, such as an MoE's router logits.

Its hooks append those to lists in a ContextVar. Dynamo can't read that, and a list that grows would take a graph for
each layer. So the graph fills new lists and returns them, and they are appended to the real ones afterwards.
"""

import inspect
import sys
from collections.abc import Callable
from typing import Any

from torch import nn

from .._torch import compat

_MODULE = "transformers.utils.output_capturing"


class CapturedOutputs:
    """Calls one block, and passes on what the hooks inside it have captured."""

    def __init__(self, block: nn.Module) -> None:
        has_own_lists = any(hasattr(each, "_can_record_outputs") for each in block.modules())  # it holds a model
        inside = [] if has_own_lists else [each for each in block.modules() if each is not block]
        self._tables = [table for each in inside for table in compat.hook_tables(each)]
        self._hook_count = 0
        self._offered: set[str] = set()  # the keys of the hooks
        # All that were ever asked for, since a checkpoint's second run needs the same graph, and nobody asks there.
        self._keys: tuple[str, ...] = ()

    def call(self, run: Callable[..., Any], method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if (count := sum(map(len, self._tables))) != self._hook_count:
            hooks = [hook for table in self._tables for hook in table.values()]
            self._hook_count, self._offered = count, set(filter(None, map(_key_of, hooks)))
        if not self._offered:
            return run(method, *args, **kwargs)
        collector = sys.modules[_MODULE]._active_collector
        wanted = collector.get() or {}
        self._keys = tuple(sorted(self._offered & {*self._keys, *wanted}))
        if "hidden_states" in self._keys:  # these hooks go by the length of the real list
            return run(method, *args, **kwargs)
        token = collector.set(None)
        try:
            result, captured = run(_capturing, collector, self._keys, method, *args, **kwargs)
        finally:
            collector.reset(None)  # after an error, what the compiled code has set
            collector.reset(token)
        for key in wanted.keys() & captured.keys():
            wanted[key] += captured[key]
        return result


def _key_of(hook: Any) -> str | None:
    """What the hook captures, if it is one of those."""
    is_capturing = inspect.isfunction(hook) and hook.__module__ == _MODULE
    return inspect.getclosurevars(hook).nonlocals.get("key") if is_capturing else None


def _capturing(collector: Any, keys: tuple[str, ...], method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    captured: dict[str, list[Any]] = {key: [] for key in keys}
    token = collector.set(captured)
    result = method(*args, **kwargs)
    collector.reset(token)
    return result, captured
