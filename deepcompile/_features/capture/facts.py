"""What a recording takes for granted. A call may replay it only if all of this is the same again."""

import functools
import itertools
import os
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import numpy
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..._torch import compat, ops
from ..._zero.registry import state_of

PLAIN = {bool, int, float, complex, str, bytes, range, type(None), torch.dtype, torch.device, torch.Size}
TOO_LARGE = "too large"
_MOST_ELEMENTS = 1 << 16  # of an array on the host, which is compared before each call


class Facts(dict[str, Hashable]):
    """Values to compare, each under the words that name it to the user. Complete it before it is first hashed."""

    def __init__(self, facts: Iterable[tuple[str, Hashable]] = ()) -> None:
        super().__init__(facts)
        self._kept: list[object] = []  # the objects whose ids are facts, so that no other gets the same id

    def __hash__(self) -> int:  # type: ignore[override]
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        return hash(tuple(each for each in self.values() if type(each) is not bytes))  # those may be long

    def equals(self, other: "Facts") -> bool:
        """Like ==, but quick to find a difference, since the facts of a walk keep their hash."""
        return hash(self) == hash(other) and self == other

    def of(self, value: Any) -> Hashable:
        """Describes a plain value by itself, and any other by its identity."""
        if type(value) in PLAIN:
            return type(value).__name__, value
        return of_array(value) if issubclass(type(value), numpy.generic) else self.of_identity(value)

    def of_identity(self, value: Any) -> int:
        self._kept.append(value)
        return id(value)

    def of_items(self, value: Any) -> Hashable:
        """Describes a setting or state of an optimizer, with all that it contains."""
        if isinstance(value, list | tuple | dict):
            return tuple(map(self.of_items, value.items() if isinstance(value, dict) else value))
        return of_array(value) if isinstance(value, Tensor | numpy.ndarray) else self.of(value)

    def differences(self, other: "Facts") -> Iterator[str]:
        for name in self | other:
            ours, theirs = self.get(name), other.get(name)
            if isinstance(ours, Facts) and isinstance(theirs, Facts):
                yield from ours.differences(theirs)
            elif ours != theirs:
                yield name


class Arrays(dict[str, Any]):
    """Tensors and arrays by name. They change in place, so each call needs their facts anew."""

    _description: object = None

    def facts(self) -> tuple[Facts, Facts]:
        """The facts of the tensors that C++ can vouch for, kept while it sees no change, and those of the rest."""
        description = ops.load().describe_tensors(self), torch.cuda.is_initialized()
        if description != self._description:
            self._description = description
            self._others = {name: each for name, each in self.items() if _has_more_than_a_form(each)}
            self._steady = Facts((name, of_array(each)) for name, each in self.items() if name not in self._others)
        return self._steady, Facts((name, of_array(each)) for name, each in self._others.items())


def _has_more_than_a_form(array: Any) -> bool:
    """Whether of_array() also reads its values or its gradient."""
    return not isinstance(array, Tensor) or _is_on_host(array) or _keeps_own_grad(array)


def _is_on_host(tensor: Tensor) -> bool:
    return is_dense(tensor) and tensor.is_cpu and torch.cuda.is_initialized()


def _keeps_own_grad(tensor: Tensor) -> bool:
    return tensor.requires_grad and not state_of(tensor)


def is_dense(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not tensor.is_nested


def version_of(tensor: Tensor) -> int:
    """Counts in-place edits. An inference tensor has no such count."""
    return 0 if tensor.is_inference() else compat.version_of(tensor)


def of_array(array: Any) -> Hashable:
    """Describes a tensor on the device by its address, and an array on the host by its values, as kernels get them."""
    if not isinstance(array, Tensor):
        array = numpy.asarray(array)
        return TOO_LARGE if array.size > _MOST_ELEMENTS else (array.shape, array.dtype, array.tobytes())
    training: Hashable = array.requires_grad
    if _keeps_own_grad(array) and array.is_leaf and array.grad is not None:
        training = of_array(array.grad)
    if not is_dense(array):
        return id(array), training
    if (is_on_host := _is_on_host(array)) and array.numel() > _MOST_ELEMENTS:
        return TOO_LARGE
    values = tuple(array.flatten().tolist()) if is_on_host else None
    return array.data_ptr(), array.shape, array.stride(), array.dtype, training, values


def of_environment() -> Hashable:
    return frozenset(getattr(os.environ, "_data", os.environ).items())  # items() itself decodes each, in Python


def of_modes() -> Hashable:
    cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
    autocast = torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda")
    precision = cuda.matmul.fp32_precision, torch.get_default_dtype()
    convolution = cudnn.conv.fp32_precision  # type: ignore[attr-defined]
    attention = cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled()
    exactness = torch.are_deterministic_algorithms_enabled(), cudnn.deterministic
    grad = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    return grad, autocast, precision, convolution, attention, exactness


def of_settings(optimizer: Optimizer) -> Facts:
    facts = Facts()
    for number, group in enumerate(optimizer.param_groups):
        for key in group.keys() - {"params", "param_names"}:
            facts[f"the optimizer's {key} (group {number})"] = facts.of_items(group[key])
    return facts


def of_optimizer(optimizer: Optimizer) -> Facts:
    """Describes an optimizer whose own code is recorded, which fixes all its numbers in the graph."""
    facts = of_settings(optimizer)
    for name, value in vars(optimizer).items():
        if isinstance(value, int | float) and not name.startswith("_"):
            facts[f"the optimizer's {name}"] = value
    params = [param for group in optimizer.param_groups for param in group["params"]]
    entries = [optimizer.state.get(param, {}) for param in params]
    for key in dict.fromkeys(itertools.chain(*entries)):
        facts[f"the optimizer's state {key!r}"] = tuple(facts.of_items(entry.get(key)) for entry in entries)
    facts["a parameter outside the model"] = tuple(of_array(param) for param in params if not state_of(param))
    return facts
