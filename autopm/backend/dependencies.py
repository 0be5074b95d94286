"""Which operands of an equation its results need, however XLA inlines and simplifies the equation's bodies.

Each value has a *mask*: an integer whose bits stand for whatever it depends on.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jax.extend import core

from autopm import compat


def union(masks: Iterable[int]) -> int:
    return functools.reduce(operator.or_, masks, 0)


def masks_of(atoms: Sequence[Any], masks: Mapping[core.Var, int]) -> list[int]:
    return [0 if isinstance(x, core.Literal) else masks.get(x, 0) for x in atoms]


class Dependencies:
    """Follows masks through equations. It analyses each body only once."""

    def __init__(self) -> None:
        self._needed: dict[compat.Jaxpr, list[list[int]]] = {}

    def of_results(self, equation: compat.Equation, operands: Sequence[int]) -> list[int]:
        """The mask of each result, given those of the operands. In doubt, a dependency is left out."""
        name, params = equation.primitive.name, equation.params
        if name == "optimization_barrier":
            return list(operands)
        if name == "cond":
            branches = [self._through(branch, operands[1:]) for branch in params["branches"]]
            return [operands[0] | functools.reduce(operator.and_, each) for each in zip(*branches)]
        if name in ("jit", "scan"):
            return self._through(params["jaxpr"], operands)
        if name == "while":
            tested, body = params["cond_nconsts"], params["body_nconsts"]
            (test,) = self._through(params["cond_jaxpr"], [*operands[:tested], *operands[tested + body :]])
            return [test | each for each in self._through(params["body_jaxpr"], operands[tested:])]
        return [union(operands)] * len(equation.outvars)

    def _through(self, body: compat.Jaxpr, inputs: Sequence[int]) -> list[int]:
        if body not in self._needed:
            jaxpr, _ = compat.opened(body)
            masks = {x: 1 << i for i, x in enumerate(jaxpr.invars)}
            for each in jaxpr.eqns:
                masks.update(zip(each.outvars, self.of_results(each, masks_of(each.invars, masks))))
            positions = range(len(inputs))
            self._needed[body] = [
                [i for i in positions if mask >> i & 1] for mask in masks_of(jaxpr.outvars, masks)
            ]
        return [union(inputs[i] for i in needed) for needed in self._needed[body]]
