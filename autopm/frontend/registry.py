"""The table of rules. A rule turns an equation of one primitive into ops."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from jax.extend.core import Primitive

from autopm.frontend.builder import Builder
from planner.ir.tensor import Tensor, Type


@dataclass(frozen=True)
class Equation:
    primitive: Primitive
    params: dict[str, Any]
    inputs: tuple[Tensor, ...]
    results: tuple[Type, ...]
    effectful: bool = False
    is_partitionable: bool = True  # `jax.threefry_partitionable` where it was traced

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the first result."""
        return self.results[0].shape

    @property
    def dtype(self) -> Any:
        return self.results[0].dtype


# A rule that returns `None` declines, and the primitive runs on whole operands.
Translate = Callable[[Builder, Equation], Tensor | Sequence[Tensor] | None]
Function = TypeVar("Function", bound=Callable[..., Any])


class Rule(NamedTuple):
    """`how` is its line in the manual. Small operands need no rule, and get one only if it is `always` used."""

    translate: Translate
    how: str
    always: bool


RULES: dict[str, Rule] = {}


def rule(*primitives: str, how: str, always: bool = False) -> Callable[[Function], Function]:
    def register(translate: Function) -> Function:
        RULES.update(dict.fromkeys(primitives, Rule(translate, how, always)))
        return translate

    return register
