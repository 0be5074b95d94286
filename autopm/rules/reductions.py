"""Reductions: each device reduces its block, and the result awaits the same between devices."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from autopm.rules.registry import Equation, lowering, rule
from autopm.runtime.blocks import masked
from autopm.runtime.combine import BINARY, identity
from autopm.tracing import ops
from autopm.tracing.builder import Builder
from autopm.tracing.importer import bound, expand
from planner.graph import Op, Tensor
from planner.signature import Einsum

# Dimensions this short at the end of a tensor hold the components and corners of a particle.
COMPONENTS = 27


@rule(*(f"reduce_{how}" for how in BINARY), how="local, then an all-reduce; padding is masked", always=True)
def reduce(builder: Builder, equation: Equation) -> Tensor:
    (x,), how = equation.inputs, equation.primitive.name.removeprefix("reduce_")
    dims = sorted(map(int, equation.params["axes"]))
    # Components go first, so that a particle region can reduce them before anything is stored.
    first = x.ndim
    while first and x.shape[first - 1] <= COMPONENTS and 2 * x.shape[first - 1] <= max(x.shape):
        first -= 1
    if x.dtype.itemsize >= 4 and not builder.scale.is_small(x.size):
        x = ops.reduce(builder, x, [dim for dim in dims if dim >= first], how)
        dims = [dim for dim in dims if dim < first]
    return ops.reduce(builder, x, dims, how)


@lowering("reduce")
def lower_reduce(op: Op, block: Array) -> Array:
    how, dims = op.params["how"], op.params["dims"]
    return getattr(lax, f"reduce_{how}")(
        masked(block, op.inputs[0].layout, dims, identity(how, block.dtype)), dims
    )


@rule("argmax", "argmin", how="the extreme, then the first index that has it or a NaN")
def arg_extreme(builder: Builder, equation: Equation) -> list[Tensor]:
    (dim,) = equation.params["axes"]
    largest = equation.primitive.name == "argmax"
    return expand(builder, _first_extreme, *equation.inputs, dim=int(dim), largest=largest, dtype=equation.dtype)


def _first_extreme(x: Array, dim: int, largest: bool, dtype: Any) -> Array:
    hit = (x == (jnp.max if largest else jnp.min)(x, dim, keepdims=True)) | (x != x)
    return jnp.where(hit, lax.broadcasted_iota(dtype, x.shape, dim), identity("min", dtype)).min(dim)


@rule("reduce", how="local; a computation of the user's own needs the reduced dimensions whole")
def general_reduce(builder: Builder, equation: Equation) -> tuple[Tensor, ...]:
    dims, count = equation.params["dimensions"], len(equation.results)
    labels = tuple(None if dim in dims else dim for dim in range(equation.inputs[0].ndim))
    kept = tuple(label for label in labels if label is not None)
    return bound(builder, equation, Einsum((labels,) * count + ((),) * count, (kept,) * count))
