"""Finds the floats in which a rounding error can become a large error, because a discontinuous op reads them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from planner.ir import ops
from planner.ir.graph import Op
from planner.ir.tensor import Tensor, is_inexact

# Functions from floats to floats that are not continuous.
DISCONTINUOUS = ("ceil", "floor", "rem", "round", "sign")


def feeding_discontinuities(op_list: Sequence[Op]) -> Iterator[Op]:
    """The floating-point ops among these that a floor, a comparison or a conversion to integers depends on."""
    sensitive: set[Tensor] = set()
    for op in reversed(op_list):
        jumps = isinstance(op, ops.Elementwise) and (
            op.function in DISCONTINUOUS or not is_inexact(op.output.dtype)
        )
        if is_sensitive := not sensitive.isdisjoint(op.outputs):
            yield op
        if jumps or is_sensitive:
            sensitive.update(tensor for tensor in op.reads if is_inexact(tensor.dtype))
