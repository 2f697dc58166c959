"""A DeepSpeed-style engine, as a thin layer over the public functions."""

from .startup import add_config_arguments, initialize

__all__ = ["add_config_arguments", "initialize"]
