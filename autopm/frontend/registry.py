"""The table of rules. A rule translates the equations of one primitive into ops."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from jax.extend.core import Primitive

from autopm.frontend.builder import Builder
from planner.ir.tensor import Tensor, Type


@dataclass(frozen=True)
class Equation:
    """One equation of a jaxpr, as a rule sees it.

    Attributes:
        primitive: JAX's primitive.
        params: Its parameters.
        inputs: The operands, as tensors of the graph.
        results: The shape and dtype of each result.
        effectful: Whether it has side effects.
        is_partitionable: The value of `jax.threefry_partitionable` where it was traced.
    """

    primitive: Primitive
    params: dict[str, Any]
    inputs: tuple[Tensor, ...]
    results: tuple[Type, ...]
    effectful: bool = False
    is_partitionable: bool = True

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the first result."""
        return self.results[0].shape

    @property
    def dtype(self) -> Any:
        """The dtype of the first result."""
        return self.results[0].dtype


# A rule may return `None` to decline. The primitive then runs on gathered operands.
Translate = Callable[[Builder, Equation], Tensor | Sequence[Tensor] | None]
Function = TypeVar("Function", bound=Callable[..., Any])


class Rule(NamedTuple):
    """An entry in the table of rules.

    Attributes:
        translate: The function that adds the ops.
        how: The rule's description in the manual's table of primitives.
        always: Whether to use the rule on small operands too, which normally need none.
    """

    translate: Translate
    how: str
    always: bool


RULES: dict[str, Rule] = {}


def rule(*primitives: str, how: str, always: bool = False) -> Callable[[Function], Function]:
    """Returns a decorator that registers a function as the rule for the named primitives."""

    def register(translate: Function) -> Function:
        RULES.update(dict.fromkeys(primitives, Rule(translate, how, always)))
        return translate

    return register
