"""The table of lowerings. A lowering runs one class of op on local blocks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from jax import Array

from planner.ir.graph import Op

LOWERINGS: dict[type[Op], Callable[..., Any]] = {}


def lowering(kind: type[Op]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Registers `lower(op, *blocks)`, which returns a block or a list of them, for a class and its subclasses."""

    def register(lower: Callable[..., Any]) -> Callable[..., Any]:
        LOWERINGS[kind] = lower
        return lower

    return register


def lowering_of(kind: type[Op]) -> Callable[..., Any] | None:
    return next((LOWERINGS[base] for base in kind.__mro__ if base in LOWERINGS), None)


def lower(op: Op, blocks: Sequence[Array]) -> list[Array]:
    function = lowering_of(type(op))
    assert function, f"{type(op).__name__} has no lowering."
    results = function(op, *blocks)
    return list(results) if isinstance(results, list | tuple) else [results]
