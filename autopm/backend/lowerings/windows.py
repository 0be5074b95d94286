"""Lowerings of convolutions and sliding windows.

Along split dimensions the operands arrive with their halos, which include the padding and dilation that the user
asked for.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from autopm import compat
from autopm.backend.registry import lowering
from autopm.runtime import halos
from autopm.runtime.blocks import along, is_real, masked
from planner.comm.windows import span
from planner.ir import ops
from planner.sharding.layout import Layout


def _local_params(op: ops.Sliding, dims: Sequence[int], spacing: str = "base_dilation") -> dict[str, Any]:
    """Return the primitive's parameters, without the padding and dilation that the halo has already applied."""
    params, split = dict(op.primitive.params), dict(op.filled.schedules if op.filled else ())
    for name, done in (("padding", (0, 0)), (spacing, 1)):
        if name in params:
            params[name] = tuple(done if dim in split else own for dim, own in zip(dims, params[name]))
    return params


@lowering(ops.Convolution)
def convolution(op: ops.Sliding, x: Array, kernel: Array) -> Array:
    assert op.labels
    lhs, rhs, out = op.primitive.params["dimension_numbers"]
    params, layout = _local_params(op, lhs[2:], "lhs_dilation"), op.inputs[1].layout
    if "group" in op.labels.inputs[1]:
        name = "feature_group_count" if params["feature_group_count"] > 1 else "batch_group_count"
        params[name] = kernel.shape[rhs[0]]

    def convolve(wide: Array) -> Array:
        return compat.bind(op.primitive.handle, params, wide, taps)[0]

    taps, run = masked(kernel, layout, None, 0), convolve
    for i, tap in enumerate(rhs[2:]):
        if layout.is_padded(tap):
            steps = params["window_strides"][i], params["rhs_dilation"][i]
            run = functools.partial(_one_window_at_a_time, run, layout, (lhs[2 + i], tap, out[2 + i]), steps)
    return run(masked(x, op.inputs[0].layout, lhs[:2], 0))


def _one_window_at_a_time(
    convolve: Callable[[Array], Array], kernel: Layout, dims: Sequence[int], steps: Sequence[int], wide: Array
) -> Array:
    """Convolve with a kernel that is split unevenly, so that some of its taps are padding.

    A tap of zero would not cancel an infinity or a NaN, so the operand has to be zero under such taps too. Which
    elements those are differs from window to window.
    """
    (dim, tap, place), (stride, gap) = dims, steps
    length = span(kernel.local_shape[tap], gap)
    real = along(jnp.repeat(is_real(kernel, tap), gap)[:length], dim, wide.ndim)

    def one(start: Array) -> Array:
        window = lax.dynamic_slice_in_dim(wide, start, length, dim)
        return convolve(jnp.where(real, window, np.zeros((), wide.dtype))).squeeze(place)

    return jnp.moveaxis(lax.map(one, np.arange(0, wide.shape[dim] - length + 1, stride)), 0, place)


@lowering(ops.Pool)
@lowering(ops.AtExtremes)
def pool(op: ops.Sliding, *operands: Array) -> list[Array]:
    return compat.bind(op.primitive.handle, _local_params(op, range(operands[0].ndim)), *operands)


@lowering(ops.ReduceWindow)
def reduce_window(op: ops.Sliding, *operands: Array) -> list[Array]:
    """The initial values need not be neutral, so a mask tells real elements from padding and dilation."""
    count = len(op.outputs)
    blocks, starts = operands[:count], operands[count:]
    params = _local_params(op, range(blocks[0].ndim))
    body, consts = params.pop("jaxpr"), params.pop("consts")

    def merge(a: Sequence[Array], b: Sequence[Array]) -> list[Array]:
        both = jax.core.eval_jaxpr(compat.opened(body)[0], consts, *a[1:], *b[1:])
        return [a[0] | b[0], *(jnp.where(b[0], jnp.where(a[0], z, y), x) for x, y, z in zip(a[1:], b[1:], both))]

    is_element = jnp.broadcast_to(halos.holds_a_cell(op.filled) if op.filled else True, blocks[0].shape)
    return lax.reduce_window([is_element, *blocks], [np.True_, *starts], merge, **params)[1:]


@lowering(ops.Unpool)
def unpool(op: ops.Sliding, source: Array, operand: Array) -> list[Array]:
    return pool(op, masked(source, op.inputs[0].layout, None, 0), operand)
