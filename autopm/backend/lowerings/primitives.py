"""Lowerings of primitives that are bound again, of top-k, and of maps of any op over rows."""

from __future__ import annotations

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from autopm import compat
from autopm.backend.registry import lower, lowering
from autopm.runtime.blocks import is_key, is_real, masked, on_first_device, position
from planner.ir import ops
from planner.ir.tensor import Tensor
from planner.sharding.layout import Layout
from planner.sharding.reductions import identity


@lowering(ops.Bind)
def bind(op: ops.Bind, *operands: Array) -> list[Array]:
    with jax.threefry_partitionable(op.primitive.is_partitionable):
        return compat.bind(op.primitive.handle, op.primitive.params, *operands)


@lowering(ops.CustomReduce)
def custom_reduce(op: ops.CustomReduce, *operands: Array) -> list[Array]:
    # Without a barrier XLA reduces an all-to-all's pieces one by one, and loses or repeats the initial value.
    count = len(op.outputs)
    return bind(op, *lax.optimization_barrier(operands[:count]), *operands[count:])


@lowering(ops.Linalg)
def linalg(op: ops.Linalg, *operands: Array) -> list[Array]:
    # Iterative solvers may never converge on the garbage in the padding.
    return bind(op, *(masked(block, tensor.layout, None, 0) for block, tensor in zip(operands, op.inputs)))


@lowering(ops.TopK)
def top_k(op: ops.TopK, block: Array) -> list[Array]:
    """Return the largest elements of this device's block, with their global indices."""
    layout, dim = op.inputs[0].layout, op.axis
    values, indices = lax.top_k(masked(block, layout, [dim], _lowest_value(block.dtype)), op.k, axis=dim)
    if axes := layout.axes_of(dim):
        indices += position(layout.mesh, axes) * np.int32(block.shape[dim])
    return [values, indices]


@lowering(ops.MergeTopK)
def merge_top_k(op: ops.MergeTopK, values: Array, indices: Array) -> list[Array]:
    values, winners = lax.top_k(values, op.k, axis=op.axis)
    found = values, jnp.take_along_axis(indices, winners, op.axis)
    return [on_first_device(block, tensor.layout) for block, tensor in zip(found, op.outputs)]


def _lowest_value(dtype: np.dtype) -> np.ndarray:
    """Return what `top_k` ranks last. It orders floats by sign and bits, so a negative NaN is below -inf."""
    if jnp.issubdtype(dtype, jnp.floating):
        return np.array(-1, f"int{8 * dtype.itemsize}").view(dtype)
    return identity("max", dtype)


@lowering(ops.Map)
def map_rows(op: ops.Map, *operands: Array) -> list[Array]:
    """Garbage in the padding might keep a loop or a solver from ending, so those rows are replaced or skipped."""
    layout = op.outputs[0].layout

    def whole(tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return tuple(Tensor(*tensor.type, Layout(layout.mesh, tensor.shape)) for tensor in tensors)

    each = op.each.but(inputs=whole(op.each.inputs), outputs=whole(op.each.outputs))
    rows = [(block, tensor) for block, tensor, is_mapped in zip(operands, op.inputs, op.mapped) if is_mapped]

    def one_row(own: Sequence[Array]) -> list[Array]:
        rest = iter(own)
        return lower(each, [next(rest) if is_mapped else block for block, is_mapped in zip(operands, op.mapped)])

    is_loop = (
        op.is_masked or isinstance(each, ops.Map) or (isinstance(each, ops.Bind) and not each.primitive.can_vmap)
    )
    if not is_loop:
        return jax.vmap(one_row)(
            [x if is_key(x.dtype) else masked(x, tensor.layout, [0], 1) for x, tensor in rows]
        )

    def if_wanted(pair: tuple[Array, Sequence[Array]]) -> list[Array]:
        return lax.cond(pair[0], one_row, lambda _: [jnp.zeros(*tensor.type) for tensor in each.outputs], pair[1])

    own = [block for block, _ in rows]
    if op.is_masked:
        return lax.map(if_wanted, (is_real(layout, 0) & operands[-1], own))
    return lax.map(if_wanted, (is_real(layout, 0), own)) if layout.is_padded(0) else lax.map(one_row, own)
