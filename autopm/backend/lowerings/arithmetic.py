"""Lowerings of elementwise functions, reductions, tensor products and cumulative sums."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from jax import Array, lax

from autopm import compat
from autopm.backend.registry import lowering
from autopm.runtime import lines
from autopm.runtime.blocks import masked
from autopm.runtime.combine import BINARY
from planner.ir import ops
from planner.ir.primitive import Primitive
from planner.sharding.reductions import identity

# XLA gives a product with a small result to one thread, so its rows are summed in up to this many parts.
SUM_PARTS = 4
# The primitives whose function in `lax` has another name.
_BY_NAME: dict[str, Callable[..., Array]] = {
    "add_any": lax.add,
    "and": lax.bitwise_and,
    "or": lax.bitwise_or,
    "xor": lax.bitwise_xor,
    "not": lax.bitwise_not,
}


def applied(function: str, primitive: Primitive | None, dtype: Any, operands: Sequence[Array]) -> Array:
    """Apply an elementwise function, described as in `ops.Elementwise`, whose result has this `dtype`."""
    if primitive:
        return compat.bind(primitive.handle, primitive.params, *operands)[0]
    if function == "convert_element_type":
        return compat.converted(operands[0], dtype)
    if function == "bitcast_convert_type":
        return lax.bitcast_convert_type(operands[0], dtype)
    return (_BY_NAME.get(function) or getattr(lax, function))(*operands)


@lowering(ops.Elementwise)
def elementwise(op: ops.Elementwise, *operands: Array) -> Array:
    return applied(op.function, op.primitive, op.output.dtype, operands)


@lowering(ops.Reduce)
def reduce(op: ops.Reduce, block: Array) -> Array:
    clean = masked(block, op.inputs[0].layout, op.axes, identity(op.how, block.dtype))
    return getattr(lax, f"reduce_{op.how}")(clean, op.axes)


@lowering(ops.Dot)
def dot(op: ops.Dot, *operands: Array) -> list[Array]:
    params = {**op.primitive.params, "dimension_numbers": (op.contracted, op.batch)}
    if op.inputs[0].dtype == op.inputs[1].dtype == op.output.dtype:  # A pass may have widened all three.
        params["preferred_element_type"] = op.output.dtype
    clean = (
        masked(block, tensor.layout, dims, 0) for block, tensor, dims in zip(operands, op.inputs, op.contracted)
    )
    if not _sums_many_rows(op) or (parts := math.gcd(len(operands[0]), SUM_PARTS)) == 1:
        return compat.bind(op.primitive.handle, params, *clean)
    # Without the barrier, XLA would compute an operand a second time in the new shape.
    batches = (x.reshape(parts, -1, x.shape[1]) for x in lax.optimization_barrier(tuple(clean)))
    params["dimension_numbers"] = ((1,), (1,)), ((0,), (0,))
    return [compat.bind(op.primitive.handle, params, *batches)[0].sum(0)]


def _sums_many_rows(op: ops.Dot) -> bool:
    """Whether the op is `a.T @ b` with a result that is small beside the rows, as the gradient of a layer is."""
    is_by_rows = op.contracted == ((0,), (0,)) and not op.batch[0] and all(x.ndim == 2 for x in op.inputs)
    is_small = SUM_PARTS * op.output.size <= op.inputs[0].layout.local_shape[0] if is_by_rows else False
    return is_small and op.output.dtype.name in ("float32", "float64")


@lowering(ops.Cumulative)
def cumulative(op: ops.Cumulative, block: Array) -> Array:
    return lines.scan_block(block, op.output.layout, op.axis, op.how, op.reverse)


@lowering(ops.CombinePrefix)
def combine_prefix(op: ops.CombinePrefix, totals: Array, prefix: Array) -> Array:
    return lines.with_prefix(totals, prefix, op.output.layout, op.axis, op.how, op.reverse)


@lowering(ops.Combine)
def combine(op: ops.Combine, grid: Array, total: Array) -> Array:
    return BINARY[op.how](grid, total)
