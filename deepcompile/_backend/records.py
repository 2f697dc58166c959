"""What tells a compiled graph from others in torch's caches, and what explain() knows of it.

A cache hit skips the passes, so a record is kept on disk beside Inductor's cache. A graph whose record is lost is
traced again.
"""

import contextlib
import functools
import hashlib
import json
import re
import secrets
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.fx import GraphModule
from torch.utils.weak import WeakIdKeyDictionary

from .._torch import compat
from .._zero.registry import state_of
from .passes.graphs import base_of, nbytes


@dataclass(eq=False)
class GraphRecord:
    key: str
    graph_break: str | None = None  # why Dynamo ended the graph early, and where
    params: Any = field(default_factory=WeakIdKeyDictionary)  # parameters that the graph has run on, not all
    listings: dict[str, dict[str, str]] = field(default_factory=dict)  # by kind of graph, then by pass
    notes: dict[str, Any] = field(default_factory=dict)  # whatever else must outlast a cache hit, as JSON
    is_variant: bool = False

    @classmethod
    def of(cls, graph: GraphModule, inputs: list[Any], *settings: object) -> Self:
        """A new record of Dynamo's graph. `settings` are all else that shapes the rewritten graphs."""
        examples = [node.meta.get("example_value") for node in graph.graph.find_nodes(op="placeholder")]
        shapes = [getattr(example, "shape", None) for example in examples]
        kinds = [(each.dtype, each.device, each.requires_grad) for each in inputs if isinstance(each, Tensor)]
        autocast = [torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda")]
        code = [each.code for each in graph.modules() if isinstance(each, GraphModule)]  # with nested graphs'
        facts = repr((code, shapes, kinds, torch.is_grad_enabled(), autocast, settings, torch.__version__))
        record = cls(facts, _graph_break(graph))
        record.params.update({each: True for each in inputs if isinstance(each, nn.Parameter)})
        _live[record] = None
        return record

    def variant(self) -> Self:
        """A record for the same graph, compiled in another way."""
        record = type(self)(self.key, self.graph_break, self.params, is_variant=True)
        _live[record] = None
        return record

    def _path(self) -> Path:
        return Path(compat.cache_dir(), "deepcompile", f"{hashlib.sha256(self.key.encode()).hexdigest()[:32]}.json")

    def add(self, kind: str, module: GraphModule, listings: dict[str, str]) -> None:
        """Notes a rewritten graph, and saves the record."""
        self.listings[kind] = listings
        if kind != "backward":
            results = set(map(base_of, module.graph.output_node().all_input_nodes))
            self.notes["saved bytes"] = sum(nbytes(node) for node in results if node.op != "placeholder")
        path = self._path()
        temporary = path.with_suffix(f".{secrets.token_hex(8)}")  # nodes that share the cache may share a process id
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            temporary.write_text(json.dumps([self.listings, self.notes]))
            temporary.replace(path)

    def restore(self) -> bool:
        """Reads the saved record, and tells whether a whole one was found."""
        try:
            self.listings, self.notes = map(dict, json.loads(self._path().read_text()))
        except (OSError, ValueError, TypeError):
            return False
        return True


_live: weakref.WeakKeyDictionary[GraphRecord, None] = weakref.WeakKeyDictionary()


def records_of(params: Iterable[object]) -> list[GraphRecord]:
    """The graphs that have run on any of these parameters, in the order of their compilation."""
    params = list(params)
    return [record for record in _live if any(param in record.params for param in params)]


def _graph_break(graph: GraphModule) -> str | None:
    reason = getattr(graph, "compile_subgraph_reason", None)
    if reason is None or not reason.graph_break:
        return None
    place = f" at {reason.user_stack[-1].filename}:{reason.user_stack[-1].lineno}" if reason.user_stack else ""
    return reason.reason.strip().splitlines()[0] + place


def any_compiled() -> bool:
    return bool(_live)


def parameter_names(graph: GraphModule, inputs: list[Any]) -> dict[int, str]:
    """The names of the graph's parameters, by their place among its inputs."""
    placeholders = graph.graph.find_nodes(op="placeholder")
    return {n: _name(each, placeholders[n].name) for n, each in enumerate(inputs) if isinstance(each, nn.Parameter)}


def _name(param: Tensor, placeholder: str) -> str:
    if state := state_of(param):
        return state.layout.slots[state.slot_of[id(param)]].name
    path = re.sub(r"^[lg]_(self_|fn_)?(modules_|parameters_)?", "", placeholder.lower()).rstrip("_")
    return re.sub(r"_(modules|parameters)_", ".", path)


def identity(inputs: list[Any], disabled_passes: Iterable[str]) -> str:
    """What shapes the rewritten graphs, and is missing from torch's keys."""
    params = [index for index, value in enumerate(inputs) if isinstance(value, nn.Parameter)]
    subclasses = [each for each in inputs if isinstance(each, Tensor) and type(each) not in (Tensor, nn.Parameter)]
    return repr((source_digest(), params, sorted(disabled_passes), list(map(_wrapping, subclasses))))


def escapes_cache_key(graph: GraphModule) -> bool:
    """Whether tracing can build in what AOTAutograd's key omits: the value of an input, or a DTensor's rank."""
    inputs = graph.graph.find_nodes(op="placeholder")
    nodes = (node for each in graph.modules() if isinstance(each, GraphModule) for node in each.graph.nodes)
    if any(hasattr(type(node.meta.get("example_value")), "device_mesh") for node in nodes):
        return True
    return any(compat.has_traced_value(node.meta.get("example_value")) for node in inputs)


def _wrapping(tensor: Any) -> Any:
    """The classes of a tensor and of those inside it. Torch's key misses an async tensor inside another wrapper."""
    return type(tensor).__name__, list(map(_wrapping, compat.inner_tensors(tensor)))


@functools.cache
def source_digest() -> str:
    """A hash of the whole package, so that no file that shapes a compiled graph can be missed."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:16]
