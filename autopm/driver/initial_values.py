"""Finds reductions whose result depends on how many times XLA uses the initial value, which is unspecified."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import jax
import numpy as np

from autopm import compat
from autopm.frontend.rules.reductions import may_repeat_initial_value, not_neutral
from planner.ir import ops
from planner.ir.findings import Finding
from planner.ir.graph import Graph


def initial_values(traced: Graph) -> Iterator[Finding]:
    """Yields an error for each long `lax.reduce` whose constant initial value is not safe to use twice."""
    every = [op for op, _ in traced.walk()]
    values = {op.output: op.value for op in every if isinstance(op, ops.Constant)}
    for op in (op for op in every if isinstance(op, ops.CustomReduce)):
        starts = op.inputs[len(op.outputs) :]
        is_long = may_repeat_initial_value(op.inputs[0], op.primitive.params["dimensions"])
        if (
            is_long
            and all(start in values for start in starts)
            and _changes_when_repeated(op, [values[x] for x in starts])
        ):
            yield not_neutral(op.source)


def _changes_when_repeated(op: ops.CustomReduce, starts: Sequence[np.ndarray]) -> bool:
    with jax.ensure_compile_time_eval(), compat.mesh_context(), compat.keeping(each.dtype for each in starts):
        twice = compat.evaluate(op.primitive.params["jaxpr"], *starts, *starts)
    return not all(np.array_equal(a, b, equal_nan=True) for a, b in zip(starts, twice))
