"""Run an unedited Trainer, TRL or Accelerate script with ZeRO."""

import argparse
import contextlib
import importlib.util
import inspect
import os
import runpy
import sys
import types
import typing
from collections.abc import Collection
from typing import Any, Literal

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ...._interface import prepare
from ....integrations._frameworks.sharding import OPTIONS
from ....integrations._frameworks.takeover import Takeover
from .inputs import BadInput

_WORDS = {"true": True, "false": False, "none": None}
_SHORT_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "fp64": "float64"}
_NOTHING = (
    "took over nothing: {} without giving a model to a plain Trainer or Accelerator. Start a script that already "
    "uses deepcompile without `deepcompile run`, and add deepcompile.prepare() to any other loop."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage, parser.allow_abbrev = "%(prog)s [options] (SCRIPT | -m MODULE) [arguments]", False
    group = parser.add_argument_group("options of prepare()", "See docs/api.md.", argument_default=argparse.SUPPRESS)
    for name, parameter in inspect.signature(prepare, eval_str=True).parameters.items():
        if name in OPTIONS and (settings := _flag_for(parameter.annotation)):
            group.add_argument(f"--{name.replace('_', '-')}", **settings)
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="the script or module, and its arguments")


def _flag_for(annotation: Any) -> dict[str, Any] | None:
    """argparse's settings for an option of this type. None if text can't spell it, as for a function."""
    if annotation is bool:
        return {"action": argparse.BooleanOptionalAction}
    if typing.get_origin(annotation) is Collection:
        return {"action": "extend", "type": lambda text: text.split(","), "metavar": "NAME,..."}
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    kinds = typing.get_args(annotation) if is_union else [annotation]
    if torch.dtype in kinds:
        return {"type": _dtype, "metavar": "DTYPE"}
    names = {bool: "true|false", int: "N", float: "X", str: "TEXT"}
    forms = [names[kind] for kind in kinds if kind in names]
    forms += [
        str(word).lower() for kind in kinds if typing.get_origin(kind) is Literal for word in typing.get_args(kind)
    ]
    return {"type": _value, "metavar": "|".join(forms)} if forms else None


def _dtype(text: str) -> torch.dtype:
    if not isinstance(dtype := vars(torch).get(_SHORT_DTYPES.get(text, text)), torch.dtype):
        raise argparse.ArgumentTypeError(f"must be a dtype such as bf16 or float32, not {text!r}")
    return dtype


def _value(text: str) -> Any:
    """The number or constant that the text spells, or else the text. prepare() checks it."""
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return kind(text)
    return _WORDS.get(text.lower(), text)


def run(options: argparse.Namespace) -> int:
    if not options.command:
        raise BadInput("run needs a script, or -m and a module. See deepcompile run --help.")
    takeover = Takeover({name: value for name, value in vars(options).items() if name in OPTIONS})

    def refuse_plain_training(*_: Any) -> None:
        if not takeover.has_model:
            raise BadInput(_NOTHING.format("the script has begun to train"))

    with takeover.patched(), register_optimizer_step_pre_hook(refuse_plain_training):
        try:
            _execute(options.command, options.is_module)
        except SystemExit as ending:
            if ending.code:
                raise
    if not takeover.has_model:
        raise BadInput(_NOTHING.format("the script has ended"))
    takeover.serve_until_all_end()
    return 0


def _execute(command: list[str], is_module: bool) -> None:
    """Runs the script or module as Python would."""
    target, sys.argv = command[0], list(command)
    sys.path.insert(0, os.getcwd() if is_module else os.path.dirname(os.path.realpath(target)))
    if is_module:
        if not importlib.util.find_spec(target.partition(".")[0] or "?") or not importlib.util.find_spec(target):
            raise BadInput(f"there is no module {target}.")
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    elif os.path.exists(target):
        runpy.run_path(target, run_name="__main__")
    else:
        raise BadInput(f"there is no file {target}.")
