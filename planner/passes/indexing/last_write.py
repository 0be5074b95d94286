"""Of several writes to one place the last stays, as on one device."""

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
    """A set with many indices becomes a maximum that finds each place's last row, and a sum of that row alone.

    Exact to the bit: the one term is added to 0 as an integer. A set cannot be split by rows, and a sum can.
    """
    (grid, *indices, valid, values), scale = op.inputs, builder.scale
    whole = math.prod(values.shape[along] for along in op.passed if along is not None)
    few = scale.is_small(values.size // whole) and not (scale.is_small(whole) and scale.is_large(values.size))
    if op.how != "set" or few:
        return None
    varying = {dim for each in (*indices, valid) for dim, size in enumerate(each.shape) if size != 1}
    alike = [dim for dim, along in enumerate(op.passed) if along is not None and along not in varying]
    rows = tuple(1 if dim in (op.passed[d] for d in alike) else size for dim, size in enumerate(values.shape))
    places = Type(tuple(size for dim, size in enumerate(grid.shape) if dim not in alike), np.dtype(np.int32))
    passed = tuple(along for dim, along in enumerate(op.passed) if dim not in alike)
    for dims in _countable(rows):
        serial = make.full(builder, 0, Type(rows, places.dtype))
        for dim in dims:
            serial = make.apply(
                builder, "add", make.scaled(builder, serial, rows[dim]), make.iota(builder, np.int32, rows, dim)
            )
        (winners,) = builder.add(
            ops.Put(passed, "max"), [make.full(builder, -1, places), *indices, valid, serial], [places]
        )
        has_won = make.apply(builder, "eq", make.take(builder, winners, indices, passed, rows), serial)
        valid = make.apply(builder, "and", valid, has_won)
    written = make.apply(builder, "ge", winners, make.scalar(builder, 0, np.int32))
    written = make.reshape(builder, written, [1 if dim in alike else size for dim, size in enumerate(grid.shape)])

    def replaced(old: Tensor, new: Tensor) -> Tensor:
        cleared = make.where(builder, written, make.scalar(builder, 0, old.dtype), old)
        add = op.but(how="max" if old.dtype == bool else "sum")
        return builder.add(add, [cleared, *indices, valid, new], [old.type])[0]

    return _on_integers(builder, replaced, grid, values)


def _on_integers(builder: Builder, fn: Callable[..., Tensor], *operands: Tensor) -> Tensor:
    """Applies `fn` to the bits of floats. Float arithmetic would flush subnormal numbers and change NaNs."""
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
    if dtype.name.startswith(("float4", "float6_")):  # NumPy has no integers so narrow, and these have no NaN
        wide = (make.convert(builder, x, np.float32) for x in operands)
        return make.convert(builder, _on_integers(builder, fn, *wide), dtype)
    integers = np.dtype(f"uint{8 * dtype.itemsize}")
    result = fn(*(make.apply(builder, "bitcast_convert_type", x, dtype=integers) for x in operands))
    return make.apply(builder, "bitcast_convert_type", result, dtype=dtype)


def _countable(rows: Shape) -> list[list[int]]:
    """The dimensions in groups whose rows can be numbered in 32 bits."""
    groups: list[list[int]] = [[]]
    for dim in range(len(rows)):
        if groups[-1] and np.prod([rows[each] for each in (*groups[-1], dim)], dtype=float) >= 2**31:
            groups.append([])
        groups[-1].append(dim)
    return groups
