"""Reductions: each device reduces its block, and the result awaits the same between devices."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from autopm.frontend.builder import Builder
from autopm.frontend.importer import bound, emit, expand
from autopm.frontend.registry import Equation, rule
from autopm.runtime.combine import BINARY, identity
from planner.ir import make, ops
from planner.ir.dims import Einsum
from planner.ir.tensor import Tensor


@rule(*(f"reduce_{how}" for how in BINARY), how="local, then an all-reduce; padding is masked", always=True)
def reduce(builder: Builder, equation: Equation) -> Tensor:
    axes = sorted(map(int, equation.params["axes"]))
    return make.reduce(builder, equation.inputs[0], axes, equation.primitive.name.removeprefix("reduce_"))


@rule(
    "cumsum",
    "cumprod",
    "cummax",
    "cummin",
    "cumlogsumexp",
    how="local, then merged with the totals of the earlier blocks",
)
def cumulative(builder: Builder, equation: Equation) -> Sequence[Tensor]:
    how, params = equation.primitive.name.removeprefix("cum"), equation.params
    return emit(builder, equation, ops.Cumulative(how, int(params["axis"]), params["reverse"]))


@rule("argmax", "argmin", how="the extreme, then the first index that has it or a NaN")
def arg_extreme(builder: Builder, equation: Equation) -> list[Tensor]:
    (dim,) = equation.params["axes"]
    largest = equation.primitive.name == "argmax"
    return expand(builder, _first_extreme, *equation.inputs, dim=int(dim), largest=largest, dtype=equation.dtype)


def _first_extreme(x: Array, dim: int, largest: bool, dtype: Any) -> Array:
    hit = (x == (jnp.max if largest else jnp.min)(x, dim, keepdims=True)) | (x != x)
    return jnp.where(hit, lax.broadcasted_iota(dtype, x.shape, dim), identity("min", dtype)).min(dim)


@rule("reduce", how="local; a computation of the user's own needs the reduced dimensions whole", always=True)
def general_reduce(builder: Builder, equation: Equation) -> Sequence[Tensor]:
    dims, count = equation.params["dimensions"], len(equation.results)
    labels = tuple(None if dim in dims else dim for dim in range(equation.inputs[0].ndim))
    kept = tuple(label for label in labels if label is not None)
    return bound(builder, equation, Einsum((labels,) * count + ((),) * count, (kept,) * count), ops.CustomReduce)
