"""Makes the last of several writes to one place win, as it does on one device."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from planner.ir import make, ops
from planner.ir.affine import AffineIndex, AffineIndices, Counter, Unknown
from planner.ir.builder import Builder
from planner.ir.graph import Graph, Op
from planner.ir.tensor import Tensor, Type, category, is_inexact
from planner.passes.rewriting import Context, graph_pass, rewritten
from planner.sharding.layout import Shape
from planner.sharding.scale import SHORT, Scale

# With at least this many independent batches for each device, giving each device whole ones balances the load.
BATCHES_PER_DEVICE = 4


@functools.partial(graph_pass, required=True)
def last_write_wins(graph: Graph, context: Context) -> Graph:
    """Gives `x.at[indices].set(values)` a form whose rows can be split, and in which the last write still wins.

    | The scatter | Becomes |
    |---|---|
    | is on one device, or has few writes | Nothing else: one device writes all rows in order. |
    | has many batches, each with its own part of the grid | A batched scatter, which is split by batches. |
    | has indices with no known pattern, such as a permutation | A `DistributedSet`, which sends each row once. |
    | paints cells, or writes into a small table | A scatter-max and a scatter-add, which need halos or sums. |

    Exact to the bit.
    """

    def rule(builder: Builder, op: Op) -> Sequence[Tensor] | None:
        if not isinstance(op, ops.Put) or op.how != "set" or _has_few_writes(builder.scale, op):
            return None
        batched = _with_batch_dims(builder, op)
        batches = math.prod(op.rows.shape[dim] for dim in _varying_dims(op) if dim in batched.passed)
        if batches >= BATCHES_PER_DEVICE * context.mesh.size:
            return None if batched is op else builder.add(batched, batched.inputs, [op.output.type])
        if _is_worth_sending(builder, op):
            return builder.add(ops.DistributedSet(op.passed, "set"), op.inputs, [op.output.type])
        return [by_max_and_add(builder, op)]

    has_sets = any(isinstance(op, ops.Put) and op.how == "set" for op, _ in graph.walk())
    return rewritten(graph, context, rule, ops.Put) if has_sets and context.mesh.size > 1 else graph


def needs_splitting(scale: Scale, table: int, rows: int) -> bool:
    """Whether a table of this size, which this many rows access, is too large for each device to hold."""
    return scale.is_large(table) or (not scale.is_small(table) and SHORT * table >= rows)


def _has_few_writes(scale: Scale, op: ops.Put) -> bool:
    window_size = math.prod(op.rows.shape[along] for along in op.passed if along is not None)
    is_wide = scale.is_small(window_size) and scale.is_large(op.rows.size)
    return scale.is_small(op.rows.size // window_size) and not is_wide


def _varying_dims(op: ops.Put) -> set[int]:
    """The dimensions of the rows along which an index or the mask varies."""
    return {dim for each in op.inputs[1:-1] for dim, size in enumerate(each.shape) if size != 1}


def _with_batch_dims(builder: Builder, op: ops.Put) -> ops.Put:
    """Drops each index that only counts along a dimension of the rows, as in `x.at[arange(n), j]` does."""
    counters = [AffineIndex.of(Counter(dim, size)) for dim, size in enumerate(op.rows.shape)]
    grid, passed, kept = op.inputs[0], list(op.passed), dict(zip(op.indexed, op.indices))
    for dim, index in zip(op.indexed, op.indices):
        try:
            formula = AffineIndices(builder).at(index, counters)
        except Unknown:
            continue
        along = counters.index(formula) if formula.terms and formula in counters else None
        if along not in passed and along is not None and op.rows.shape[along] == grid.shape[dim] and len(kept) > 1:
            passed[dim] = along
            del kept[dim]
    is_same = len(kept) == len(op.indexed)
    return op if is_same else op.but(passed=tuple(passed), inputs=(grid, *kept.values(), *op.inputs[-2:]))


def _is_worth_sending(builder: Builder, op: ops.Put) -> bool:
    """Whether the grid has to be split along its indexed dimensions, and a halo would catch few of the rows.

    A halo catches most of them if the indices are rounded positions, or those of a window.
    """
    grid, scale = op.inputs[0], builder.scale
    places = math.prod(grid.shape[dim] for dim in op.indexed)
    points = math.prod(size for dim, size in enumerate(op.rows.shape) if dim not in op.passed)
    if scale.is_small(places) or not needs_splitting(scale, grid.size, op.rows.size):
        return False
    if max(index.size for index in op.indices) < points:
        return False
    return not any(is_inexact(x.dtype) and not scale.is_small(x.size) for x in _index_sources(builder, op))


def _index_sources(builder: Builder, op: ops.Put) -> set[Tensor]:
    """The numbers from which the indices are computed row by row, and the indices themselves."""
    found, waiting = set[Tensor](), list(op.indices)
    while waiting:
        found.add(tensor := waiting.pop())
        producer = builder.producers.get(tensor)
        if producer and (producer.is_fusible or isinstance(producer, ops.Reduce | ops.Dot | ops.Annotation)):
            waiting += [each for each in producer.inputs if each.dtype != bool and each not in found]
    return found


def by_max_and_add(builder: Builder, op: ops.Put) -> Tensor:
    """A set as a scatter-max, which finds the last row that writes to each place, and a scatter-add of that row.

    The one term is added to zero as an integer, so it keeps every bit.
    """
    grid, *indices, valid, values = op.inputs
    varying = _varying_dims(op)
    window_dims = [dim for dim, along in enumerate(op.passed) if along is not None and along not in varying]
    # All elements of a window have the same winner, so the winners need none of those dimensions.
    rows = tuple(
        1 if dim in (op.passed[d] for d in window_dims) else size for dim, size in enumerate(values.shape)
    )
    places = Type(tuple(size for dim, size in enumerate(grid.shape) if dim not in window_dims), np.dtype(np.int32))
    passed = tuple(along for dim, along in enumerate(op.passed) if dim not in window_dims)
    for dims in _groups_within_32_bits(rows):
        row_number = make.full(builder, 0, Type(rows, places.dtype))
        for dim in dims:
            row_number = make.apply(
                builder,
                "add",
                make.scaled(builder, row_number, rows[dim]),
                make.iota(builder, np.int32, rows, dim),
            )
        (winners,) = builder.add(
            ops.Put(passed, "max"), [make.full(builder, -1, places), *indices, valid, row_number], [places]
        )
        has_won = make.apply(builder, "eq", make.take(builder, winners, indices, passed, rows), row_number)
        valid = make.apply(builder, "and", valid, has_won)
    written = make.apply(builder, "ge", winners, make.scalar(builder, 0, np.int32))
    written = make.reshape(
        builder, written, [1 if dim in window_dims else size for dim, size in enumerate(grid.shape)]
    )

    def replaced(old: Tensor, new: Tensor) -> Tensor:
        cleared = make.where(builder, written, make.scalar(builder, 0, old.dtype), old)
        add = op.but(how="max" if old.dtype == bool else "sum")
        return builder.add(add, [cleared, *indices, valid, new], [old.type])[0]

    return _on_integers(builder, replaced, grid, values)


def _on_integers(builder: Builder, fn: Callable[..., Tensor], *operands: Tensor) -> Tensor:
    """Applies `fn` to the operands' bits, since float arithmetic would flush subnormal numbers and change NaNs."""
    dtype = operands[0].dtype
    if category(dtype) == "complex":
        part_type = np.finfo(dtype).dtype
        parts = (
            _on_integers(builder, fn, *(make.apply(builder, part, x, dtype=part_type) for x in operands))
            for part in ("real", "imag")
        )
        return make.apply(builder, "complex", *parts, dtype=dtype)
    if category(dtype) != "float":
        return fn(*operands)
    # NumPy has no integers as narrow as these floats. They have no NaN, so widening them loses nothing.
    if dtype.name.startswith(("float4", "float6_")):
        wide = (make.convert(builder, x, np.float32) for x in operands)
        return make.convert(builder, _on_integers(builder, fn, *wide), dtype)
    integers = np.dtype(f"uint{8 * dtype.itemsize}")
    result = fn(*(make.apply(builder, "bitcast_convert_type", x, dtype=integers) for x in operands))
    return make.apply(builder, "bitcast_convert_type", result, dtype=dtype)


def _groups_within_32_bits(rows: Shape) -> list[list[int]]:
    """Divides the dimensions into consecutive groups, such that the rows of each can be numbered in 32 bits."""
    groups: list[list[int]] = [[]]
    for dim in range(len(rows)):
        if groups[-1] and np.prod([rows[each] for each in (*groups[-1], dim)], dtype=float) >= 2**31:
            groups.append([])
        groups[-1].append(dim)
    return groups
