"""Rules for tensor products and matrix factorisations. A batch of matrices is split, but no matrix in it."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from autopm.frontend.builder import Builder
from autopm.frontend.importer import bound, emit, primitive_of
from autopm.frontend.registry import Equation, rule
from planner.ir import ops
from planner.ir.dims import Einsum, Labels
from planner.ir.tensor import Tensor

HOW = "split over the batch; each matrix is whole"
ON_MATRICES = """
cholesky cholesky_update eig eigh geqp3 geqrf hessenberg householder_product lu ormqr qr schur svd
symmetric_product tridiagonal
""".split()  # noqa: SIM905
ON_VECTORS = ["lu_pivots_to_permutation", "tridiagonal_solve"]


def _labels(rank: int, batch: int) -> Labels:
    """Labels that let the first `batch` dimensions be split, and keep the others whole."""
    return (*range(batch), *(None,) * (rank - batch))


@rule(*ON_MATRICES, *ON_VECTORS, how=HOW)
def batched(builder: Builder, equation: Equation) -> Sequence[Tensor]:
    batch = equation.inputs[0].ndim - (1 if equation.primitive.name in ON_VECTORS else 2)
    inputs = tuple(_labels(tensor.ndim, batch) for tensor in equation.inputs)
    outputs = tuple(_labels(len(result.shape), batch) for result in equation.results)
    return bound(builder, equation, Einsum(inputs, outputs), ops.Linalg)


@rule("triangular_solve", how="split over the batch and the right-hand sides; each matrix is whole")
def triangular_solve(builder: Builder, equation: Equation) -> Sequence[Tensor]:
    rank = len(equation.shape)
    last: tuple[Hashable, ...] = (None, "side") if equation.params["left_side"] else ("side", None)
    sides = (*range(rank - 2), *last)
    return bound(builder, equation, Einsum((_labels(rank, rank - 2), sides), (sides,)), ops.Linalg)


@rule("dot_general", how="local, then an all-reduce if a contracted dimension is split", always=True)
def dot_general(builder: Builder, equation: Equation) -> Sequence[Tensor]:
    contracted, batch = ((tuple(map(int, a)), tuple(map(int, b))) for a, b in equation.params["dimension_numbers"])
    return emit(builder, equation, ops.Dot(contracted, batch, primitive_of(equation)))
