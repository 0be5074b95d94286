"""Finds the paint or read by whose cells a loop's particles would be sorted."""

from __future__ import annotations

import math
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

from planner.ir import ops
from planner.ir.graph import Op
from planner.ir.ops.reordering import Rows
from planner.ir.rows import RowOp
from planner.ir.tensor import Tensor, is_inexact
from planner.passes.reorder.symmetry import passage
from planner.sharding.scale import Scale


class Anchor(NamedTuple):
    """A paint or read whose cells follow, row by row, from positions that are known before a list of ops starts.

    Attributes:
        op: The paint or read.
        rows: The dimensions of its values that number the rows.
        sources: The tensors that its cells follow from, each with its row dimensions.
        steps: The ops that compute the cells from those, in order.
    """

    op: ops.Indexing
    rows: Rows
    sources: dict[Tensor, Rows]
    steps: list[Op]


def first_anchor(op_list: Sequence[Op], moving: Container[Tensor], scale: Scale) -> Anchor | None:
    """The first paint or read among the ops whose cells follow from `moving` tensors, such as a loop's carries."""
    producers: dict[Tensor, Op] = {}
    # The tensors that depend on all rows at once, which therefore cannot be known before the rows are sorted.
    late: set[Tensor] = set()
    for op in op_list:
        if isinstance(op, ops.Indexing) and (rows := _rows_of(op, scale)):
            anchor = _traced_back(op, rows, producers, late)
            if anchor and any(x in moving and is_inexact(x.dtype) for x in anchor.sources):
                return anchor._replace(steps=[each for each in op_list if each in anchor.steps])
        if op.effectful or any(x in late or (x in moving and not scale.is_small(x.size)) for x in op.reads):
            late.update(op.outputs)
        producers.update(dict.fromkeys(op.outputs, op))
    return None


def _rows_of(op: ops.Indexing, scale: Scale) -> Rows | None:
    """The row dimensions of an access to a grid by one list of particles, or by one for each member of a batch."""
    shape, cells = op.rows.shape, math.prod(op.inputs[0].shape[dim] for dim in op.indexed)
    if not op.grid_dims or not op.can_unroll or not shape or scale.is_small(cells):
        return None
    particles = shape.index(max(shape))
    is_list = all(size * size < shape[particles] for dim, size in enumerate(shape) if dim != particles)
    if particles in op.passed or not is_list or scale.is_small(shape[particles]):
        return None
    varies = [dim for dim in range(len(shape)) if any(index.shape[dim] > 1 for index in op.indices)]
    return (*(dim for dim in varies if dim in op.passed), particles) if particles in varies else None


def _traced_back(op: ops.Indexing, rows: Rows, producers: Mapping[Tensor, Op], late: set[Tensor]) -> Anchor | None:
    pending = [(index, rows) for index in op.indices if index.shape[rows[-1]] > 1]
    sources, steps, seen = dict[Tensor, Rows](), list[Op](), set(pending)
    for tensor, own in pending:
        if tensor not in producers or tensor not in late:
            if sources.setdefault(tensor, own) != own:
                return None
            continue
        step = producers[tensor]
        through = passage(step, len(step.inputs), own) if _can_be_repeated(step) else None
        if through is None or any(x in late and not dims for x, dims in zip(step.inputs, through.inputs)):
            return None
        steps.append(step)
        more = [(x, dims) for x, dims in zip(step.inputs, through.inputs) if dims and (x, dims) not in seen]
        seen.update(more)
        pending += more
    return Anchor(op, rows, sources, steps)


def _can_be_repeated(op: Op) -> bool:
    """Whether the kernel that finds a row's cell can do the op. It has no grids."""
    return isinstance(op, RowOp) and op.can_unroll and not (isinstance(op, ops.Indexing) and op.grid_dims)
