"""Views: how a block is seen as rows, usually one for each particle, with a few components in each row.

A view has an entry for each dimension of the block. The entry is `(stride, size)` if the index along that
dimension is `row // stride % size`. It is `None` for an *inner* dimension, which every row has in full. Positions
of shape `(4, 5, 3)`, seen as 20 rows of 3 components, have the view `((5, 4), (1, 5), None)`.
"""

from __future__ import annotations

import functools
import math

from planner.ir import ops
from planner.ir.dims import Labels, labels_against
from planner.ir.graph import Op
from planner.ir.rows import RowOp
from planner.ir.tensor import Tensor
from planner.sharding.layout import Shape
from planner.sharding.scale import MAX_WIDTH, long_dims

View = tuple[tuple[int, int] | None, ...]

# A view that is guessed from a shape alone has at most this many components in a row.
MAX_GUESSED_WIDTH = 32


def row_count(view: View) -> int:
    return math.prod(digit[1] for digit in view if digit)


@functools.lru_cache(1024)
def inner_shape(shape: Shape, view: View) -> Shape:
    """The shape of one row: the dimensions that number the rows have size 1."""
    return tuple(1 if digit else size for size, digit in zip(shape, view))


def width(tensor: Tensor, view: View) -> int:
    """The number of components in a row."""
    return math.prod(inner_shape(tensor.layout.local_shape, view))


@functools.lru_cache(1024)
def with_rows(shape: Shape, dims: range) -> View:
    """The view in which these dimensions number the rows, in row-major order."""
    return tuple(
        (math.prod(shape[dim + 1 : dims.stop]), size) if dim in dims and size > 1 else None
        for dim, size in enumerate(shape)
    )


def row_dims(shape: Shape, view: View) -> range | None:
    """The dimensions that number the rows, or `None` unless they are adjacent and in row-major order."""
    dims = [dim for dim, digit in enumerate(view) if digit]
    span = range(dims[0], dims[-1] + 1) if dims else range(0)
    return span if with_rows(shape, span) == view else None


def buffer_shape(shape: Shape, view: View) -> Shape | None:
    """The block's shape as (components before, rows, components after), or `None` if no reshape gives that."""
    if (dims := row_dims(shape, view)) is None:
        return None
    return math.prod(shape[: dims.start]), row_count(view), math.prod(shape[dims.stop :])


def default_view(tensor: Tensor) -> View:
    """A guess from the shape alone: short dimensions at the front and at the back are components."""
    local = tensor.layout.local_shape
    view = with_rows(local, long_dims(tensor.shape))
    return view if width(tensor, view) <= MAX_GUESSED_WIDTH else with_rows(local, range(len(local)))


def input_views(op: Op, view: View) -> list[View | None] | None:
    """The views of the op's inputs that go with this view of its rows. A grid that it indexes has none.

    Returns `None` if the op cannot be done one such row at a time.
    """
    if not isinstance(op, RowOp) or not op.works_by_rows:
        return None
    if isinstance(op, ops.Reshape):
        source = _reshaped(view, op.output.layout.local_shape, op.inputs[0].layout.local_shape)
        return None if source is None else [source]
    inputs, output = _labels(op)
    digits = {label: digit for label, digit in zip(output, view) if digit}
    if None in digits or (op.einsum and any(map(digits.get, op.einsum.blocked))):
        return None
    views: list[View | None] = [tuple(map(digits.get, labels)) for labels in inputs]
    if isinstance(op, ops.Indexing):
        views[0] = None
    too_wide = any(own is not None and width(tensor, own) > MAX_WIDTH for tensor, own in zip(op.inputs, views))
    return None if too_wide else views


def view_from_input(op: RowOp, position: int, view: View) -> View | None:
    """The view of `op.rows` that has the same rows as this view of the op's input number `position`, if any."""
    rows = op.rows
    if isinstance(op, ops.Reshape):
        result = _reshaped(view, op.inputs[0].layout.local_shape, rows.layout.local_shape)
    else:
        inputs, output = _labels(op)
        digits = {label: digit for label, digit in zip(inputs[position], view) if label is not None}
        result = tuple(map(digits.get, output))
    if result is None or row_count(result) != row_count(view) or width(rows, result) > MAX_WIDTH:
        return None
    return result if row_dims(rows.layout.local_shape, result) is not None else None


def _labels(op: RowOp) -> tuple[tuple[Labels, ...], Labels]:
    """Einsum-style labels for the dimensions of the op's inputs and of its rows."""
    if op.einsum:
        return op.einsum.inputs, op.einsum.outputs[0]
    shape = op.rows.shape
    per_row = (labels_against(tensor.shape, shape) for tensor in op.inputs[1:])
    return ((None,) * op.inputs[0].ndim, *per_row), tuple(range(len(shape)))


def _reshaped(view: View, shape: Shape, target: Shape) -> View | None:
    """The same rows after a reshape, or `None` if one dimension of the target would mix rows with components."""
    # First merge adjacent dimensions into runs, from the last to the first. An inner run has no stride.
    runs: list[tuple[int | None, int]] = []
    for digit, size in zip(reversed(view), reversed(shape)):
        stride = digit[0] if digit else None
        if runs and stride == (None if runs[-1][0] is None else runs[-1][0] * runs[-1][1]):
            runs[-1] = (runs[-1][0], runs[-1][1] * size)
        elif size != 1:
            runs.append((stride, size))
    # Then cut the target's dimensions out of the runs.
    result: list[tuple[int, int] | None] = []
    for size in reversed(target):
        if size == 1:
            result.append(None)
            continue
        if not size or not runs or runs[0][1] % size:
            return None
        stride, left = runs.pop(0)
        result.append(None if stride is None else (stride, size))
        if left > size:
            runs.insert(0, (stride and stride * size, left // size))
    return tuple(reversed(result))
