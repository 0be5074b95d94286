"""The `autopm` command. It exits with 1 for a bad annotation, and with 2 for anything else that is wrong."""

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
    def error(self, message: str) -> NoReturn:
        raise UsageError(message.removeprefix("argument "))


def _joined(words: Sequence[str]) -> list[str]:
    """argparse takes -1e-3 for an option, unless it follows an equals sign."""
    joined: list[str] = []
    for word in words:
        if joined[-1:] == ["--arg"] and re.match(r"-[\d.]", word):
            joined[-1] += f"={word}"
        else:
            joined.append(word)
    return joined


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    parser = _Parser(prog="autopm", description="Run single-device JAX simulations on many devices, unchanged.")
    parser.add_argument("--version", action="version", version=f"autopm {importlib.metadata.version('autopm')}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    demo = commands.add_parser("demo", help="run a cosmological simulation in parallel, and draw it")
    if words[:1] == ["demo"]:  # it loads matplotlib, which the other commands need not wait for
        module = importlib.import_module("autopm.demo.command")
        module.add_arguments(demo)
        demo.set_defaults(run=module.run)
    planning.add_commands(commands)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        options = parser.parse_args(_joined(words))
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
