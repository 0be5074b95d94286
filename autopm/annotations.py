"""Annotations."""

from collections.abc import Callable
from typing import Any


def with_specs(fn: Callable[..., Any], in_specs: Any, out_specs: Any, static: Any) -> Callable[..., Any]:
    return fn
