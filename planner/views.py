"""A block seen as rows, one a particle, each with a few components.

A view has an entry for each dimension: `(stride, size)` if its index is that digit of the row
number, and `None` if it is an inner dimension, which every row has in full.
"""

from __future__ import annotations

import math

from planner.candidates import SHORT
from planner.graph import Op, Tensor
from planner.layout import Shape, ceil_div
from planner.signature import Einsum, Indexing, Labels, Reshape, labels_against

View = tuple[tuple[int, int] | None, ...]

# Inner dimensions are unrolled, so their product is bounded: 6³ corners.
MAX_WIDTH = 216 * 3
# Rows in a tile. On a CPU a tile's vectors stay in cache; an accelerator needs enough to fill it.
CPU_TILE, ACCELERATOR_TILE = 4096, 2**21
# A tile's temporaries are some hundred bytes a row, so it is at most this share of the rows.
MIN_TILES = 16
ROW_KINDS = frozenset(
    {"elementwise", "broadcast", "reshape", "transpose", "move", "reduce", "copy", "take", "put"}
)


def tile_rows(total: int, platform: str) -> int:
    """A multiple of 32 where there are several tiles, as strays are flagged in words."""
    largest = CPU_TILE if platform == "cpu" else ACCELERATOR_TILE
    return min(total, largest, ceil_div(total, MIN_TILES * 32) * 32)


def row_count(view: View) -> int:
    return math.prod(digit[1] for digit in view if digit)


def inner_shape(shape: Shape, view: View) -> Shape:
    return tuple(1 if digit else size for size, digit in zip(shape, view))


def width(tensor: Tensor, view: View) -> int:
    return math.prod(inner_shape(tensor.layout.local_shape, view))


def spanning(shape: Shape, dims: range) -> View:
    """The view whose rows are these dimensions, in order."""
    return tuple(
        (math.prod(shape[dim + 1 : dims.stop]), size) if dim in dims and size > 1 else None
        for dim, size in enumerate(shape)
    )


def row_dims(shape: Shape, view: View) -> range | None:
    """The dimensions that are the rows, if they lie together and in order."""
    dims = [dim for dim, digit in enumerate(view) if digit]
    span = range(dims[0], dims[-1] + 1) if dims else range(0)
    return span if spanning(shape, span) == view else None


def guessed(tensor: Tensor) -> View:
    """Short dimensions in front and behind are components."""
    local, longest = tensor.layout.local_shape, max(tensor.shape, default=0)
    long = [dim for dim, size in enumerate(tensor.shape) if size > SHORT or 2 * size > longest]
    view = spanning(local, range(long[0], long[-1] + 1) if long else range(0))
    return view if width(tensor, view) <= 32 else spanning(local, range(len(local)))


def rows_of(op: Op) -> Tensor:
    return op.inputs[-1] if op.kind == "put" else op.output


def input_views(op: Op, view: View) -> list[View | None] | None:
    """How the op's inputs are seen when its rows are; `None` for a grid, or if it does not work by rows."""
    if not works_by_rows(op):
        return None
    if isinstance(op.signature, Reshape):
        source = _reshaped(view, op.output.layout.local_shape, op.inputs[0].layout.local_shape)
        return None if source is None else [source]
    inputs, output = _labels(op)
    digits = {label: digit for label, digit in zip(output, view) if digit}
    if None in digits or (isinstance(op.signature, Einsum) and any(map(digits.get, op.signature.blocked))):
        return None
    views: list[View | None] = [tuple(map(digits.get, labels)) for labels in inputs]
    if op.kind in ("take", "put"):
        views[0] = None
    too_wide = any(own is not None and width(tensor, own) > MAX_WIDTH for tensor, own in zip(op.inputs, views))
    return None if too_wide else views


def inherited(op: Op, position: int, view: View) -> View | None:
    """The view of the op's rows that has the same rows as this view of one input."""
    rows = rows_of(op)
    if isinstance(op.signature, Reshape):
        result = _reshaped(view, op.inputs[0].layout.local_shape, rows.layout.local_shape)
    else:
        inputs, output = _labels(op)
        digits = {label: digit for label, digit in zip(inputs[position], view) if label is not None}
        result = tuple(map(digits.get, output))
    if result is None or row_count(result) != row_count(view) or width(rows, result) > MAX_WIDTH:
        return None
    return result if row_dims(rows.layout.local_shape, result) is not None else None


def works_by_rows(op: Op) -> bool:
    if op.kind not in ROW_KINDS or len(op.outputs) != 1 or op.implementation == "masked":
        return False
    if isinstance(signature := op.signature, Indexing):
        return signature.combine != "set" and op.inputs[0].layout.local_size < 2**31
    if isinstance(signature, Einsum):
        crossing = any(
            label in signature.blocked and tensor.layout.splits_of(dim)
            for tensor in op.outputs
            for dim, label in enumerate(signature.outputs[0])
        )
        return not crossing and not op.output.layout.partial and all(tensor.size for tensor in op.inputs)
    return isinstance(signature, Reshape)


def _labels(op: Op) -> tuple[tuple[Labels, ...], Labels]:
    if isinstance(op.signature, Einsum):
        return op.signature.inputs, op.signature.outputs[0]
    shape = rows_of(op).shape
    per_row = (labels_against(tensor.shape, shape) for tensor in op.inputs[1:])
    return ((None,) * op.inputs[0].ndim, *per_row), tuple(range(len(shape)))


def _reshaped(view: View, shape: Shape, target: Shape) -> View | None:
    runs: list[tuple[int | None, int]] = []  # (stride, or None if inner; size), the least significant first
    for digit, size in zip(reversed(view), reversed(shape)):
        stride = digit[0] if digit else None
        if runs and stride == (None if runs[-1][0] is None else runs[-1][0] * runs[-1][1]):
            runs[-1] = (runs[-1][0], runs[-1][1] * size)
        elif size != 1:
            runs.append((stride, size))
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
