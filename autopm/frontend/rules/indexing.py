"""Rules for gathers, scatters and dynamic slices.

Most become a `take` or a `put` at single points. The choice depends only on sizes, and never on how the indices
were computed.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from jax import lax

from autopm.frontend import pointwise
from autopm.frontend.builder import Builder
from autopm.frontend.importer import emit, expand
from autopm.frontend.pointwise import Access
from autopm.frontend.registry import Equation, rule
from autopm.runtime import blocks
from planner.ir import make, ops
from planner.ir.tensor import Tensor
from planner.sharding.layout import Shape
from planner.sharding.scale import SHORT

Mode = lax.GatherScatterMode
COMBINES = {"": "set", "add": "sum", "sub": "sub", "mul": "prod", "max": "max", "min": "min"}
SCATTERS = [f"scatter-{name}".rstrip("-") for name in COMBINES]
HOW = (
    "whichever is cheapest: local on a replicated table, masked if the indices are few, or with a halo and strays"
)


def _access(
    grid: Shape, rows: Shape, window_dims: Sequence[int], collapsed: Sequence[int], addressed: Sequence[int],
    batches: dict[int, int], clamps: bool,
) -> Access:  # fmt: skip
    """Converts the dimension numbers of a gather or scatter into an `Access`.

    Args:
        grid: The shape of the array that is indexed.
        rows: The shape of the gather's result, or of the scatter's updates.
        window_dims: The dimensions of `rows` that run along a window.
        collapsed: The dimensions of the grid that have no window dimension.
        addressed: The dimension of the grid that each entry of an index vector addresses.
        batches: Maps the batching dimensions of the grid to those of the index vectors.
        clamps: Whether a window that is out of range is moved into range, rather than dropped or filled.
    """
    point_dims = tuple(dim for dim in range(len(rows)) if dim not in window_dims)
    windows = iter(window_dims)
    row_dims = tuple(
        point_dims[batches[dim]] if dim in batches else None if dim in collapsed else int(next(windows))
        for dim in range(len(grid))
    )
    sizes = tuple(1 if row_dim is None else rows[row_dim] for row_dim in row_dims)
    return Access(rows, sizes, row_dims, point_dims, tuple(map(int, addressed)), clamps)


def _write(
    builder: Builder,
    grid: Tensor,
    values: Tensor,
    starts: Sequence[Tensor],
    access: Access,
    how: str,
    stacked: bool,
) -> list[Tensor]:
    """Scatters `values` into `grid`. If `stacked`, `starts` is one array of index vectors, not one per axis."""
    if not values.size or not grid.size:
        return [grid]
    if how == "set":  # overlapping windows are written one after the other, so order the rows by window
        order = [*access.point_dims, *(dim for dim in range(values.ndim) if dim not in access.point_dims)]
        values = make.transpose(builder, values, order)
        access = access._replace(
            rows=values.shape,
            row_dims=tuple(dim if dim is None else order.index(dim) for dim in access.row_dims),
            point_dims=tuple(range(len(access.point_dims))),
        )
    return expand(builder, pointwise.scatter, grid, values, *starts, access=access, stacked=stacked, how=how)


@rule("gather", how=HOW, always=True)
def gather(builder: Builder, equation: Equation) -> list[Tensor] | None:
    (grid, vectors), params = equation.inputs, equation.params
    numbers, clamps = params["dimension_numbers"], params["mode"] != Mode.FILL_OR_DROP
    if not grid.size:
        return None
    batches = dict(zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims))
    access = _access(
        grid.shape,
        equation.shape,
        numbers.offset_dims,
        numbers.collapsed_slice_dims,
        numbers.start_index_map,
        batches,
        clamps,
    )
    if _is_trivial(builder, grid, access, math.prod(equation.shape)):
        return None
    fill = (
        None
        if clamps or blocks.is_key(grid.dtype)
        else np.asarray(params["fill_value"]).astype(grid.dtype).tobytes()
    )
    return expand(builder, pointwise.gather, grid, vectors, access=access, stacked=True, fill=fill)


@rule(*SCATTERS, how=HOW + "; a set may take [one exchange](sorts.md), and its last write wins", always=True)
def scatter(builder: Builder, equation: Equation) -> list[Tensor] | None:
    (grid, vectors, values), params = equation.inputs, equation.params
    numbers, how = params["dimension_numbers"], COMBINES[equation.primitive.name[len("scatter-") :]]
    if how == "set" and params["update_jaxpr"] is not None:
        return None
    access = _access(
        grid.shape,
        values.shape,
        numbers.update_window_dims,
        numbers.inserted_window_dims,
        numbers.scatter_dims_to_operand_dims,
        dict(zip(numbers.operand_batching_dims, numbers.scatter_indices_batching_dims)),
        params["mode"] == Mode.CLIP,
    )
    if _is_trivial(builder, grid, access, vectors.size, values.size):
        return None
    return _write(builder, grid, values, [vectors], access, how, stacked=True)


@rule(
    "dynamic_slice",
    "dynamic_update_slice",
    how="local along a buffer's short dimensions; otherwise like a gather or scatter",
)
def dynamic_slice(builder: Builder, equation: Equation) -> Sequence[Tensor]:
    """Stays a slice if the dimensions that it spans fully are large, as when it picks one snapshot of a buffer."""
    grid, updating = equation.inputs[0], equation.primitive.name != "dynamic_slice"
    window, starts = equation.inputs[1].shape if updating else equation.shape, equation.inputs[1 + updating :]
    dims = tuple(range(grid.ndim))
    labels = tuple(dim if window[dim] == grid.shape[dim] else None for dim in dims)
    if builder.scale.is_large(math.prod(window[dim] for dim in labels if dim is not None)) and all(window):
        return emit(builder, equation, ops.DynamicUpdateSlice() if updating else ops.DynamicSlice())
    access = _access(grid.shape, window, dims, (), dims, {}, clamps=True)
    if updating:
        return _write(builder, grid, equation.inputs[1], starts, access, "set", stacked=False)
    return expand(builder, pointwise.gather, grid, *starts, access=access, stacked=False)


@rule(pointwise.take_p.name, how="", always=True)
def take(builder: Builder, equation: Equation) -> Tensor:
    return make.take(builder, equation.inputs[0], equation.inputs[1:], equation.params["passed"], equation.shape)


@rule(pointwise.put_p.name, how="", always=True)
def put(builder: Builder, equation: Equation) -> Sequence[Tensor]:
    return emit(builder, equation, ops.Put(equation.params["passed"], equation.params["combine"]))


def _is_trivial(builder: Builder, grid: Tensor, access: Access, *sizes: int) -> bool:
    """Whether a gather or scatter is small enough to be left to XLA.

    One that picks components is always translated, so that it becomes the same move in a short piece of an array
    as in a long one.
    """
    picks = len(access.addressed) == 1 and grid.shape[access.addressed[0]] <= SHORT and grid.ndim > 1
    return not picks and builder.scale.is_small(max(grid.size, *sizes))
