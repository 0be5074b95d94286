"""Lowerings of the ops that rearrange elements, within a block or between devices."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax import Array, lax

from autopm.backend.registry import lowering
from autopm.runtime import movement
from autopm.runtime.blocks import is_key, on_bits
from planner.ir import ops
from planner.ir.graph import Op


@lowering(ops.Reshape)
def reshape(op: Op, block: Array) -> Array:
    return block.reshape(op.output.layout.local_shape)


@lowering(ops.Transpose)
def transpose(op: ops.Transpose, block: Array) -> Array:
    return lax.transpose(block, op.permutation)


@lowering(ops.Broadcast)
def broadcast(op: ops.Broadcast, block: Array) -> Array:
    return lax.broadcast_in_dim(block, op.output.layout.local_shape, op.axes)


@lowering(ops.Move)
def move(op: ops.Move, *operands: Array) -> Array:
    layout, dim, sources, fill = op.output.layout, op.axis, op.sources, op.fill
    schedule = op.schedule

    def run(*data: Array) -> Array:
        def moved(value: Array) -> Array:
            return movement.move(data[: len(sources)], value, dim, schedule, layout.mesh, layout.axes_of(dim))

        if fill and is_key(fill.dtype):
            # A key is several words, but only a scalar can fill gaps. So each word of the result is made apart.
            return jnp.stack([moved(word)[..., i] for i, word in enumerate(data[-1])], -1)
        return moved(data[-1] if fill else jnp.zeros((), data[0].dtype))

    return on_bits(run, operands)


@lowering(ops.Copy)
@lowering(ops.Annotation)
def copy(_: Op, block: Array) -> Array:
    return block


@lowering(ops.Barrier)
def barrier(_: Op, *operands: Array) -> list[Array]:
    return list(lax.optimization_barrier(operands))


@lowering(ops.Offload)
def offload(op: ops.Offload, block: Array) -> Array:
    return jax.device_put(block, jax.memory.Space.Host if op.to_host else jax.memory.Space.Device)
