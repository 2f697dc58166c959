"""What the user gives a command: FILE.py:FUNCTION and numbers."""

import argparse
import contextlib
import importlib.util
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import DeviceMesh
from torch.optim import Optimizer

from ...._torch import extras
from ...._torch.modules import unwrap
from ...._zero.limits import MAX_RANKS, brief

Batch = tuple[tuple[Any, ...], dict[str, Any]]  # a call's arguments and keywords


class BadInput(Exception):
    """Shown as one line, with no traceback."""


def rank_count(text: str, most: int = MAX_RANKS) -> int:
    if not text.isdecimal() or not 1 <= float(text) <= most:
        raise argparse.ArgumentTypeError(f"must be a whole number, at most {most:,} and at least 1, not {brief(text)}")
    return int(text)


class Job:
    """A user's function that takes a rank and returns (model, args). Optimizers may follow, and then a mesh."""

    HELP = "a function from the rank to (model, args); model(*args) or model(**args), or its .loss, is the loss"

    def __init__(self, target: str) -> None:
        file, _, self._name = target.rpartition(":")
        self._path = Path(file).resolve()
        self.optimizers: list[Optimizer] = []  # from the latest build(), if the function gave any
        self.mesh: Any = None  # the data-parallel one, likewise
        if not file.endswith(".py") or not self._name:
            raise BadInput(f"expected FILE.py:FUNCTION, not {target!r}.")
        if not os.path.isfile(self._path):
            raise BadInput(f"there is no file {file}.")
        spec = importlib.util.spec_from_file_location("deepcompile_job", self._path)
        assert spec and spec.loader
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        sys.path.insert(0, str(self._path.parent))  # as for a script
        with self.running(f"importing {file}"):
            spec.loader.exec_module(module)
        self._function: Callable[[int], Any] = vars(module).get(self._name)  # type: ignore[assignment]
        if not callable(self._function):
            raise BadInput(f"{file} has no function {self._name}.")

    def build(self, rank: int, advice: str = "") -> tuple[nn.Module, Batch]:
        with self.running(f"{self._name}({rank})", advice):
            result = self._function(rank)
        match result:
            case (model, args, *rest, DeviceMesh() as mesh):
                result, self.mesh = (model, args, *rest), mesh
        match result:
            case (model, args, Optimizer() | [Optimizer(), *_] as given):
                result, self.optimizers = (model, args), [given] if isinstance(given, Optimizer) else list(given)
        match result:
            case (nn.Module() as model, tuple() | list() | Mapping() as args):
                if not any(param.requires_grad for param in model.parameters()):
                    raise BadInput(f"the model from {self._name}() has no trainable parameters.")
                return unwrap(model), ((), dict(args)) if isinstance(args, Mapping) else (tuple(args), {})
        raise BadInput(
            f"{self._name}() must return (model, args), a module and a tuple or dict, not {_describe(result)}."
        )

    @contextlib.contextmanager
    def running(self, what: str, advice: str = "") -> Iterator[None]:
        """Runs the user's code. Its prints go to stderr, and its error becomes one line."""
        try:
            with contextlib.redirect_stdout(sys.stderr):
                yield
        except BadInput:
            raise
        except (Exception, SystemExit) as error:
            frames = traceback.extract_tb(error.__traceback__)
            lines = [frame.lineno for frame in frames if frame.filename == str(self._path)]
            place = f" at {self._path.name}:{lines[-1]}" if lines else ""
            raise BadInput(f"{what} raised{place} {summary(error)}. {advice}") from error


@contextlib.contextmanager
def as_rank_0_of(world: int) -> Iterator[None]:
    """Provides a process group that sends nothing, so that a job can build a mesh. The block may end it early."""
    extras.start_fake_group(world)
    try:
        yield
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


def loss_of(output: Any) -> Tensor:
    loss = output.get("loss") if isinstance(output, dict) else getattr(output, "loss", output)
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        raise BadInput(f"model(*args), or its .loss, must be a scalar loss, not {_describe(loss)}.")
    if not loss.requires_grad:
        raise BadInput("the loss depends on no trainable parameter. Look for detach() or no_grad().")
    return loss


def summary(error: BaseException) -> str:
    error = getattr(error, "inner_exception", error)  # Dynamo's wrapper only names the backend in its first line
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line.rstrip('.')}"


def _describe(value: object) -> str:
    if isinstance(value, tuple | list):
        return f"({', '.join(type(item).__name__ for item in value)})"
    return f"a tensor of shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
