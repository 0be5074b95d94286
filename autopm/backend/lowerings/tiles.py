"""The lowering of a loop over tiles of a device's rows."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from autopm import compat
from autopm.backend.registry import Scope, lowering
from autopm.runtime.blocks import real_elements
from autopm.runtime.combine import BINARY, identity
from planner.ir.tensor import Tensor
from planner.kernel.program import index_type
from planner.lower.tiles.loop import TileLoop, TileResult


@lowering(TileLoop, with_scope=True)
def tile_loop(scope: Scope, op: TileLoop, *blocks: Array) -> list[Array]:
    inputs, grids = blocks[: len(op.row_dims)], iter(blocks[len(op.row_dims) :])
    rows, tile, is_grid = op.rows.local_size, op.tile, [each == TileResult(None) for each in op.results]
    dtype = index_type(2 * op.rows.shape[0])

    def step(totals: list[Array], first_new: Array) -> tuple[list[Array], None]:
        start = lax.min(first_new, np.asarray(rows - tile, dtype))

        def own(block: Array, dim: int) -> Array:
            return lax.dynamic_slice_in_dim(block, start, tile, dim, allow_negative_indices=False)

        mask = start + lax.iota(dtype, tile) >= first_new
        mask = mask if is_real is None else mask & own(is_real, 0)
        painted = (total for total, flag in zip(totals, is_grid) if flag)
        parts = scope.emitter.run(op.bodies[0], [mask, *map(own, inputs, op.row_dims), *painted], scope.env)
        return [_with_tile(*each, start) for each in zip(totals, parts, op.results)], None

    with compat.keeping([dtype]):
        is_real = real_elements(op.rows)
        outputs = zip(is_grid, op.outputs, op.results)
        empty = [next(grids) if flag else _empty(tensor, result) for flag, tensor, result in outputs]
        totals, _ = lax.scan(step, empty, lax.iota(dtype, op.trips) * np.asarray(tile, dtype))
    return [total.astype(tensor.dtype) for total, tensor in zip(totals, op.outputs)]


def _empty(tensor: Tensor, result: TileResult) -> Array:
    """An output before the first tile. Numbers of half precision are summed in single precision."""
    if not result.reduction:
        return jnp.zeros(tensor.layout.local_shape, tensor.dtype)
    dtype = np.dtype(np.float32) if tensor.dtype.name in ("float16", "bfloat16") else tensor.dtype
    return jnp.full(tensor.layout.local_shape, identity(result.reduction, dtype), dtype)


def _with_tile(total: Array, part: Array, result: TileResult, start: Array) -> Array:
    if result.dim is not None:
        return lax.dynamic_update_slice_in_dim(total, part, start, result.dim, allow_negative_indices=False)
    return BINARY[result.reduction](total, part.astype(total.dtype)) if result.reduction else part
