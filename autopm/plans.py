"""A program's plan."""

from typing import Any


def plan_of(prepared: Any) -> Any:
    raise NotImplementedError
