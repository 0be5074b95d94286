"""Makes the last of several writes to one place win, as it does on one device."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from planner.ir import make, ops
from planner.ir.builder import Builder
from planner.ir.tensor import Tensor, Type, category
from planner.passes.rewriting import rewrites
from planner.sharding.layout import Shape


@rewrites(ops.Put, required=True)
def last_write_wins(builder: Builder, op: ops.Put) -> Tensor | None:
    """`x.at[indices].set(values)` with many indices becomes a scatter-max and a scatter-add.

    The maximum finds the number of the last row that writes to each place, and then only that row is added to a
    cleared place. Unlike a set, both can be split by rows. Exact to the bit, because the one term is added to zero
    as an integer.
    """
    (grid, *indices, valid, values), scale = op.inputs, builder.scale
    window_size = math.prod(values.shape[along] for along in op.passed if along is not None)
    has_few_writes = scale.is_small(values.size // window_size) and not (
        scale.is_small(window_size) and scale.is_large(values.size)
    )
    if op.how != "set" or has_few_writes:
        return None
    varying = {dim for each in (*indices, valid) for dim, size in enumerate(each.shape) if size != 1}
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
