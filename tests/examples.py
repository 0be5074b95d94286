"""Imports the scripts in examples/, which import each other by their bare names."""

import importlib
import sys
from unittest import mock

from tests.jobs import ROOT


def example(name):
    with mock.patch.object(sys, "path", [str(ROOT / "examples"), *sys.path]):
        return importlib.import_module(name)
