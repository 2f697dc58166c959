"""Finds a model's repeated blocks, and the parts around them."""

import hashlib
from collections.abc import Iterator

from torch import nn

from .._torch import compat

_CONTAINERS = nn.ModuleList | nn.ModuleDict | nn.Sequential


def parts_to_compile(model: nn.Module) -> list[nn.Module]:
    """Each block, and each other part with parameters or a loss. A model without blocks is such a part too."""
    return list(dict.fromkeys([*_parts(model), *[model] * (not _has_blocks(model))]))


def callable_parts(model: nn.Module) -> list[nn.Module]:
    """The model, and the parts that a loop may call in its place: all but plain layers and the repeated blocks."""
    parts = [model]
    for part in parts:
        parts += () if _repeats(part) else filter(_may_be_a_block, part.children())
    return list(dict.fromkeys(parts))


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
    forms = [form_of(block) for block in module.children() if _may_be_a_block(block)]
    return len(set(forms)) < len(forms)


def _may_be_a_block(module: nn.Module) -> bool:
    """Whether it has parameters, and is more than one of torch's plain layers."""
    is_plain_layer = type(module).__module__.startswith("torch.nn.") and next(module.children(), None) is None
    return not is_plain_layer and bool(compat.parameters(module))


def form_of(module: nn.Module) -> str:
    """A name that modules share if they have the same class and the same shapes of parameters."""
    shapes = [(name, tuple(each.shape)) for name, each in module.named_parameters() if not nn.parameter.is_lazy(each)]
    return f"{type(module).__name__}_{hashlib.sha256(repr(shapes).encode()).hexdigest()[:8]}"
