"""Lowerings of dynamic slices, and of the takes and puts that are not part of a particle region."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from autopm.backend.registry import lowering
from autopm.runtime import blocks, indexing
from planner.ir import ops
from planner.ir.graph import Op


@lowering(ops.Take)
def take(op: ops.Take, grid: Array, *indices: Array) -> Array:
    local, inside = indexing.local_indices(indices, op.inputs[0].layout, op.passed)
    found = indexing.take(grid, local, op.passed, op.output.layout.local_shape)
    return found if inside is None else jnp.where(inside, found, np.zeros((), found.dtype))


@lowering(ops.Put)
def put(op: ops.Put, grid: Array, *per_row: Array) -> Array:
    *indices, valid, values = per_row
    local, inside = indexing.local_indices(indices, op.inputs[0].layout, op.passed)
    real = blocks.real_elements(op.rows.layout, (dim for dim in range(values.ndim) if dim not in op.passed))
    for mask in (inside, real):
        valid = valid if mask is None else valid & mask
    return indexing.put(indexing.counted_once(grid, op.output.layout), local, valid, values, op.passed, op.how)


# A split dimension is always taken in full, and XLA clamps the start along such a dimension to 0. So the global
# starts are right for each block too.


@lowering(ops.DynamicSlice)
def dynamic_slice(op: Op, buffer: Array, *starts: Array) -> Array:
    return lax.dynamic_slice(buffer, starts, op.output.layout.local_shape, allow_negative_indices=False)


@lowering(ops.DynamicUpdateSlice)
def dynamic_update_slice(_: Op, buffer: Array, window: Array, *starts: Array) -> Array:
    return lax.dynamic_update_slice(buffer, window, starts, allow_negative_indices=False)
