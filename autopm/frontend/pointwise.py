"""Rewrites any gather or scatter as a `take` or `put` of single elements at indices that are in bounds.

Windows and out-of-bounds modes become elementwise arithmetic on the indices. The functions here are ordinary JAX
code, which the rules trace. The two primitives then become ops of the graph.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive

from autopm.runtime.blocks import along, is_key
from planner.sharding.layout import Shape

take_p, put_p = Primitive("autopm_take"), Primitive("autopm_put")
take_p.def_abstract_eval(lambda grid, *_, passed, rows: jax.core.ShapedArray(rows, grid.dtype))
put_p.def_abstract_eval(lambda grid, *_, passed, combine: jax.core.ShapedArray(grid.shape, grid.dtype))


class Access(NamedTuple):
    """The dimension numbers of a gather or scatter, which accesses a window of the *grid* at each start index.

    Attributes:
        rows: The shape of the gathered result, or of the scattered values.
        sizes: The size of the window along each dimension of the grid.
        row_dims: For each dimension of the grid, the dimension of `rows` that runs along it, or `None`.
        point_dims: The dimensions of `rows` that enumerate the start indices.
        addressed: The dimension of the grid that each component of a start index applies to.
        clamps: Whether a start that is out of bounds is clamped. If not, its row is dropped or filled.
    """

    rows: Shape
    sizes: Shape
    row_dims: tuple[int | None, ...]
    point_dims: tuple[int, ...]
    addressed: tuple[int, ...]
    clamps: bool


def points(
    grid: Shape, starts: Sequence[Array], access: Access
) -> tuple[list[Array], tuple[int | None, ...], Array]:
    """Turns windows into single points, and returns three things.

    The first is an index array for each indexed dimension of the grid. The second has, for each dimension that is
    taken whole, the dimension of the rows that it passes to, and `None` for the indexed ones. The third is a mask
    of the rows that are in bounds.
    """
    rank = len(access.rows)
    given = dict(zip(access.addressed, starts))
    indices, passed, inside = [], [], [jnp.ones((1,) * rank, bool)]
    for dim, (extent, size, row_dim) in enumerate(zip(grid, access.sizes, access.row_dims)):
        dtype = np.int32 if extent < 2**31 else jax.dtypes.canonicalize_dtype(np.int64)
        index = None
        if dim in given:
            start = given[dim].astype(np.int32) if given[dim].dtype.itemsize < 4 else given[dim]
            last = np.asarray(min(extent - size, np.iinfo(start.dtype).max), start.dtype)
            clamped = lax.clamp(np.zeros((), start.dtype), start, last)
            inside += [] if access.clamps else [clamped == start]
            index = clamped.astype(dtype)
        passed.append(row_dim if size == extent else None)
        if passed[-1] is None:
            if row_dim is not None:
                window = along(lax.iota(dtype, size), row_dim, rank)
                index = window if index is None else index + window
            indices.append(jnp.zeros((1,) * rank, dtype) if index is None else index)
    return indices, tuple(passed), functools.reduce(jnp.logical_and, inside[1:] or inside)


def components(starts: Sequence[Array], access: Access, stacked: bool) -> list[Array]:
    """Returns each component of the start indices, reshaped to the rank of the rows.

    `starts` holds either a scalar for each component, or one array in which they are `stacked` along the last
    axis.
    """
    shape = [size if dim in access.point_dims else 1 for dim, size in enumerate(access.rows)]
    return [start.reshape(shape) for start in (jnp.unstack(starts[0], axis=-1) if stacked else starts)]


def _with_an_index(
    grid: Array, indices: list[Array], passed: tuple[int | None, ...], rank: int
) -> tuple[Any, ...]:
    """Gives the grid a leading dimension of length one to index, if none of its dimensions is indexed."""
    return (
        (grid, indices, passed) if indices else (grid[None], [jnp.zeros((1,) * rank, np.int32)], (None, *passed))
    )


def take(grid: Array, indices: list[Array], passed: tuple[int | None, ...], rows: Shape) -> Array:
    if is_key(grid.dtype):
        data = jax.random.key_data(grid)
        words = take(data, [index[..., None] for index in indices], (*passed, len(rows)), (*rows, data.shape[-1]))
        return jax.random.wrap_key_data(words, impl=jax.random.key_impl(grid))
    grid, indices, passed = _with_an_index(grid, indices, passed, len(rows))
    return take_p.bind(grid, *indices, passed=passed, rows=rows)


def put(
    grid: Array, indices: list[Array], valid: Array, values: Array, passed: tuple[int | None, ...], how: str
) -> Array:
    if is_key(grid.dtype):
        data, new = jax.random.key_data(grid), jax.random.key_data(values)
        words = put(data, [i[..., None] for i in indices], valid[..., None], new, (*passed, values.ndim), how)
        return jax.random.wrap_key_data(words, impl=jax.random.key_impl(grid))
    if grid.dtype == bool:
        how = {"sum": "max", "prod": "min"}.get(how, how)
    wide, indices, passed = _with_an_index(grid, indices, passed, values.ndim)
    return put_p.bind(wide, *indices, valid, values, passed=passed, combine=how).reshape(grid.shape)


def gather(grid: Array, *starts: Array, access: Access, stacked: bool, fill: Any = None) -> Array:
    if not access.clamps and starts[0].dtype == np.int64 and max(grid.shape) < 2**31:
        # JAX narrows an index before it checks the bounds, so index 2³² + 1 reads element 1.
        starts = (starts[0].astype(np.int32),)
    indices, passed, valid = points(grid.shape, components(starts, access, stacked), access)
    found = take(grid, indices, passed, access.rows)
    if access.clamps:
        return found
    if is_key(grid.dtype):
        data = jnp.where(valid[..., None], jax.random.key_data(found), np.uint32(2**32 - 1))
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(grid))
    return jnp.where(valid, found, np.frombuffer(fill, grid.dtype)[0])


def scatter(grid: Array, values: Array, *starts: Array, access: Access, stacked: bool, how: str) -> Array:
    indices, passed, valid = points(grid.shape, components(starts, access, stacked), access)
    return put(grid, indices, valid, -values if how == "sub" else values, passed, "sum" if how == "sub" else how)
