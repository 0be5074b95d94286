"""Finds binary searches in long tables, so that each query is sent once and not once for each halving."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from planner.ir import make, ops
from planner.ir.builder import Builder
from planner.ir.graph import Graph, Op
from planner.ir.tensor import Tensor, category
from planner.passes.indexing.last_write import needs_splitting
from planner.passes.rewriting import Context, graph_pass, rewritten

# For each test on which a search turns left, the side of equal entries on which it ends.
SIDES = {"le_to": "left", "lt_to": "right"}


@graph_pass
def find_searches(graph: Graph, context: Context) -> Graph:
    """The loop of `jnp.searchsorted` becomes a `Search`, if its table may have to be split.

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
        take = self.builder.produced_by(self._unshaped(entry), ops.Take) if entry else None
        if not (queries and take and take.passed == (None,) and self._is_middle(middle, low, high)):
            return None
        table, length = take.inputs[0], take.inputs[0].size
        inside = {*body.inputs, *(tensor for op in body.ops for tensor in op.outputs)}
        is_whole_search = (
            self._is_always(scan.inputs[0], 0)
            and self._is_always(scan.inputs[1], length)
            and scan.length == length.bit_length()
            and take.indices[0].size == middle.size
            and self._unclamped(take.indices[0], length) is self._unshaped(middle)
        )
        is_plain = queries.shape == middle.shape and inside.isdisjoint((table, queries))
        return (table, queries, SIDES[test.function]) if is_whole_search and is_plain else None

    def _is_middle(self, middle: Tensor, low: Tensor, high: Tensor) -> bool:
        total = self.builder.applied(middle, "add")
        half = total and total.inputs[0] is low and self.builder.applied(total.inputs[1], "div")
        width = half and self._is_always(half.inputs[1], 2) and self.builder.applied(half.inputs[0], "sub")
        return bool(width and width.inputs == (high, low) and category(middle.dtype) == "uint")

    def _is_always(self, tensor: Tensor, value: Any) -> bool:
        known = self.builder.uniform_value(tensor)
        return known is not None and bool(known == value or (known != known and value != value))

    def _unshaped(self, tensor: Tensor) -> Tensor:
        while reshape := self.builder.produced_by(tensor, ops.Reshape):
            (tensor,) = reshape.inputs
        return tensor

    def _unclamped(self, index: Tensor, length: int) -> Tensor:
        """The index before the steps that change no value from 0 to `length - 1`."""
        while op := self.builder.applied(index := self._unshaped(index), "add", "clamp", "convert_element_type"):
            if op.function == "add":
                changes_nothing = self._is_always(op.inputs[1], 0)
            elif op.function == "clamp":
                changes_nothing = self._is_always(op.inputs[0], 0) and self._is_always(op.inputs[2], length - 1)
            else:
                changes_nothing = index.dtype.kind in "iu" and np.iinfo(index.dtype).max >= length - 1
            if not changes_nothing:
                break
            index = op.inputs[op.function == "clamp"]
        return index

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
        return x if all(self._is_always(*each) for each in constants) else None
