"""Write a checkpoint's weights as one file that the plain model loads."""

import argparse

from ...checkpoint import export
from .inputs import BadInput


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", metavar="CHECKPOINT", help="a folder that deepcompile.save() wrote")
    parser.add_argument("out", metavar="OUT", help="a file whose name ends in .safetensors or .pt")


def run(options: argparse.Namespace) -> int:
    try:
        export(options.checkpoint, options.out)
    except (OSError, ValueError, RuntimeError) as error:
        raise BadInput(str(error)) from error
    print(f"Wrote {options.out}")
    return 0
