"""Tensor products: a split contraction leaves a partial sum."""

from __future__ import annotations

from collections.abc import Hashable

from jax import Array

from autopm import compat
from autopm.rules.registry import Equation, lowering, rule
from autopm.runtime.blocks import masked
from autopm.tracing.builder import Builder
from autopm.tracing.importer import bound
from planner.graph import Op, Tensor
from planner.signature import Einsum


@rule("dot_general", how="local, then an all-reduce if a contracted dimension is split")
def dot_general(builder: Builder, equation: Equation) -> tuple[Tensor, ...]:
    contracted, batch = equation.params["dimension_numbers"]
    inputs, free = [], []
    for side, tensor in enumerate(equation.inputs):
        shared: dict[int, Hashable] = {dim: ("sum", i) for i, dim in enumerate(contracted[side])}
        shared |= {dim: ("batch", i) for i, dim in enumerate(batch[side])}
        inputs.append(tuple(shared.get(dim, (side, dim)) for dim in range(tensor.ndim)))
        free += [(side, dim) for dim in range(tensor.ndim) if dim not in shared]
    output = (*(("batch", i) for i in range(len(batch[0]))), *free)
    return bound(
        builder, equation, Einsum(tuple(inputs), (output,), "or" if equation.dtype == bool else "sum"), "dot"
    )


@lowering("dot")
def lower_dot(op: Op, *blocks: Array) -> list[Array]:
    contracted, _ = op.params["params"]["dimension_numbers"]
    operands = (masked(block, t.layout, dims, 0) for block, t, dims in zip(blocks, op.inputs, contracted))
    return compat.bind(op.params["primitive"], op.params["params"], *operands)
