"""Why a function can't be replayed, and where in the user's code."""

import traceback
from collections.abc import Iterable
from pathlib import Path

import torch

_PACKAGES = f"{Path(torch.__file__).parent}/", f"{Path(__file__).parents[2]}/"
_PYTHON = f"{Path(traceback.__file__).parent}/"


class Obstacle(Exception):
    """Keeps a call from being replayed. Its text completes "The function runs plainly, because", with a remedy."""


def place_in(frames: Iterable[traceback.FrameSummary]) -> str:
    """The innermost line that is neither torch's, this package's nor Python's."""
    own = [frame for frame in frames if not is_library(frame.filename) and frame.name != "__torch_dispatch__"]
    return f"{own[-1].filename}:{own[-1].lineno} ({own[-1].line})" if own else "an unknown line"


def is_library(file: str) -> bool:
    is_python = file.startswith(_PYTHON) and "-packages/" not in file
    return is_python or file.startswith((*_PACKAGES, "<")) or "torchinductor" in file
