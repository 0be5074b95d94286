"""Slices, pads, concatenations and reversals: one `move` op for each dimension that changes."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array

from autopm.rules.registry import Equation, lowering, rule
from autopm.runtime import movement
from autopm.runtime.blocks import is_key, on_key_data
from autopm.tracing import ops
from autopm.tracing.builder import Builder
from autopm.tracing.pieces import joined
from planner.graph import Op, Tensor

HOW = "strips between the blocks that overlap"


@rule("slice", how=HOW, always=True)
def slice_(builder: Builder, equation: Equation) -> Tensor:
    (x,), params = equation.inputs, equation.params
    for dim, (start, step) in enumerate(zip(params["start_indices"], params["strides"] or [1] * x.ndim)):
        x = ops.sliced(builder, x, dim, start, equation.shape[dim], step)
    return x


@rule("rev", how=HOW, always=True)
def reverse(builder: Builder, equation: Equation) -> Tensor:
    (x,) = equation.inputs
    for dim in sorted(equation.params["dimensions"]):
        x = ops.sliced(builder, x, int(dim), x.shape[dim] - 1, x.shape[dim], -1)
    return x


@rule("pad", how=HOW, always=True)
def pad(builder: Builder, equation: Equation) -> Tensor:
    x, fill = equation.inputs
    if not x.size:
        return ops.broadcast(builder, fill, equation.shape, ())
    for dim, (low, _, interior) in enumerate(equation.params["padding_config"]):
        x = ops.padded(builder, x, fill, dim, low, equation.shape[dim], interior + 1)
    return x


@rule("concatenate", how=HOW, always=True)
def concatenate(builder: Builder, equation: Equation) -> Tensor:
    dim = int(equation.params["dimension"])
    return joined(builder, equation.inputs, dim) or ops.concatenate(builder, equation.inputs, dim)


@rule("stack", how=HOW, always=True)
def stack(builder: Builder, equation: Equation) -> Tensor:
    dim = int(equation.params["axis"])
    shape = (*equation.shape[:dim], 1, *equation.shape[dim + 1 :])
    return ops.concatenate(builder, [ops.reshape(builder, x, shape) for x in equation.inputs], dim)


@rule("split", "unstack", how=HOW, always=True)
def split(builder: Builder, equation: Equation) -> list[Tensor]:
    (x,), dim, start, parts = equation.inputs, int(equation.params["axis"]), 0, []
    for size, result in zip(equation.params.get("sizes") or [1] * x.shape[dim], equation.results):
        parts.append(ops.reshape(builder, ops.sliced(builder, x, dim, start, size), result.shape))
        start += size
    return parts


@rule("tile", how="a broadcast and a reshape")
def tile(builder: Builder, equation: Equation) -> Tensor:
    (x,) = equation.inputs
    spread = tuple(int(size) for pair in zip(equation.params["reps"], x.shape) for size in pair)
    return ops.reshape(builder, ops.broadcast(builder, x, spread, range(1, len(spread), 2)), equation.shape)


@rule("spmd_halo_exchange", how="no op, as on one device")
def halo_exchange(_: Builder, equation: Equation) -> Tensor:
    return equation.inputs[0]


@lowering("move")
def lower_move(op: Op, *blocks: Array) -> Array:
    exchange, sources, fill = ops.moves(op)
    layout, dim = op.output.layout, exchange.dim
    schedule = exchange.schedule([source.layout for source in sources], layout)

    def run(*data: Array) -> Array:
        def moved(value: Array) -> Array:
            return movement.move(data[: len(sources)], value, dim, schedule, layout.mesh, layout.axes_of(dim))

        if fill and is_key(fill.dtype):
            return jnp.stack([moved(word)[..., i] for i, word in enumerate(data[-1])], -1)
        return moved(data[-1] if fill else jnp.zeros((), data[0].dtype))

    return on_key_data(run, blocks)
