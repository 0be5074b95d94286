"""Finds the two gathers that follow most sorts: the sorted keys, and a binary search among them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from planner.ir import make, ops
from planner.ir.builder import Builder
from planner.ir.graph import Graph, Op
from planner.ir.tensor import Tensor, category
from planner.passes.indexing.last_write import needs_splitting
from planner.passes.rewriting import Context, graph_pass, rewrites, rewritten

# For each test on which a search turns left, the side of equal entries on which it ends.
SIDES = {"le_to": "left", "lt_to": "right"}


@graph_pass
def find_searches(graph: Graph, context: Context) -> Graph:
    """The loop of `jnp.searchsorted` becomes a `Search`, which sends each query once, if its table is long.

    Exact, even for a table that is not sorted: a `Search` turns wherever the loop would.
    """

    def rule(builder: Builder, op: Op) -> Sequence[Tensor] | None:
        found = _Bisection(builder, op).search() if isinstance(op, ops.Scan) else None
        if found is None or not needs_splitting(builder.scale, found[0].size, found[1].size):
            return None
        table, queries, side = found
        (high,) = builder.add(ops.Search(side), [table, queries], [op.outputs[1].type])
        one = make.scalar(builder, 1, high.dtype)
        return make.apply(builder, "sub", make.apply(builder, "max", high, one), one), high

    has_searches = any(isinstance(op, ops.Elementwise) and op.function in SIDES for op, _ in graph.walk())
    return rewritten(graph, context, rule, ops.Scan) if has_searches and context.mesh.size > 1 else graph


@rewrites(ops.Take)
def reuse_sorted_keys(builder: Builder, op: ops.Take) -> Tensor | None:
    """`keys[argsort(keys)]` becomes the sorted keys, which the sort has anyway. That saves an exchange.

    Exact: a sort moves all its operands alike, and with every bit.
    """
    keys, length = _unshaped(builder, op.inputs[0]), op.inputs[0].size
    if (
        len(op.indexed) != 1
        or not op.inputs[0].shape[op.indexed[0]] == op.indices[0].size == op.output.size == length
    ):
        return None
    order = _unclamped(builder, op.indices[0], length)
    sort = builder.produced_by(order, ops.Sort)
    if not sort or order.shape[sort.axis] != length:
        return None
    operands = [_unshaped(builder, each) for each in sort.inputs]
    positions = operands[sort.outputs.index(order)]
    is_order = builder.produced_by(positions, ops.Iota) and _can_count_to(positions, length)
    if not is_order or keys not in operands:
        return None
    return make.reshape(builder, sort.outputs[operands.index(keys)], op.output.shape)


class _Bisection:
    """Matches a scan with this loop, in which floats are first given one zero and one NaN:

    low, high = 0, len(table)
    for _ in range(len(table).bit_length()):
        middle = low + (high - low) // 2
        low, high = (low, middle) if queries <= table[middle] else (middle, high)
    """

    def __init__(self, builder: Builder, scan: ops.Scan) -> None:
        self.builder, self.scan, (self.body,) = builder, scan, scan.bodies

    def search(self) -> tuple[Tensor, Tensor, str] | None:
        """The table, the queries and the side, if the scan is such a loop."""
        scan, body, applied = self.scan, self.body, self.builder.applied
        if not scan.carries == len(scan.inputs) == len(scan.outputs) == 2 or any(op.effectful for op in body.ops):
            return None
        (low, high), (new_low, new_high) = body.inputs, (applied(each, "select_n") for each in body.outputs)
        if not (new_low and new_high and (test := applied(new_low.inputs[0], *SIDES))):
            return None
        middle = new_low.inputs[1]
        if new_low.inputs != (test.output, middle, low) or new_high.inputs != (test.output, high, middle):
            return None
        queries, entry = map(self._before_canonicalizing, test.inputs)
        take = self.builder.produced_by(_unshaped(self.builder, entry), ops.Take) if entry else None
        if not (queries and take and take.passed == (None,) and self._is_middle(middle, low, high)):
            return None
        table, length = take.inputs[0], take.inputs[0].size
        inside = {*body.inputs, *(tensor for op in body.ops for tensor in op.outputs)}
        is_whole_search = (
            _is_always(self.builder, scan.inputs[0], 0)
            and _is_always(self.builder, scan.inputs[1], length)
            and scan.length == length.bit_length()
            and take.indices[0].size == middle.size
            and _unclamped(self.builder, take.indices[0], length) is _unshaped(self.builder, middle)
        )
        is_plain = queries.shape == middle.shape and inside.isdisjoint((table, queries))
        return (table, queries, SIDES[test.function]) if is_whole_search and is_plain else None

    def _is_middle(self, middle: Tensor, low: Tensor, high: Tensor) -> bool:
        total = self.builder.applied(middle, "add")
        half = total and total.inputs[0] is low and self.builder.applied(total.inputs[1], "div")
        width = (
            half and _is_always(self.builder, half.inputs[1], 2) and self.builder.applied(half.inputs[0], "sub")
        )
        return bool(width and width.inputs == (high, low) and category(middle.dtype) == "uint")

    def _before_canonicalizing(self, key: Tensor) -> Tensor | None:
        """An integer itself, or for a float the `x` in `where(x != x, nan, where(x == 0, 0, x))`."""
        if category(key.dtype) != "float":
            return key
        applied = self.builder.applied
        outer = applied(key, "select_n")
        inner = outer and applied(outer.inputs[1], "select_n")
        if not (outer and inner and len(outer.inputs) == len(inner.inputs) == 3):
            return None
        x, is_nan, is_zero = inner.inputs[1], applied(outer.inputs[0], "ne"), applied(inner.inputs[0], "eq")
        if not (is_nan and is_nan.inputs == (x, x) and is_zero and is_zero.inputs[0] is x):
            return None
        constants = (outer.inputs[2], np.nan), (inner.inputs[2], 0), (is_zero.inputs[1], 0)
        return x if all(_is_always(self.builder, *each) for each in constants) else None


def _is_always(builder: Builder, tensor: Tensor, value: Any) -> bool:
    known = builder.uniform_value(tensor)
    return known is not None and bool(known == value or (known != known and value != value))


def _unshaped(builder: Builder, tensor: Tensor) -> Tensor:
    while reshape := builder.produced_by(tensor, ops.Reshape):
        (tensor,) = reshape.inputs
    return tensor


def _can_count_to(tensor: Tensor, length: int) -> bool:
    """Whether the tensor's type has all the integers below `length`."""
    return tensor.dtype.kind in "iu" and np.iinfo(tensor.dtype).max >= length - 1


def _unclamped(builder: Builder, index: Tensor, length: int) -> Tensor:
    """The index before the steps by which JAX brings it into range, which change no value below `length`."""
    while op := builder.produced_by(index := _unshaped(builder, index), ops.Elementwise):
        first, last = op.inputs[0], op.inputs[-1]
        if op.function == "clamp" and _is_always(builder, first, 0) and _is_always(builder, last, length - 1):
            index = op.inputs[1]
        elif op.function == "select_n" and (test := builder.applied(first, "lt")):
            if test.inputs[0] is not op.inputs[1] or not _is_always(builder, test.inputs[1], 0):
                break
            index = op.inputs[1]
        elif (op.function == "add" and _is_always(builder, last, 0)) or (
            op.function == "convert_element_type" and _can_count_to(index, length)
        ):
            index = first
        else:
            break
    return index
