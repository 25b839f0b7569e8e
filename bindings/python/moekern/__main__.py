"""Describes, checks and times moekern on this machine, and describes checkpoints."""

import argparse
import signal
import sys
from collections.abc import Sequence

from . import _info, _inspect
from ._check import command as check
from ._errors import Error
from .bench import command as bench


def main(argv: Sequence[str] | None = None) -> int:
    """0 if all is well, 1 if a check fails, and 2 if the command cannot be carried out."""
    parser = argparse.ArgumentParser(prog="moekern", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module, summary in (
        ("info", _info, "list the back ends, devices and formats"),
        ("check", check, "verify this machine's results"),
        ("bench", bench, "time a model's layer, or any shape"),
        ("inspect", _inspect, "say whether a checkpoint's layers run, and how to load them"),
    ):
        command = commands.add_parser(name, help=summary, description=module.DESCRIPTION)
        command.set_defaults(run=module.run)
    check.add_arguments(commands.choices["check"])
    bench.add_arguments(commands.choices["bench"])
    _inspect.add_arguments(commands.choices["inspect"])
    arguments = parser.parse_args(argv)
    try:
        return 0 if arguments.run(arguments) else 1
    except Error as error:
        parser.exit(2, f"moekern {arguments.command}: {error}\n")
    except KeyboardInterrupt:
        return 130


def run_as_program() -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # ends quietly if its reader leaves
    sys.exit(main())


if __name__ == "__main__":
    run_as_program()
