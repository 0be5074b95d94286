"""Constant folding: computing small values while planning."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from planner.comm.movement import moved_values
from planner.ir import make, ops
from planner.ir.builder import Builder
from planner.ir.exact import EXACT, ROUNDED_ALIKE
from planner.ir.graph import Op
from planner.ir.rows import RowOp
from planner.ir.tensor import Tensor, category
from planner.passes.rewriting import rewrites
from planner.sharding.scale import Scale

# The functions from which wavenumbers are computed. NumPy may round their results differently from XLA.
_APPROXIMATE: dict[str, Callable[..., Any]] = EXACT | {
    "div": lambda x, y: x / y if x.dtype.kind in "fc" else np.trunc(x / y),
    "rem": np.fmod,
    "complex": lambda real, imaginary: real + 1j * imaginary,
    **{name: getattr(np, name) for name in ("abs", "conj", "cos", "floor", "imag", "real", "sign", "sin", "sqrt")},
}
# A value is not estimated if it takes more ops than this to compute.
MAX_ESTIMATED_OPS = 100


@rewrites(Op, canonicalizes=True)
def fold_constants(builder: Builder, op: Op) -> Tensor | Sequence[Tensor] | None:
    """`arange(2) + 1` becomes the constant [1, 2], and a `cond` on a constant becomes the branch that it takes.

    Exact, since only small results are folded, and only through functions on which NumPy and XLA agree to the bit.
    """
    if isinstance(op, ops.Cond) and op.inputs[0] in builder.values:
        index = min(max(int(builder.values[op.inputs[0]]), 0), len(op.bodies) - 1)
        return builder.inline(op.bodies[index], ())
    if not isinstance(op, RowOp | ops.Bind) or len(op.outputs) != 1:
        return None
    if isinstance(op, ops.Reduce) and op.how == "sum" and op.output.size and not op.inputs[0].size:
        # The gradient of a pad of width zero is such a sum. An empty operand is never split, so the result would
        # not be.
        return make.full(builder, 0, op.output.type)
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
    """The op's result for these operands, or `None` if NumPy might not compute it exactly as XLA does."""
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
        case ops.Bind() if op.primitive.name == "dynamic_slice":
            table, sizes = values[0], op.output.shape
            starts = (min(max(int(at), 0), n - size) for at, n, size in zip(values[1:], table.shape, sizes))
            return table[tuple(slice(start, start + size) for start, size in zip(starts, sizes))]
        case ops.Elementwise(primitive=None) if op.function in EXACT:
            are_integers = all(value.dtype.kind in "biu" for value in values)
            floats = all(each.dtype in (np.float32, np.float64) for each in values)
            converts = op.function == "convert_element_type" and op.output.dtype in (np.float32, np.float64)
            exact = are_integers or (floats and (converts or op.function in ROUNDED_ALIKE))
            return EXACT[op.function](*values) if exact and not _wraps(op, values) else None
    return None


def _wraps(op: ops.Elementwise, values: Sequence[np.ndarray]) -> bool:
    """Whether the arithmetic overflows 32 bits. It is then not folded, so that `check_overflow` can report it."""
    dtype = op.output.dtype
    if op.function not in ("add", "sub", "mul") or dtype not in (np.int32, np.uint32):
        return False
    wide = EXACT[op.function](*(value.astype(np.int64) for value in values))
    return bool(np.any(wide != wide.astype(dtype)))


def estimated_value(tensor: Tensor, producers: Mapping[Tensor, Op], scale: Scale) -> np.ndarray | None:
    """The value of a small tensor up to rounding, if simple functions compute it from constants.

    The estimate may guide a decision, but must not replace the tensor.
    """
    values: dict[Tensor, np.ndarray | None] = {}

    def estimate(tensor: Tensor) -> np.ndarray | None:
        op = producers.get(tensor)
        if isinstance(op, ops.Constant):
            return op.value
        if tensor in values or not isinstance(op, RowOp) or len(values) > MAX_ESTIMATED_OPS:
            return values.get(tensor)
        values[tensor] = None
        operands = [x for x in map(estimate, op.inputs) if x is not None] if scale.is_small(tensor.size) else None
        if operands is None or len(operands) < len(op.inputs):
            return None
        if isinstance(op, ops.Elementwise):
            value = _APPROXIMATE[op.function](*operands) if op.function in _APPROXIMATE else None
        else:
            value = _evaluated(op, operands)
        if value is not None:
            kept = value if category(tensor.dtype) == "complex" else np.real(value)
            values[tensor] = np.broadcast_to(np.asarray(kept).astype(tensor.dtype), tensor.shape)
        return values[tensor]

    with np.errstate(all="ignore"):
        return estimate(tensor)
