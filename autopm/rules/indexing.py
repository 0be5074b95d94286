"""Gathers, scatters and dynamic slices. What they become depends on sizes alone, never on how indices arose."""

from __future__ import annotations

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from autopm import compat
from autopm.rules.registry import Equation, lowering, rule
from autopm.runtime import blocks, indexing, movement
from autopm.runtime.combine import identity, with_total
from autopm.tracing import components, ops, pointwise
from autopm.tracing.builder import Builder
from autopm.tracing.importer import bound, expand
from autopm.tracing.pieces import merged_puts
from autopm.tracing.pointwise import Access
from planner.graph import Op, Tensor
from planner.layout import Shape
from planner.signature import Einsum, Indexing, labels_against

Mode = lax.GatherScatterMode
COMBINES = {"": "set", "add": "sum", "sub": "sub", "mul": "prod", "max": "max", "min": "min"}
SCATTERS = [f"scatter-{name}".rstrip("-") for name in COMBINES]
HOW = "by cost: local to a replicated table, masked for few indices, or by halo with strays routed"


def _access(
    grid: Shape, rows: Shape, window_dims: Sequence[int], collapsed: Sequence[int], addressed: Sequence[int],
    batches: dict[int, int], clamps: bool,
) -> Access:  # fmt: skip
    """`batches` maps batching dimensions of the grid to those of the index vectors."""
    point_dims = tuple(dim for dim in range(len(rows)) if dim not in window_dims)
    windows = iter(window_dims)
    row_dims = tuple(
        point_dims[batches[dim]] if dim in batches else None if dim in collapsed else int(next(windows))
        for dim in range(len(grid))
    )
    sizes = tuple(1 if row_dim is None else rows[row_dim] for row_dim in row_dims)
    return Access(rows, sizes, row_dims, point_dims, tuple(map(int, addressed)), clamps)


def _known_start(builder: Builder, grid: Shape, starts: Sequence[Tensor], access: Access) -> Shape | None:
    """Where the window is, if there is only one and it lies in bounds at a place that is known now."""
    if any(access.rows[dim] != 1 for dim in access.point_dims) or not all(t in builder.values for t in starts):
        return None
    given = dict(zip(access.addressed, (int(value) for t in starts for value in builder.values[t].flat)))
    wanted = tuple(given.get(dim, 0) for dim in range(len(grid)))
    start = tuple(min(max(at, 0), extent - size) for at, extent, size in zip(wanted, grid, access.sizes))
    return start if access.clamps or start == wanted else None


def _read(
    builder: Builder, grid: Tensor, starts: Sequence[Tensor], access: Access, **options: object
) -> list[Tensor]:
    start = _known_start(builder, grid.shape, starts, access)
    if start is None or builder.scale.is_small(math.prod(access.rows)):
        return expand(builder, pointwise.gather, grid, *starts, access=access, **options)
    for dim, (at, size) in enumerate(zip(start, access.sizes)):
        grid = ops.sliced(builder, grid, dim, at, size)
    return [ops.reshape(builder, grid, access.rows)]


