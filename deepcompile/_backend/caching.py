"""Keeps torch's caches from serving a graph that was built for other passes, settings or constants."""

import contextlib
import functools
import hashlib
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.fx import GraphModule

from .._torch import compat
from .compilers import Options


def identity(inputs: list[Any], options: Options) -> str:
    """What shapes the rewritten graphs, and is missing from torch's keys."""
    params = [index for index, value in enumerate(inputs) if isinstance(value, nn.Parameter)]
    subclasses = [each for each in inputs if isinstance(each, Tensor) and type(each) not in (Tensor, nn.Parameter)]
    return repr((source_digest(), params, sorted(options.disabled), list(map(_wrapping, subclasses))))


def reads_numbers(graph: GraphModule) -> bool:
    """Whether tracing can build the value of an input into the graph, which AOTAutograd's key omits."""
    return any(
        compat.has_traced_value(each.meta.get("example_value")) for each in graph.graph.find_nodes(op="placeholder")
    )


def allowed(is_allowed: bool) -> contextlib.AbstractContextManager[Any]:
    """A context that may switch AOTAutograd's cache off. Inductor's, which is keyed on the result, still works."""
    return compat.functorch_config.patch({} if is_allowed else {"enable_autograd_cache": False})


def _wrapping(tensor: Any) -> Any:
    """The classes of a tensor and of those inside it. Torch's key misses an async tensor inside another wrapper."""
    return type(tensor).__name__, list(map(_wrapping, compat.inner_tensors(tensor)))


@functools.cache
def source_digest() -> str:
    """A hash of the whole package, so that no file that shapes a compiled graph can be missed."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:16]
