"""Other libraries' interfaces: DeepSpeed's engine, Trainer, Accelerate and Lightning."""

import importlib
from types import ModuleType


def __getattr__(name: str) -> ModuleType:
    """Imports a framework's module when it is first named, since each framework is optional."""
    if name not in ("accelerate", "lightning", "transformers"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
