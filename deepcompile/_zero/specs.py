"""Describes a model's parameters to the layout: which get param_dtype, and where its rounding may surprise the user."""

import re
import warnings
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from inspect import getattr_static
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .._torch import compat
from .._torch.modules import bucketed_parameters, plain_name
from .config import Config
from .layout import Spec

# By param_dtype, the attributes in which a model's class may name modules to keep.
_MARKS: dict[torch.dtype | None, tuple[str, ...]] = {
    torch.bfloat16: ("_keep_in_fp32_modules_strict",),
    torch.float16: ("_keep_in_fp32_modules_strict", "_keep_in_fp32_modules"),
}
# What wrappers around a layer, such as adapters, insert into a parameter's name.
WRAPPERS = re.compile(r"\b(base_layer|original_module|modules_to_save\.\w+|_checkpoint_wrapped_module)\.")
AVERAGES = (
    "If it is a moving average, small updates will be rounded away. Keep an average in fp32: copy the model before "
    "prepare(), name the copy in keep_fp32= if it is part of the model, and update it from param.float()."
)


def spec_of(name: str, param: Tensor, dtype: torch.dtype | None = None, **placement: Any) -> Spec:
    dense = compat.is_non_overlapping_and_dense_or_false(param)
    stride = param.stride() if dense else torch.empty(param.shape, device="meta").stride()
    compute_dtype = dtype if dtype and param.is_floating_point() else param.dtype
    return Spec(plain_name(name), tuple(param.shape), stride, compute_dtype, param.requires_grad, **placement)


def specs_of(module: nn.Module, optimizers: Sequence[Optimizer], config: Config) -> list[Spec]:
    """Those of all parameters that go into buckets, in the model's order."""
    places = {
        id(param): {"optimizer": number, "param_group": index}
        for number, optimizer in enumerate(optimizers)
        for index, group in enumerate(optimizer.param_groups)
        for param in group["params"]
    }
    # At stage 3 a bucket stays within one repeated block, so that live memory doesn't depend on depth.
    containers = [name for name, each in module.named_modules() if isinstance(each, nn.ModuleList | nn.Sequential)]
    prefixes = [f"{name}." if name else "" for name in containers]
    # Batch norm's kernels want its parameters in the dtype of its statistics, which as buffers stay as they are.
    norms = [each for each in module.modules() if getattr(each, "running_mean", None) is not None]
    uncast = {id(param) for norm in norms for param in norm.parameters(recurse=False)} | _kept_params(module, config)
    specs, block = [], ""
    for name, param in bucketed_parameters(module).items():
        if (prefix := next((prefix for prefix in prefixes if name.startswith(prefix)), None)) is not None:
            block = prefix + name[len(prefix) :].split(".")[0]
        elif block and not block.startswith("after "):
            block = f"after {block}"
        dtype = None if id(param) in uncast else config.param_dtype
        specs.append(spec_of(name, param, dtype, block=block, **places.get(id(param), {})))
    return specs


def _kept_params(model: nn.Module, config: Config) -> set[int]:
    """The ids of the parameters that keep their dtype."""
    return _named_by_user(model, config) | set(_marked_by_model(model, config))


def layers_to_widen(model: nn.Module, config: Config) -> Iterator[nn.Module]:
    """Kept layers that can't mix dtypes: torch's own, and the norms that the user named.

    Any other module may do its own casts, and return fp32 on purpose.
    """
    kept, named = _kept_params(model, config), _named_by_user(model, config)
    for module in model.modules() if kept else ():
        own = {id(param) for param in module.parameters()}
        is_container = type(module).forward is nn.Module.forward or isinstance(module, nn.Sequential)
        from_torch = type(module).forward.__module__.startswith("torch.nn.") and not is_container
        if own and own <= kept and (from_torch or (own <= named and "Norm" in type(module).__name__)):
            yield module


def _named_by_user(model: nn.Module, config: Config) -> set[int]:
    found: set[int] = set()
    for pattern in config.keep_fp32:
        matches = {id(param) for name, param in _names(model) if fnmatchcase(f".{name}.", f"*.{plain_name(pattern)}.*")}
        if not matches:
            raise ValueError(
                f"keep_fp32 has {pattern!r}, which matches no parameter. A pattern stands for whole parts of a name "
                f"such as {next(_names(model))[0]!r}; use * for the rest of a part."
            )
        found |= matches
    return found


def _marked_by_model(model: nn.Module, config: Config) -> Iterator[int]:
    """The ids of the marked parameters. A mark is a regular expression, found anywhere in a name."""
    keys = _MARKS.get(config.param_dtype, ())
    for module in model.modules():
        # A static look-up, because a wrapper may pass on the marks of the model inside.
        if marks := [mark for key in keys for mark in getattr_static(module, key, None) or ()]:
            marked = re.compile("|".join(marks).replace("*", ".*"))
            yield from (id(p) for name, p in _names(module) if p.dtype == torch.float32 and marked.search(name))


def _names(model: nn.Module) -> Iterator[tuple[str, nn.Parameter]]:
    """Every name of each parameter, with and without the wrappers around its module."""
    for name, param in model.named_parameters(remove_duplicate=False):
        yield plain_name(name), param
        yield WRAPPERS.sub("", plain_name(name)), param


def narrows_weights(params: Sequence[Tensor], specs: Sequence[Spec]) -> bool:
    """Whether param_dtype makes any of these parameters a 16-bit one."""
    return any(spec.dtype.itemsize == 2 < param.itemsize for param, spec in zip(params, specs, strict=True))


def name_dtype_in(error: BaseException | None, dtype: torch.dtype | None) -> None:
    """Adds the likely cause to an error of torch's about clashing dtypes."""
    text = str(error).rpartition("): got ")[2].partition("from user code")[0]  # without tracing's arguments and source
    is_clash = re.search("dtype|scalar type|Input type", text) and "param_dtype" not in str(error)
    if dtype and isinstance(error, RuntimeError) and is_clash:
        error.args = (
            f"{error}\nprepare() cast the parameters to param_dtype={dtype}, but not buffers, tensors made in "
            "forward(), what keep_fp32= names, or inputs under cast_inputs=False. Cast the other operand with "
            f".to({dtype}), or name the layer in keep_fp32=, or use torch.autocast in place of param_dtype.",
        )


def warn_of_rounded_averages(model: nn.Module, specs: Sequence[Spec]) -> None:
    """Warns if param_dtype rounds an untrained model, or an untrained twin of a trained part."""
    spec_of = {id(param): spec for param, spec in zip(bucketed_parameters(model).values(), specs, strict=True)}
    trained, rounded = set(), {}
    for name, module in model.named_modules():
        params = bucketed_parameters(module)
        if any(map(str.isdigit, name.split("."))) or (name and all(param.dim() < 2 for param in params.values())):
            continue  # repeated blocks and norms look alike anyway
        form = type(module), tuple((key, param.shape) for key, param in params.items())
        own = [(param, spec_of[id(param)]) for param in params.values()]
        if any(spec.trainable and spec.optimizer >= 0 for _, spec in own):
            trained.add(form)
        elif narrowed := [spec.dtype for param, spec in own if spec.dtype.itemsize == 2 < param.itemsize]:
            rounded[name] = form, narrowed[0]
    for name, (form, dtype) in rounded.items():
        if not name or form in trained:
            what = f"{name or 'this model'}, which no optimizer trains"
            warnings.warn(f"param_dtype rounds {what}, to {dtype}. {AVERAGES}", stacklevel=4)
            return
