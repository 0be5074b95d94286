"""Batches of matrices are split between the devices. Each matrix stays whole."""

from __future__ import annotations

from collections.abc import Hashable

from jax import Array

from autopm import compat
from autopm.rules.registry import Equation, lowering, rule
from autopm.runtime.blocks import masked
from autopm.tracing.builder import Builder
from autopm.tracing.importer import bound
from planner.graph import Op, Tensor
from planner.signature import Einsum, Labels

HOW = "split over the batch; each matrix is whole"
ON_MATRICES = """
cholesky cholesky_update eig eigh geqp3 geqrf hessenberg householder_product lu ormqr qr schur svd
symmetric_product tridiagonal
""".split()  # noqa: SIM905
ON_VECTORS = ["lu_pivots_to_permutation", "tridiagonal_solve"]


def _labels(rank: int, batch: int) -> Labels:
    return (*range(batch), *(None,) * (rank - batch))


@rule(*ON_MATRICES, *ON_VECTORS, how=HOW)
def batched(builder: Builder, equation: Equation) -> tuple[Tensor, ...]:
    batch = equation.inputs[0].ndim - (1 if equation.primitive.name in ON_VECTORS else 2)
    inputs = tuple(_labels(tensor.ndim, batch) for tensor in equation.inputs)
    outputs = tuple(_labels(len(result.shape), batch) for result in equation.results)
    return bound(builder, equation, Einsum(inputs, outputs), "linalg")


@rule("triangular_solve", how="split over the batch and the right-hand sides; each matrix is whole")
def triangular_solve(builder: Builder, equation: Equation) -> tuple[Tensor, ...]:
    rank = len(equation.shape)
    last: tuple[Hashable, ...] = (None, "side") if equation.params["left_side"] else ("side", None)
    sides = (*range(rank - 2), *last)
    return bound(builder, equation, Einsum((_labels(rank, rank - 2), sides), (sides,)), "linalg")


@lowering("linalg")
def lower_linalg(op: Op, *blocks: Array) -> list[Array]:
    # Iterative solvers may never converge on what lies in the padding.
    clean = (masked(block, tensor.layout, None, 0) for block, tensor in zip(blocks, op.inputs))
    return compat.bind(op.params["primitive"], op.params["params"], *clean)
