"""Two tables. A *rule* turns a primitive into ops; a *lowering* runs one kind of op on local blocks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from jax.extend.core import Primitive

from planner.graph import Tensor

if TYPE_CHECKING:
    from autopm.tracing.builder import Builder


class Type(NamedTuple):
    shape: tuple[int, ...]
    dtype: Any


@dataclass(frozen=True)
class Equation:
    primitive: Primitive
    params: dict[str, Any]
    inputs: tuple[Tensor, ...]
    results: tuple[Type, ...]
    effectful: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the first result."""
        return self.results[0].shape

    @property
    def dtype(self) -> Any:
        return self.results[0].dtype


# A rule that returns `None` declines, and the primitive runs on whole operands.
Translate = Callable[["Builder", Equation], Tensor | Sequence[Tensor] | None]
Function = TypeVar("Function", bound=Callable[..., Any])


class Rule(NamedTuple):
    """`how` is its line in the manual. Small operands need no rule, and get one only if it is `always` used."""

    translate: Translate
    how: str
    always: bool


RULES: dict[str, Rule] = {}
LOWERINGS: dict[str, Callable[..., Any]] = {}


def rule(*primitives: str, how: str, always: bool = False) -> Callable[[Function], Function]:
    def register(translate: Function) -> Function:
        RULES.update(dict.fromkeys(primitives, Rule(translate, how, always)))
        return translate

    return register


def lowering(*kinds: str) -> Callable[[Function], Function]:
    """Registers `lower(op, *blocks)`, which returns a block or a list of them."""

    def register(lower: Function) -> Function:
        LOWERINGS.update(dict.fromkeys(kinds, lower))
        return lower

    return register
