"""Counts and indices of the user's own that pass the range of their integer type without an error."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from planner.ir import ops
from planner.ir.findings import Finding
from planner.ir.graph import Graph, Op
from planner.ir.tensor import Tensor

# Shorter runs of narrow integers wrap on one device too, where the user has seen it or wants it.
LIMIT = 2**31
_SWITCH = "switch on 64-bit integers with jax.config.update('jax_enable_x64', True)"


def wrapping(traced: Graph) -> Iterator[Finding]:
    summed: dict[int, Tensor] = {}  # one sum may have become several ops
    for op, _ in traced.walk():
        if isinstance(op, ops.Iota) and _exceeds(op.output.size - 1, op.output):
            name = "arange" if op.name == "iota" else op.name
            yield _finding(op, f"{name} numbers {op.output.size:,}", "Use one index for each dimension")
        elif isinstance(op, ops.Reduce) and op.how == "sum":
            count = summed.setdefault(op.origin, op.inputs[0]).size // max(op.output.size, 1)
            if _exceeds(count, op.output):
                yield _finding(op, f"A sum adds {count:,}", "Sum floats, with dtype=float")
        elif (
            op.name == "cumsum"
            and op.outputs
            and _exceeds(count := max(op.outputs[0].shape, default=0), op.outputs[0])
        ):
            yield _finding(op, f"cumsum adds {count:,}", "Sum floats, with dtype=float")


def _exceeds(number: int, tensor: Tensor) -> bool:
    return (
        number >= LIMIT and getattr(tensor.dtype, "kind", "") in ("i", "u") and number > np.iinfo(tensor.dtype).max
    )


def _finding(op: Op, subject: str, remedy: str) -> Finding:
    dtype = op.outputs[0].dtype
    message = f"{subject} elements in {dtype.name}, which wraps silently past {np.iinfo(dtype).max:,}."
    return Finding("warning", "integer-overflow", op.source, message, f"{remedy}, or {_SWITCH}.")
