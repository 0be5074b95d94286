"""Finds out whether the program around a parallel function flattens that function's arguments, as samplers do.

XLA shards that outer program. It can flatten an array that is sharded in slabs without communication. But it
gathers the whole array to flatten pencils, and to join the array with others into one vector or take it out again.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax.extend import core

from autopm import compat
from autopm.frontend.sources import best_source
from autopm.frontend.specs import caller
from planner.ir.tensor import Source, Tensor
from planner.sharding.layout import Shape

# The primitives that put a vector into a longer one, or take it out.
JOINING = ("concatenate", "pad", "slice", "split", "dynamic_slice", "dynamic_update_slice")


class Flattening(NamedTuple):
    """A place at which the outer program treats an argument as a vector.

    Attributes:
        argument: The argument of the parallel function.
        source: The line that does so.
        length: The length of the longer vector that it is part of, or `None` if it is only reshaped.
    """

    argument: Tensor
    source: Source
    length: int | None


def flattenings(outer: compat.Jaxpr, arguments: Sequence[Tensor]) -> list[Flattening]:
    """Returns an entry for each argument that the outer program flattens. It knows arrays by their shapes."""
    equations = [each for each in _equations(outer, set()) if each.primitive.name in ("reshape", *JOINING)]
    found = []
    for argument in {each.shape: each for each in arguments}.values():
        reshape = next((each for each in equations if _flattens(each, argument.shape)), None)
        joins = ((each, _joined_length(each, argument.size)) for each in equations)
        join, length = next((pair for pair in joins if pair[1]), (None, None))
        if reshape or (join and argument.ndim == 1):
            found.append(Flattening(argument, best_source(compat.frames(join or reshape), caller()), length))
    return found


def _equations(jaxpr: compat.Jaxpr, seen: set[int]) -> Iterator[compat.Equation]:
    """Yields the equations that XLA shards, which leaves out those inside a `shard_map`."""
    jaxpr, _ = compat.opened(jaxpr)
    if id(jaxpr) not in seen:
        seen.add(id(jaxpr))
        for equation in jaxpr.eqns:
            yield equation
            for body in core.jaxprs_in_params(equation.params) if equation.primitive.name != "shard_map" else ():
                yield from _equations(body, seen)


def _shapes(equation: compat.Equation) -> list[Shape]:
    """The shapes of the equation's floating-point operands and results."""
    avals = (var.aval for var in (*equation.invars, *equation.outvars))
    return [aval.shape for aval in avals if aval.shape and jnp.issubdtype(aval.dtype, jnp.inexact)]


def _flattens(equation: compat.Equation, shape: Shape) -> bool:
    """Whether the equation merges or separates the first two dimensions of this shape, or of a batch of it."""
    if equation.primitive.name != "reshape" or len(shape) < 2 or len(sides := _shapes(equation)) != 2:
        return False
    for whole, flat in (sides, sides[::-1]):
        batch = len(whole) - len(shape)
        if batch >= 0 and whole[batch:] == shape and flat[:batch] == whole[:batch]:
            return len(flat) > batch and flat[batch] % math.prod(shape[:2]) == 0
    return False


def _joined_length(equation: compat.Equation, size: int) -> int | None:
    """The length of the longer vector, if the equation moves a vector of this size into or out of one."""
    lengths = [shape[-1] for shape in _shapes(equation)] if equation.primitive.name in JOINING else []
    return max(lengths) if size in lengths and max(lengths) > size else None
