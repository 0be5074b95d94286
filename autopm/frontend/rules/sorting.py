"""Rules for sorts, searches and `top_k`. Ties, signed zeros and NaN are ordered as on one device.

A *line* is one of the independent vectors along the sorted dimension.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from autopm import compat
from autopm.frontend.builder import Builder
from autopm.frontend.importer import bound, emit, expand
from autopm.frontend.registry import Equation, rule
from autopm.runtime.blocks import is_key
from planner.ir import ops
from planner.ir.dims import Einsum, Labels
from planner.ir.tensor import Tensor

# With at least this many lines for each device, giving each device whole lines balances the load well enough.
LINES_PER_DEVICE = 4
# If a line has at least this many times k elements, the k largest are selected first and only they are sorted.
SELECTION_RATIO = 4


def _whole_along(rank: int, dim: int) -> Labels:
    """Labels that keep `dim` whole, and let the other dimensions be split."""
    return tuple(None if other == dim else other for other in range(rank))


@rule("sort", how="local along a whole dimension; along a split one, exact splitters and one exchange")
def sort(builder: Builder, equation: Equation) -> Sequence[Tensor]:
    dim, rank, count = int(equation.params["dimension"]), len(equation.shape), len(equation.inputs)
    if any(is_key(tensor.dtype) for tensor in equation.inputs):
        return bound(builder, equation, Einsum(*[(_whole_along(rank, dim),) * count] * 2))  # type: ignore[arg-type]
    return emit(builder, equation, ops.Sort(dim, equation.params["num_keys"], equation.params["is_stable"]))


def search_by_counting(builder: Builder, equation: Equation) -> list[Tensor] | None:
    """Translates a call of `jnp.searchsorted` with the method "sort" or "compare_all". Returns None for any other.

    Both count the entries before each query, even in a table that is not sorted. A binary search in the sorted
    table gives the same, and sends each query once. Sorting a table that is in order already sends nothing.
    """
    inputs = equation.inputs
    if equation.params.get("name") != "searchsorted" or len(inputs) != 2 or inputs[0].ndim != 1:
        return None
    if builder.settings.mesh.size == 1 or any(builder.scale.is_small(tensor.size) for tensor in inputs):
        return None
    # The name proves nothing, and `vmap` keeps it. So the body is compared with those that JAX would trace.
    body = str(compat.opened(compat.expanded(equation.params["jaxpr"]))[0])
    types = [jax.ShapeDtypeStruct(*tensor.type) for tensor in inputs]
    for method, side in itertools.product(("sort", "compare_all"), ("left", "right")):
        if f"searchsorted_{method}" in body:
            with compat.keeping(tensor.dtype for tensor in inputs):
                (call,) = compat.trace(functools.partial(jnp.searchsorted, side=side, method=method), *types).eqns
            if str(compat.opened(call.params["jaxpr"])[0]) == body:
                return expand(builder, _search_after_sorting, *inputs, side=side)
    return None


def _search_after_sorting(table: Array, queries: Array, side: str) -> list[Array]:
    return [jnp.searchsorted(jnp.sort(table), queries, side=side)]


def _by_lines(builder: Builder, equation: Equation, dim: int) -> Sequence[Tensor] | None:
    """Gives each device whole lines. Returns None if there are too few lines to balance the devices."""
    (x,) = equation.inputs
    if x.size // x.shape[dim] < LINES_PER_DEVICE * builder.settings.mesh.size:
        return None
    return bound(builder, equation, Einsum((_whole_along(x.ndim, dim),), (_whole_along(x.ndim, dim),) * 2))


@rule("top_k", how="the top k of each block's top k; for a large k, by whole lines, or by a threshold and a sort")
def top_k(builder: Builder, equation: Equation) -> Sequence[Tensor]:
    (x,), k = equation.inputs, equation.params["k"]
    dim = int(equation.params["axis"]) % x.ndim
    if k * builder.settings.mesh.size**2 > x.shape[dim]:  # all devices' candidates would outnumber a block
        return _by_lines(builder, equation, dim) or expand(builder, _largest, x, k=k, dim=dim)
    return emit(builder, equation, ops.TopK(k, dim))


def _largest(x: Array, k: int, dim: int) -> list[Array]:
    """`top_k` written as a sort. Floats are sorted as integers of the same order, which ranks NaN and -0 too."""

    def ordered_bits(bits: Array) -> Array:
        return jnp.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)

    floating = jnp.issubdtype(x.dtype, jnp.floating)
    keys = ordered_bits(lax.bitcast_convert_type(x, np.dtype(f"int{8 * x.dtype.itemsize}"))) if floating else x
    keys, indices = ~keys, lax.broadcasted_iota(np.int32, x.shape, dim)
    if SELECTION_RATIO * k <= x.shape[dim] and jnp.issubdtype(keys.dtype, jnp.integer):
        keys, indices = _select_smallest(keys, indices, k, dim)
    keys, indices = (lax.slice_in_dim(each, 0, k, axis=dim) for each in lax.sort((keys, indices), dim))
    return [lax.bitcast_convert_type(ordered_bits(~keys), x.dtype) if floating else ~keys, indices]


def _select_smallest(keys: Array, indices: Array, k: int, dim: int) -> list[Array]:
    """The k smallest keys and their indices, in their original order.

    A bisection finds the threshold, so only counts and the k chosen elements are sent between devices.
    """

    def kth_smallest(values: Array, among: Array | bool, count: Array | int) -> Array:
        def bisect(_: Array, ends: tuple[Array, Array]) -> tuple[Array, Array]:
            low, high = ends
            middle = (low & high) + ((low ^ high) >> 1)
            is_enough = (among & (values <= middle)).sum(dim, np.int32, keepdims=True) >= count
            return jnp.where(is_enough, low, middle + 1), jnp.where(is_enough, middle, high)

        info, shape = np.iinfo(values.dtype), (*values.shape[:dim], 1, *values.shape[dim + 1 :])
        ends = jnp.full(shape, info.min, values.dtype), jnp.full(shape, info.max, values.dtype)
        return lax.fori_loop(0, info.bits, bisect, ends)[1]

    last = kth_smallest(keys, True, k)
    ties = k - (keys < last).sum(dim, np.int32, keepdims=True)
    chosen = (keys < last) | ((keys == last) & (indices <= kth_smallest(indices, keys == last, ties)))
    places = jnp.where(chosen, jnp.cumsum(chosen, dim, np.int32) - 1, k)
    at = [places if d == dim else lax.broadcasted_iota(np.int32, keys.shape, d) for d in range(keys.ndim)]
    shape = (*keys.shape[:dim], k, *keys.shape[dim + 1 :])
    # Each place gets one value. A maximum is used, as a set would need a second pass and a sum an overflow check.
    return [
        jnp.full(shape, np.iinfo(x.dtype).min, x.dtype).at[tuple(at)].max(x, mode="drop") for x in (keys, indices)
    ]


@rule("approx_top_k", how="line by line; for few lines the exact `top_k`, in which ties go to the lower index")
def approx_top_k(builder: Builder, equation: Equation) -> Sequence[Tensor]:
    (x,), largest = equation.inputs, equation.params["is_max_k"]
    dim = int(equation.params["reduction_dimension"]) % x.ndim
    return _by_lines(builder, equation, dim) or expand(
        builder, _extremes, x, k=equation.shape[dim], dim=dim, largest=largest
    )


def _extremes(x: Array, k: int, dim: int, largest: bool) -> list[Array]:
    values, indices = lax.top_k(x if largest else -x, k, axis=dim)
    return [values if largest else -values, indices]
