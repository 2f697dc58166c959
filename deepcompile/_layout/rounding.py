"""Tells the user where param_dtype is the cause: of a clash of dtypes, or of an average that stands still."""

import re
import warnings
from collections.abc import Sequence

import torch
from torch import nn

from .._base.modules import bucketed_parameters
from .buckets import Spec

AVERAGES = (
    "If it is a moving average, small updates will be rounded away. Keep an average in fp32: copy the model before "
    "prepare(), name the copy in keep_fp32= if it is part of the model, and update it from param.float()."
)


def explain_clash(error: BaseException | None, dtype: torch.dtype) -> None:
    """Adds the cause to torch's error, which keeps its type and traceback."""
    if not isinstance(error, RuntimeError) or "param_dtype" in (text := str(error)):
        return
    # Tracing prints every argument's dtype, whatever went wrong.
    text = text.rpartition("): got ")[2].lower()
    found = {name.replace("float32", "float") for name in re.findall(r"bfloat16|half|float(?:16|32|64)?|double", text)}
    if (len(found) > 1 and re.search(r"type|same", text)) or "mixed dtype" in text:
        error.args = (
            f"{error}\nprepare() cast the parameters to param_dtype={dtype}, but not buffers, tensors made in "
            "forward(), what keep_fp32= names, or inputs under cast_inputs=False. Cast the other operand with "
            f".to({dtype}), or name the layer in keep_fp32=, or use torch.autocast in place of param_dtype.",
        )


def warn_of_rounded_teachers(model: nn.Module, specs: Sequence[Spec]) -> None:
    """Updates by hand go unseen, so this looks for an untrained model, or an untrained twin of a trained part."""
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
            warnings.warn(f"param_dtype rounds {what}, to {dtype}. {AVERAGES}", stacklevel=3)
            return
