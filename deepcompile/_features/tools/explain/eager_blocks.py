"""Why parts that compile_blocks() has taken run eagerly all the same, wholly or in part."""

import inspect
from collections.abc import Iterator, Sequence

from torch import nn

from ...._backend import blocks
from ...._backend.records import records_of
from ...._torch import extras
from ...._zero.state import ModelState
from . import facts


def causes(model: nn.Module, states: Sequence[ModelState]) -> list[str]:
    """A sentence for each cause, with its file and line, and the parts that it concerns."""
    eager = {id(state.params[slot]) for state in states for slot in facts.eager_slots(state)}
    parts: dict[str, list[str]] = {}
    for name, part in model.named_modules():
        for cause in dict.fromkeys(_causes_of(part, eager)):
            parts.setdefault(cause, []).append(name or "the model")
    return [
        f"Eager code in {names[0]}{f' and {len(names) - 1} more' if names[1:] else ''}: {cause}"
        for cause, names in parts.items()
    ]


def _causes_of(part: nn.Module, eager: set[int]) -> Iterator[str]:
    if not (compiled := blocks.compiled_forward(part)):
        return
    functions = compiled.functions()
    breaks = [each for found in functions.values() for each in found if each.user_stack]
    # Dynamo meets a break again in each function on the way to it. The first time, it knows the whole way.
    places: dict[str, str] = {}
    for each in breaks:
        if (frame := each.user_stack[-1]).filename != blocks.__file__:
            places.setdefault(f"{frame.filename}:{frame.lineno}", each.reason.strip().splitlines()[0].rstrip("."))
    places |= {_place_of(part): why for why in map(extras.backend_failure, functions) if why}
    yield from (f"{reason}, at {place}" for place, reason in places.items())
    trained = [id(param) for param in part.parameters() if param.requires_grad]
    if any(map(extras.is_at_recompile_limit, functions)):
        yield f"it has reached Dynamo's recompile limit, at {_place_of(part)}. TORCH_LOGS=recompiles tells why."
    elif not places and trained and eager.issuperset(trained) and not records_of(part.parameters()):
        why = (
            "compiling has failed or is off"
            if functions
            else "it fills a key-value cache, or its forward is never called"
        )
        yield f"{why}, at {_place_of(part)}"


def _place_of(part: nn.Module) -> str:
    code = getattr(inspect.unwrap(type(part).forward), "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else type(part).__name__
