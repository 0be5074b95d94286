"""Work that can be done while planning."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from planner.comm.movement import moved_values
from planner.ir import make, ops
from planner.ir.builder import Builder
from planner.ir.exact import EXACT, ROUNDED_ALIKE
from planner.ir.graph import Op
from planner.ir.rows import RowOp
from planner.ir.tensor import Tensor, category
from planner.passes.rewriting import rewrites


@rewrites(Op, tidies=True)
def fold_constants(builder: Builder, op: Op) -> Tensor | Sequence[Tensor] | None:
    """`arange(2) + 1` becomes the constant [1, 2], and a `cond` on a constant becomes its branch.

    Exact, since only small results are folded, and only by functions on which NumPy and XLA agree to the bit.
    """
    if isinstance(op, ops.Cond) and op.inputs[0] in builder.values:
        index = min(max(int(builder.values[op.inputs[0]]), 0), len(op.bodies) - 1)
        return builder.inline(op.bodies[index], ())
    if not isinstance(op, RowOp):
        return None
    if builder.scale.is_small(op.output.size) and all(tensor in builder.values for tensor in op.inputs):
        with np.errstate(all="ignore"):
            value = _evaluated(op, [builder.values[tensor] for tensor in op.inputs])
            if value is not None:
                return builder.constant(
                    np.broadcast_to(np.asarray(value).astype(op.output.dtype), op.output.shape)
                )
    if isinstance(op, ops.Elementwise) and op.function == "convert_element_type":
        value = builder.uniform_value(op.inputs[0])
        if value is not None and category(value.dtype) in ("bool", "float") and category(op.output.dtype) != "key":
            return make.full(builder, value, op.output.type) if value in (0, 1) and not np.signbit(value) else None
    return None


def _evaluated(op: Op, values: Sequence[np.ndarray]) -> np.ndarray | None:
    match op:
        case ops.Iota():
            return np.arange(op.output.size)
        case ops.Reshape():
            return values[0].reshape(op.output.shape)
        case ops.Broadcast():
            return op.spread(values[0], op.output.shape)
        case ops.Transpose():
            return values[0].transpose(op.permutation)
        case ops.Move():
            return moved_values(values, op.axis, op.output.shape, op.segments)
        case ops.Elementwise(primitive=None) if op.function in EXACT:
            whole_numbers = all(value.dtype.kind in "biu" for value in values)
            floats = all(each.dtype in (np.float32, np.float64) for each in values)
            converts = op.function == "convert_element_type" and op.output.dtype in (np.float32, np.float64)
            exact = whole_numbers or (floats and (converts or op.function in ROUNDED_ALIKE))
            return EXACT[op.function](*values) if exact else None
    return None
