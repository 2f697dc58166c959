"""How Inductor calls the operators."""

import functools
from collections.abc import Callable
from typing import Any

from .._torch import compat
from .._torch.ops import dc
from .passes.graphs import calls
from .passes.verify import verify_gathers


@functools.cache
def register_lowerings() -> None:
    inductor = compat.inductor()
    for name in ("reduce_grad", "reduce_grad_mm", "sync_grad", "allgather_param", "wait_allgather", "release_param"):
        op = getattr(dc, name).default
        inductor.make_fallback(op, warn=False)
        inductor.lowerings[op] = _called_unboxed(name, inductor.lowerings[op])
    release = dc.release_param.default
    inductor.lowerings[release] = _after_its_readers(inductor.lowerings[release])


def _called_unboxed(name: str, fallback: Callable[..., Any]) -> Callable[..., Any]:
    """Has Inductor's code call the operator without torch.ops, whose host time shows at seven calls a parameter."""
    inductor = compat.inductor()

    def lower(*args: Any, **kwargs: Any) -> Any:
        lowering = inductor.current.graph
        before = len(lowering.operations)
        result = fallback(*args, **kwargs)
        for operation in lowering.operations[before:]:
            if isinstance(operation, inductor.MultiOutput):
                operation.skip_size_stride_alignment_checks = True  # it is an alias, or a slot
            elif getattr(operation, "op_overload", None) is getattr(dc, name).default and not lowering.cpp_wrapper:
                operation.python_kernel_name = f"torch.ops.dc.unboxed.{name}"
        return result

    return lower


def _after_its_readers(release: Callable[..., Any]) -> Callable[..., Any]:
    """Lowers a release after its tensor's pending readers, which Inductor would emit too late."""

    def lower(param: Any, handle: Any) -> Any:
        lowering = compat.inductor().current.graph
        if lowering.current_node is calls(lowering.module.graph, dc.release_param)[0]:
            verify_gathers(lowering.module)
        lowering.mark_buffer_mutated(param.get_name())
        return release(param, handle)

    return lower
