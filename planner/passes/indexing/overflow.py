"""Makes it an error for a 32-bit index or count to overflow.

If the overflow is certain, planning raises the error. Otherwise the call raises it when it happens.
`planner/ir/wrapping.py` finds the ops in question.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from planner.ir import make, ops
from planner.ir.builder import Builder
from planner.ir.findings import Finding
from planner.ir.graph import Graph, Op
from planner.ir.tensor import Tensor, Type
from planner.ir.wrapping import wrapping
from planner.passes.rewriting import Context, graph_pass, rewritten

INTEGER_OVERFLOW = "integer-overflow"
USE_64_BITS = (
    "switch on 64-bit integers with jax.config.update('jax_enable_x64', True), and make these int64. Floats then "
    "default to float64: to keep them at 32 bits, pass float32 arguments, and give dtype=jnp.float32 to zeros, "
    "linspace, fftfreq, random draws and NumPy constants"
)


@functools.partial(graph_pass, required=True)
def check_overflow(graph: Graph, context: Context) -> Graph:
    """An op that might overflow is computed in 64 bits and checked. One that must overflow gets a failing check.

    Exact, since the result is narrowed again, and a value that passes the check is unchanged by that.
    """
    found = wrapping(graph, context.scale)
    certain = {op.outputs: largest for op, largest in found.certain.items()}
    possible = {op.outputs for op in found.possible}

    def rule(builder: Builder, op: Op) -> Sequence[Tensor] | None:
        if op.outputs in certain:
            _check(builder, make.scalar(builder, False, bool), _finding(op, certain[op.outputs]), is_certain=True)
        elif op.outputs in possible:
            wide = _in_64_bits(builder, op)
            narrow = make.convert(builder, wide, op.output.dtype)
            fits = make.apply(builder, "eq", make.convert(builder, narrow, wide.dtype), wide)
            _check(builder, make.reduce(builder, fits, range(fits.ndim), "and"), _finding(op, None))
            return [narrow]
        return None

    return rewritten(graph, context, rule) if certain or possible else graph


def _in_64_bits(builder: Builder, op: Op) -> Tensor:
    if isinstance(op, ops.Elementwise) and op.function == "convert_element_type":
        return make.convert(builder, op.inputs[0], np.int64)
    unchanged = range(1, len(op.inputs) - 1) if isinstance(op, ops.Put) else ()  # its indices and its mask
    operands = [x if i in unchanged else make.convert(builder, x, np.int64) for i, x in enumerate(op.inputs)]
    return builder.add(op, operands, [Type(op.output.shape, np.dtype(np.int64))])[0]


def _check(builder: Builder, holds: Tensor, finding: Finding, is_certain: bool = False) -> None:
    builder.add(
        ops.Check(finding, is_certain, name="check", source=finding.source, effectful=True), [holds], [holds.type]
    )


def _finding(op: Op, largest: float | None) -> Finding:
    """The error for this op. `largest` is the value that it would reach, if that is known while planning."""
    dtype = op.output.dtype
    if isinstance(op, ops.Iota):
        subject = f"{'arange' if op.name == 'iota' else op.name} numbers {int(largest or 0) + 1:,} elements"
        remedy = "Use one index for each dimension"
    elif isinstance(op, ops.Reduce | ops.Cumulative | ops.Put):
        subject = f"A sum reaches {int(largest):,}" if largest else "A sum has overflowed"
        remedy = "Sum floats, with dtype=jnp.float32"
    else:
        subject = f"An index or count reaches {int(largest):,}" if largest else "An index or count has overflowed"
        remedy = "Use one index for each dimension (jnp.lexsort sorts by several)"
    message = f"{subject} in {dtype.name}, which wraps past {np.iinfo(dtype).max:,}."
    return Finding("error", INTEGER_OVERFLOW, op.source, message, f"{remedy}, or {USE_64_BITS}.")
