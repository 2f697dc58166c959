"""`deepcompile.ops`: of DeepSpeed's kernels, only Adam has a counterpart."""

from typing import Any

from . import adam

__all__ = ["adam"]


def __getattr__(name: str) -> Any:
    raise AttributeError(f"deepcompile.ops has adam, but no {name}. Use an optimizer or a module of torch.")
