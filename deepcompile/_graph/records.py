"""What explain() and the planner know of each compiled graph.

A cache hit skips the passes, so a record is kept on disk beside Inductor's cache.
A graph whose record is lost is traced again.
"""

import contextlib
import hashlib
import json
import secrets
import weakref
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.utils.weak import WeakIdKeyDictionary

from .._base import compat
from .footprint import Footprint
from .recompute import Cut, Option


@dataclass(eq=False)
class GraphRecord:
    key: str
    graph_break: str | None  # why Dynamo ended the graph early, and where
    params: Any = field(default_factory=WeakIdKeyDictionary)  # parameters that the graph has run on, not all
    listings: dict[str, dict[str, str]] = field(default_factory=dict)  # by kind of graph, then by pass
    footprint: Footprint = field(default_factory=Footprint)
    options: list[Option] = field(default_factory=list)  # with recompute="auto"; this graph is the first
    is_variant: bool = False  # one of the others

    def __post_init__(self) -> None:
        _live[self] = None

    @classmethod
    def of(cls, graph: GraphModule, tensors: Iterable[Tensor], *settings: object) -> Self:
        """`settings` are all else that shapes the rewritten graphs."""
        examples = [node.meta.get("example_value") for node in graph.graph.find_nodes(op="placeholder")]
        shapes = [getattr(example, "shape", None) for example in examples]
        kinds = [(tensor.dtype, tensor.device, tensor.requires_grad) for tensor in tensors]
        autocast = [torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda")]
        code = [each.code for each in graph.modules() if isinstance(each, GraphModule)]  # a checkpoint's is its own
        facts = repr((code, shapes, kinds, torch.is_grad_enabled(), autocast, settings, torch.__version__))
        return cls(hashlib.sha256(facts.encode()).hexdigest()[:32], _graph_break(graph))

    def footprints(self) -> list[Footprint]:
        """By level."""
        return [option.footprint for option in self.options] or [self.footprint]

    def _path(self) -> Path:
        return Path(compat.cache_dir(), "deepcompile", f"{self.key}.json")

    def save(self) -> None:
        path = self._path()
        temporary = path.with_suffix(f".{secrets.token_hex(8)}")  # nodes that share the cache may share a process id
        options = [(cut, asdict(footprint)) for cut, footprint in self.options]
        stored = {"listings": self.listings, "footprint": asdict(self.footprint), "options": options}
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            temporary.write_text(json.dumps(stored))
            temporary.replace(path)
        except OSError:
            with contextlib.suppress(OSError):
                temporary.unlink()

    def restore(self) -> bool:
        """Tells whether a whole record was found."""
        try:
            stored = json.loads(self._path().read_text())
            options = [Option(Cut(*cut), Footprint.from_json(each)) for cut, each in stored["options"]]
            listings, footprint = dict(stored["listings"]), Footprint.from_json(stored["footprint"])
        except (OSError, ValueError, KeyError, TypeError):
            return False
        self.options, self.listings, self.footprint = options, listings, footprint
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
