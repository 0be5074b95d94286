"""Runs loops over neighbours in the order into which the program itself has sorted its particles.

A neighbour search starts with `order = argsort(cell)`. The rows of each loop nest that depends on that sort are
put in its order, unless a test at run time finds them well ordered already. Where `renumbering.py` allows it, the
particles are given new numbers too, and the arrays that those numbers index are sorted.
"""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from planner.ir import make, ops
from planner.ir.builder import Builder
from planner.ir.graph import Graph, Op
from planner.ir.tensor import Tensor, category
from planner.kernel.nest import LoopNest
from planner.passes.reorder.disorder import is_disordered
from planner.passes.reorder.orders import Order
from planner.sharding.scale import Scale

_ARITHMETIC: dict[str, np.ufunc] = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative}


def sorts_behind_nests(graph: Graph, scale: Scale, lattices: Collection[Tensor]) -> dict[Op, Op]:
    """For each nest, the latest `argsort` of as many integers as it has rows that its tables depend on."""
    behind: dict[Tensor, Op] = {}
    found: dict[Op, Op] = {}
    for op, _ in graph.walk():
        sorts = [behind[x] for x in op.inputs if x in behind]
        if is_argsort(op, graph) and not scale.is_small(op.inputs[0].size) and op.inputs[0] not in lattices:
            sorts = [op]
        elif isinstance(op, LoopNest) and not op.rows_are_edges:
            sorts = [sort for sort in sorts if sort.inputs[0].size == op.rows] or sorts
            if sorts and sorts[-1].inputs[0].size == op.rows:
                found[op] = sorts[-1]
        if sorts and not op.bodies:
            behind.update(dict.fromkeys(op.outputs, sorts[-1]))
    return found


def is_argsort(op: Op, graph: Graph) -> bool:
    if not isinstance(op, ops.Sort) or len(op.inputs) != 2 or op.inputs[0].ndim != 1 or op.inputs[0].size < 4:
        return False
    keys, numbers = op.inputs
    is_iota = isinstance(graph.producers.get(numbers), ops.Iota) and numbers.dtype in (np.int32, np.int64)
    return is_iota and category(keys.dtype) in ("int", "uint")


def order_of_sort(builder: Builder, keys: Tensor, order: Tensor, is_forced: bool) -> tuple[Order, Tensor]:
    """Returns the sort's order, in which however the first and last row stay, and `order` in new numbers."""
    count, dtype = order.size, order.dtype
    iota, first, last = (
        make.iota(builder, dtype, order.shape, 0),
        *(make.scalar(builder, n, dtype) for n in (0, count - 1)),
    )

    def apply(function: str, *operands: Tensor) -> Tensor:
        return make.apply(builder, function, *operands)

    def with_ends(ends_of: Tensor, others: Tensor) -> Tensor:
        return make.where(
            builder, apply("or", apply("eq", ends_of, first), apply("eq", ends_of, last)), ends_of, others
        )

    # Where the two rows that stay are in the sorted order. Rows before both move up, and rows after both down.
    ends = [
        make.reduce(builder, make.where(builder, apply("eq", order, end), iota, first), [0], "max")
        for end in (first, last)
    ]
    low, high, one = apply("min", *ends), apply("max", *ends), make.scalar(builder, 1, dtype)
    moved_down = make.where(builder, apply("gt", iota, high), apply("sub", iota, one), iota)
    new_numbers = with_ends(
        order, make.where(builder, apply("lt", iota, low), apply("add", iota, one), moved_down)
    )
    before, after = (make.padded(builder, order, first, 0, shift, count) for shift in (1, -1))
    shifted = make.where(builder, apply("ge", iota, high), after, order)
    numbers = with_ends(iota, make.where(builder, apply("le", iota, low), before, shifted))

    is_permuted = make.scalar(builder, True, bool) if is_forced else is_disordered(builder, keys)
    numbers, new_numbers = (
        make.where(builder, is_permuted, numbers, iota),
        make.where(builder, is_permuted, new_numbers, order),
    )
    return Order(numbers, is_permuted, len(builder.scopes)), new_numbers


def moved_values(op: Op) -> list[int]:
    """The positions of the inputs whose elements the op only copies into its result. Empty if it computes."""
    if isinstance(op, ops.Reshape | ops.Copy | ops.Broadcast | ops.Transpose | ops.Move):
        return list(range(len(op.inputs)))
    if isinstance(op, ops.Put):
        return [0, len(op.inputs) - 1] if op.how == "set" else []
    if isinstance(op, ops.Elementwise) and op.function == "select_n":
        return list(range(1, len(op.inputs)))
    return [0] if isinstance(op, ops.Take) else []


def uniform_integer(builder: Builder, tensor: Tensor) -> int | None:
    """The value of all of a tensor's elements, if it is known. Markers are often written as `count * ones`."""
    if (value := builder.uniform_value(tensor)) is not None:
        return int(value)
    op = builder.applied(tensor, *_ARITHMETIC)
    operands = [builder.uniform_value(x) for x in op.inputs] if op else [None]
    return int(_ARITHMETIC[op.function](*operands)) if op and all(x is not None for x in operands) else None
