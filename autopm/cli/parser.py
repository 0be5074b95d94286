"""The entry point of the `autopm` command. It exits with 1 for a bad annotation, and with 2 for other errors."""

from __future__ import annotations

import argparse
import importlib
import importlib.metadata
import io
import os
import re
import sys
from collections.abc import Sequence
from typing import NoReturn

from autopm.cli import planning
from autopm.cli.values import UsageError
from planner.words import printable


class _Parser(argparse.ArgumentParser):
    """Raises `UsageError` instead of printing the whole usage text and exiting."""

    def error(self, message: str) -> NoReturn:
        raise UsageError(message.removeprefix("argument "))


def _attach_negative_values(words: Sequence[str]) -> list[str]:
    """Rewrites `--arg -1e-3` as `--arg=-1e-3`, since argparse would mistake the number for an option."""
    joined: list[str] = []
    for word in words:
        if joined[-1:] == ["--arg"] and re.match(r"-[\d.]", word):
            joined[-1] += f"={word}"
        else:
            joined.append(word)
    return joined


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command with the arguments `argv`, and returns its exit status."""
    words = list(sys.argv[1:] if argv is None else argv)
    parser = _Parser(prog="autopm", description="Run single-device JAX simulations on many devices, unchanged.")
    parser.add_argument("--version", action="version", version=f"autopm {importlib.metadata.version('autopm')}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    demo = commands.add_parser("demo", help="run a cosmological simulation in parallel, and draw it")
    if words[:1] == ["demo"]:  # imported late, so that other commands do not wait for its libraries
        module = importlib.import_module("autopm.demo.command")
        module.add_arguments(demo)
        demo.set_defaults(run=module.run)
    planning.add_commands(commands)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        options = parser.parse_args(_attach_negative_values(words))
        if not hasattr(options, "run"):
            parser.print_help()
            return 0
        status = options.run(options)
        sys.stdout.flush()
        return status
    except UsageError as error:
        print(f"autopm: {printable(str(error))}", file=sys.stderr)
        return 2
    except BrokenPipeError:  # as after `| head`; Python would complain again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except KeyboardInterrupt:
        return 130
