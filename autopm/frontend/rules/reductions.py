"""Rules for reductions. Each device reduces its block, and the partial results are then reduced across devices."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from autopm import compat
from autopm.frontend.builder import Builder
from autopm.frontend.importer import bound, emit, expand
from autopm.frontend.registry import Equation, rule
from autopm.runtime.combine import BINARY
from planner.ir import make, ops
from planner.ir.dims import Einsum
from planner.ir.findings import Finding
from planner.ir.tensor import Source, Tensor
from planner.sharding.reductions import identity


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
    how="local, then combined with the totals of the earlier blocks",
    always=True,  # a running sum of a few large counts may overflow
)
def cumulative(builder: Builder, equation: Equation) -> Sequence[Tensor]:
    how, params = equation.primitive.name.removeprefix("cum"), equation.params
    return emit(builder, equation, ops.Cumulative(how, int(params["axis"]), params["reverse"]))


@rule("argmax", "argmin", how="finds the extreme, then the first index that holds it or a NaN")
def arg_extreme(builder: Builder, equation: Equation) -> list[Tensor]:
    (dim,) = equation.params["axes"]
    largest = equation.primitive.name == "argmax"
    return expand(builder, _first_extreme, *equation.inputs, dim=int(dim), largest=largest, dtype=equation.dtype)


def _first_extreme(x: Array, dim: int, largest: bool, dtype: Any) -> Array:
    hit = (x == (jnp.max if largest else jnp.min)(x, dim, keepdims=True)) | (x != x)
    return jnp.where(hit, lax.broadcasted_iota(dtype, x.shape, dim), identity("min", dtype)).min(dim)


@rule("reduce", how="local; the user's own function needs the reduced dimensions whole", always=True)
def general_reduce(builder: Builder, equation: Equation) -> Sequence[Tensor]:
    """`lax.reduce` with the user's own function. An initial value that is not neutral may be an error."""
    dims, count = equation.params["dimensions"], len(equation.results)
    labels = tuple(None if dim in dims else dim for dim in range(equation.inputs[0].ndim))
    kept = tuple(label for label in labels if label is not None)
    is_known = all(
        start in builder.values for start in equation.inputs[count:]
    )  # a constant is checked in planning
    if may_repeat_initial_value(equation.inputs[0], dims) and not is_known:
        (holds,) = expand(builder, _is_repeatable, *equation.inputs[count:], combine=equation.params["jaxpr"])
        builder.add(ops.Check(not_neutral(builder.source), effectful=True), [holds], [holds.type])
    return bound(builder, equation, Einsum((labels,) * count + ((),) * count, (kept,) * count), ops.CustomReduce)


def may_repeat_initial_value(x: Tensor, dims: Sequence[int]) -> bool:
    """Whether XLA may use the initial value more than once. It cuts longer dimensions into runs of 32."""
    return any(x.shape[dim] > 32 for dim in dims)


def _is_repeatable(*starts: Array, combine: compat.Jaxpr) -> Array:
    """Whether combining the initial values with themselves leaves them unchanged."""
    twice = compat.evaluate(combine, *starts, *starts)
    return jnp.stack([(a == b) | ((a != a) & (b != b)) for a, b in zip(starts, twice)]).all()


def not_neutral(source: Source) -> Finding:
    message = "The initial value of lax.reduce is not neutral, and how often XLA uses it depends on the shape."
    remedy = "Start from a neutral constant, such as 0 for a sum, and combine the result with your value."
    return Finding("error", "initial-value", source, message, remedy)