def _write(
    builder: Builder,
    grid: Tensor,
    values: Tensor,
    starts: Sequence[Tensor],
    access: Access,
    how: str,
    stacked: bool,
) -> list[Tensor]:
    if not values.size or not grid.size:
        return [grid]
    scale, start = builder.scale, _known_start(builder, grid.shape, starts, access)
    if start is not None and scale.is_large(values.size) and not blocks.is_key(grid.dtype):
        return expand(builder, pointwise.place, grid, values, access=access, start=start, how=how)
    if how == "set":  # windows that overlap are written one after the other, so rows go by window
        order = [*access.point_dims, *(dim for dim in range(values.ndim) if dim not in access.point_dims)]
        values = ops.transpose(builder, values, order)
        access = access._replace(
            rows=values.shape,
            row_dims=tuple(dim if dim is None else order.index(dim) for dim in access.row_dims),
            point_dims=tuple(range(len(access.point_dims))),
        )
    passed = math.prod(size for size, extent in zip(access.sizes, grid.shape) if size == extent)
    few = scale.is_small(values.size // passed) and not (scale.is_small(passed) and scale.is_large(values.size))
    how = "set last" if how == "set" and not few else how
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
    if picks := components.chosen(builder, grid, vectors, access):
        return [components.picked(builder, grid, picks)]
    if builder.scale.is_small(max(grid.size, math.prod(equation.shape))):
        return None
    fill = (
        None
        if clamps or blocks.is_key(grid.dtype)
        else np.asarray(params["fill_value"]).astype(grid.dtype).tobytes()
    )
    return _read(builder, grid, [vectors], access, stacked=True, fill=fill)


@rule(*SCATTERS, how=HOW + "; of several sets the last stays", always=True)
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
    if (picks := components.chosen(builder, grid, vectors, access)) and picks.is_distinct:
        return [components.updated(builder, grid, values, picks, how)]
    if builder.scale.is_small(max(grid.size, vectors.size, values.size)):
        return None
    return _write(builder, grid, values, [vectors], access, how, stacked=True)


@rule(
    "dynamic_slice",
    "dynamic_update_slice",
    how="local along a buffer's short dimensions; else as gather or scatter",
)
def dynamic_slice(builder: Builder, equation: Equation) -> Sequence[Tensor]:
    grid, updating = equation.inputs[0], equation.primitive.name != "dynamic_slice"
    window, starts = equation.inputs[1].shape if updating else equation.shape, equation.inputs[1 + updating :]
    dims = tuple(range(grid.ndim))
    labels = tuple(dim if window[dim] == grid.shape[dim] else None for dim in dims)
    if builder.scale.is_large(math.prod(window[dim] for dim in labels if dim is not None)) and all(window):
        signature = Einsum((labels,) * (1 + updating) + ((),) * len(starts), (labels,))
        return bound(builder, equation, signature, equation.primitive.name)
    access = _access(grid.shape, window, dims, (), dims, {}, clamps=True)
    if updating:
        return _write(builder, grid, equation.inputs[1], starts, access, "set", stacked=False)
    return _read(builder, grid, starts, access, stacked=False)


@lowering("dynamic_slice", "dynamic_update_slice")
def lower_dynamic_slice(op: Op, *operands: Array) -> list[Array]:
    # XLA clamps the start along a dimension that is taken in full to 0, in a block as in the whole.
    sizes = {"slice_sizes": op.output.layout.local_shape} if op.kind == "dynamic_slice" else {}
    return compat.bind(op.params["primitive"], {**op.params["params"], **sizes}, *operands)


@rule(pointwise.take_p.name, how="", always=True)
def take(builder: Builder, equation: Equation) -> tuple[Tensor, ...]:
    (grid, *indices), passed, rows = equation.inputs, equation.params["passed"], equation.shape
    signature: Einsum | Indexing = Indexing(passed)
    if builder.scale.is_small(grid.size):
        signature = Einsum((passed, *(labels_against(t.shape, rows) for t in indices)), (tuple(range(len(rows))),))
    return builder.add("take", equation.inputs, equation.results, signature, {"passed": passed})


@rule(pointwise.put_p.name, how="", always=True)
def put(builder: Builder, equation: Equation) -> Tensor:
    passed = equation.params["passed"]
    signature = Indexing(passed, equation.params["combine"])
    (result,) = builder.add("put", equation.inputs, equation.results, signature, {"passed": passed})
    return merged_puts(builder, result) or result


@lowering("take")
def lower_take(op: Op, grid: Array, *indices: Array) -> Array:
    local, inside = indexing.localised(indices, op.inputs[0].layout, op.params["passed"])
    found = indexing.take(grid, local, op.params["passed"], op.output.layout.local_shape)
    return found if inside is None else jnp.where(inside, found, np.zeros((), found.dtype))


@lowering("put")
def lower_put(op: Op, grid: Array, *per_row: Array) -> Array:
    assert isinstance(op.signature, Indexing)
    (*indices, valid, values), passed = per_row, op.signature.passed
    local, inside = indexing.localised(indices, op.inputs[0].layout, passed)
    real = blocks.real_elements(op.inputs[-1].layout, (dim for dim in range(values.ndim) if dim not in passed))
    for mask in (inside, real):
        valid = valid if mask is None else valid & mask
    return indexing.put(
        indexing.counted_once(grid, op.output.layout), local, valid, values, passed, op.signature.combine
    )


@lowering("halo_fill")
def lower_halo_fill(op: Op, block: Array) -> Array:
    return movement.fill_halo(block, op.params["frame"])


@lowering("halo_fold")
def lower_halo_fold(op: Op, wide: Array) -> Array:
    return movement.fold_halo(wide, op.params["frame"], op.params["combine"])


@lowering("identity")
def lower_identity(op: Op) -> Array:
    return jnp.full(op.output.layout.local_shape, identity(op.params["combine"], op.output.dtype))


@lowering("combine")
def lower_combine(op: Op, grid: Array, total: Array) -> Array:
    return with_total(grid, total, op.params["combine"])
