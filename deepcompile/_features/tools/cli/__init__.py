"""The deepcompile command. Each command is a module with add_arguments() and run()."""

import argparse
import sys
from collections.abc import Sequence
from typing import NoReturn

from ...._zero.limits import shortened
from . import check, doctor, export, plan, run
from .inputs import BadInput


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise BadInput(f"{message}. See {self.prog} --help.")


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 0, 1 if a check found a fault, or 2 for bad input."""
    parser = _Parser(prog="deepcompile", description="Size and debug a distributed job on one machine.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in {"run": run, "plan": plan, "check": check, "doctor": doctor, "export": export}.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.set_defaults(run=module.run)
        module.add_arguments(command)
    try:
        options = parser.parse_args(argv)
        return options.run(options)
    except BadInput as error:
        print("deepcompile:", *shortened(str(error), 1500).split(), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
