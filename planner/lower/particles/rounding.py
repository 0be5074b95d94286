"""Finds the values that choose a cell, and that a kernel and XLA would each compute with their own rounding.

XLA fuses multiplies with adds, and has its own maths functions. Suppose that it puts a particle at 2.9999998 and a
kernel puts it at 3.0. Then one part of the program computes the weights for one cell, and another paints them into
the next: a rounding error has become a large one. Such a value must be computed once, and stored.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from planner.ir import ops
from planner.ir.graph import Graph, Op
from planner.ir.jumps import feeding_discontinuities
from planner.ir.tensor import Tensor
from planner.lower.particles.region import Region

# Functions of floats for which every compiler gives the same bits.
EXACTLY_ROUNDED = frozenset(
    "abs bitcast_convert_type ceil clamp complex conj convert_element_type floor imag max min neg real rem round "  # noqa: SIM905
    "select_n sign".split()
)
# These give the same bits too, unless they are fused with a product.
SUMS = ("add", "add_any", "sub")


def rounded_in_two_ways(graph: Graph) -> set[Tensor]:
    """The tensors that XLA computes, and that a generated kernel recomputes and feeds to a discontinuous op."""
    kernels = [op.bodies[0] for op, _ in graph.walk() if isinstance(op, Region) and op.is_native]
    by_xla = {tensor: op for op in _outside_kernels(graph) for tensor in op.outputs}
    sensitive = (op for body in kernels for op in feeding_discontinuities(body.ops))
    return {op.output for op in sensitive if op.output in by_xla and _may_round_differently(op, by_xla)}


def _outside_kernels(graph: Graph) -> Iterator[Op]:
    for op in graph.ops:
        if not (isinstance(op, Region) and op.is_native):
            yield op
            for body in op.bodies:
                yield from _outside_kernels(body)


def _may_round_differently(op: Op, producers: Mapping[Tensor, Op]) -> bool:
    if not isinstance(op, ops.Elementwise):
        return isinstance(op, ops.Reduce | ops.Dot | ops.Cumulative)
    if op.function in SUMS:
        return any(_is_product(tensor, producers) for tensor in op.inputs)
    return op.function not in EXACTLY_ROUNDED


def _is_product(tensor: Tensor, producers: Mapping[Tensor, Op]) -> bool:
    """Whether XLA may compute the tensor by a product, looking through the ops that only move or negate it."""
    op = producers.get(tensor)
    if isinstance(op, ops.Elementwise) and op.function != "neg":
        return op.function not in EXACTLY_ROUNDED and op.function not in SUMS
    return op is not None and op.is_fusible and any(_is_product(each, producers) for each in op.inputs)
