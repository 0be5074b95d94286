"""Reshapes and transposes, and values made from nothing, which each reader makes in its own layout."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from autopm.rules.registry import Equation, Type, lowering, rule
from autopm.runtime import blocks
from autopm.runtime.reshard import take_step
from autopm.tracing import ops
from autopm.tracing.builder import Builder
from planner.graph import Op, Tensor
from planner.signature import Einsum


@rule("reshape", "squeeze", how="moves nothing while the split factors stay intact", always=True)
def reshape(builder: Builder, equation: Equation) -> Tensor:
    (x,) = equation.inputs
    if equation.primitive.name == "reshape" and equation.params["dimensions"] is not None:
        x = ops.transpose(builder, x, equation.params["dimensions"])
    return ops.reshape(builder, x, equation.shape)


@rule("transpose", how="local", always=True)
def transpose(builder: Builder, equation: Equation) -> Tensor:
    return ops.transpose(builder, equation.inputs[0], equation.params["permutation"])


@rule("broadcast_in_dim", how="made block by block", always=True)
def broadcast(builder: Builder, equation: Equation) -> Tensor:
    dims = [int(dim) for dim in equation.params["broadcast_dimensions"]]
    x = ops.transpose(builder, equation.inputs[0], np.argsort(dims).tolist())
    return ops.broadcast(builder, x, equation.shape, sorted(dims))


@rule("iota", how="made block by block", always=True)
def iota(builder: Builder, equation: Equation) -> Tensor:
    dim = equation.params["dimension"]
    line = Type((equation.shape[dim],), equation.dtype)
    made = builder.folded(lambda: np.arange(line.shape[0]), [], line)
    return ops.broadcast(
        builder, made or builder.add("iota", [], [line], Einsum((), ((0,),)))[0], equation.shape, [dim]
    )


@rule("empty", "empty2", how="made block by block, as zeros")
def empty(builder: Builder, equation: Equation) -> Tensor:
    return ops.broadcast(
        builder, builder.add("empty", [], [Type((), equation.dtype)], None)[0], equation.shape, ()
    )


@lowering("reshape")
def lower_reshape(op: Op, block: Array) -> Array:
    return block.reshape(op.output.layout.local_shape)


@lowering("transpose")
def lower_transpose(op: Op, block: Array) -> Array:
    return lax.transpose(block, op.params["order"])


@lowering("broadcast")
def lower_broadcast(op: Op, block: Array) -> Array:
    return lax.broadcast_in_dim(block, op.output.layout.local_shape, op.params["dims"])


@lowering("iota")
def lower_iota(op: Op) -> Array:
    layout, dtype = op.output.layout, op.output.dtype
    if layout.shape[0] < 2**31:
        return blocks.global_index(layout, 0).astype(dtype)
    wide = np.int64 if jax.config.jax_enable_x64 else dtype  # type: ignore[attr-defined]
    return blocks.global_index(layout, 0, wide).astype(dtype)


@lowering("empty")
def lower_empty(op: Op) -> Array:
    return jnp.zeros(op.output.layout.local_shape, op.output.dtype)


@lowering("reshard")
def lower_reshard(op: Op, block: Array) -> Array:
    return take_step(block, op.params["step"])
