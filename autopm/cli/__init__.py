"""The `autopm` command."""

from autopm.cli.parser import main

__all__ = ["main"]
