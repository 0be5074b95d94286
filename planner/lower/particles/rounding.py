"""Finds the values that pick a cell, and that a kernel and XLA would each compute with their own rounding.

XLA fuses multiplies with adds, and has its own maths functions. If it puts a particle at 2.9999998 and a kernel
at 3.0, one part of the program weights it for one cell and another paints it into the next.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from planner.ir import ops
from planner.ir.graph import Graph, Op
from planner.ir.tensor import Tensor, is_inexact
from planner.lower.particles.region import Region

# Functions of floats whose results every compiler gives to the bit.
EXACTLY_ROUNDED = frozenset(
    "abs bitcast_convert_type ceil clamp complex conj convert_element_type floor imag max min neg real rem round "  # noqa: SIM905
    "select_n sign".split()
)
# These are exact too, unless they are fused with a product.
SUMS = ("add", "add_any", "sub")
# Functions from floats to floats that jump.
STEPS = ("ceil", "floor", "rem", "round", "sign")


def rounded_in_two_ways(graph: Graph) -> set[Tensor]:
    """The tensors that XLA computes, and that a generated kernel computes again on its way to a decision."""
    every = [op for op, _ in graph.walk()]
    kernels = [op.bodies[0] for op in every if isinstance(op, Region) and op.is_native]
    by_xla = {tensor: op for op in _outside_kernels(graph) for tensor in op.outputs}
    deciding = (op for body in kernels for op in _before_a_jump(body))
    return {op.output for op in deciding if op.output in by_xla and _may_round_otherwise(op, by_xla)}


def _outside_kernels(graph: Graph) -> Iterator[Op]:
    for op in graph.ops:
        if not (isinstance(op, Region) and op.is_native):
            yield op
            for body in op.bodies:
                yield from _outside_kernels(body)


def _before_a_jump(body: Graph) -> Iterator[Op]:
    """The ops that a floor, a comparison or a conversion to integers depends on."""
    deciding: set[Tensor] = set()
    for op in reversed(body.ops):
        jumps = isinstance(op, ops.Elementwise) and (op.function in STEPS or not is_inexact(op.output.dtype))
        if op.output in deciding:
            yield op
        if jumps or op.output in deciding:
            deciding.update(tensor for tensor in op.inputs if is_inexact(tensor.dtype))


def _may_round_otherwise(op: Op, producers: Mapping[Tensor, Op]) -> bool:
    if not isinstance(op, ops.Elementwise):
        return isinstance(op, ops.Reduce | ops.Dot | ops.Cumulative)
    if op.function in SUMS:
        return any(_is_product(tensor, producers) for tensor in op.inputs)
    return op.function not in EXACTLY_ROUNDED


def _is_product(tensor: Tensor, producers: Mapping[Tensor, Op]) -> bool:
    """Whether XLA may see a product there, through the ops that only move or negate it."""
    op = producers.get(tensor)
    if isinstance(op, ops.Elementwise) and op.function != "neg":
        return op.function not in EXACTLY_ROUNDED and op.function not in SUMS
    return op is not None and op.is_fusible and any(_is_product(each, producers) for each in op.inputs)
