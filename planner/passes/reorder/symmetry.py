"""Which ops cannot tell in what order their rows come.

`pos * 2` gives the same rows in the same order as it got them, and `pos.sum(0)` or a paint gives the same result
for any order, up to rounding. `pos[0]` and `jnp.cumsum(pos)` see the order.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from planner.ir import ops
from planner.ir.dims import Einsum, Labels, labels_against, pointwise
from planner.ir.graph import Op
from planner.ir.ops.reordering import Rows
from planner.ir.tensor import Tensor
from planner.kernel.nest import LoopNest

# Besides the ops that are resizable, these treat all indices of a labelled dimension alike.
_SYMMETRIC = (ops.Copy, ops.Gamma, ops.Linalg, ops.DynamicSlice, ops.DynamicUpdateSlice, ops.Map, ops.TopK)


class Passage(NamedTuple):
    """How rows pass through an op. `None` stands for a tensor that does not have them.

    Attributes:
        inputs: The row dimensions of each input. All that have any must come in the same order.
        outputs: The row dimensions of each output, which will have that order too.
    """

    inputs: Sequence[Rows | None]
    outputs: Sequence[Rows | None]


def passage(op: Op, position: int, rows: Rows) -> Passage | None:
    """How these rows of one tensor pass through the op, or `None` if it sees their order.

    `position` counts the inputs, and then the outputs.
    """
    einsum = None if op.effectful or not all(x.size for x in (*op.inputs, *op.outputs)) else _labels(op)
    if einsum is None:
        return None
    tensors = (*einsum.inputs, *einsum.outputs)
    wanted = [tensors[position][dim] for dim in rows]
    if any(label is None or label in einsum.blocked for label in wanted):
        return None
    having = [labels for labels in tensors if wanted[-1] in labels]
    if any(labels.count(label) != 1 for labels in having for label in wanted):
        return None
    found = [tuple(map(labels.index, wanted)) if wanted[-1] in labels else None for labels in tensors]
    inputs, outputs = found[: len(op.inputs)], found[len(op.inputs) :]
    if not any(inputs) and not isinstance(op, ops.Broadcast):
        return None
    return Passage(inputs, outputs) if all(outputs) or einsum.reduction in ops.COMBINERS else None


def _labels(op: Op) -> Einsum | None:
    """Labels for the dimensions along which the op treats every index alike."""
    if isinstance(op, ops.Reshape):
        (source,), result = op.inputs, op.output
        return Einsum((_places(source, result),), (_places(result, source),))
    if isinstance(op, ops.Indexing):
        per_row = tuple(labels_against(tensor.shape, op.rows.shape) for tensor in op.inputs[1:])
        if isinstance(op, ops.Put):
            return Einsum((op.passed, *per_row), (op.passed,), op.how)
        return Einsum((op.passed, *per_row), (tuple(range(op.output.ndim)),))
    if isinstance(op, LoopNest):
        inputs = tuple((0, None) if i < op.row_inputs else (None,) * x.ndim for i, x in enumerate(op.inputs))
        outputs = ((0, None),) * (len(op.outputs) - op.grids) + inputs[len(inputs) - op.grids :]
        is_set = any(op.how_painted(grid) == "set" for grid in range(-op.grids, 0))
        return Einsum(inputs, outputs, "set" if is_set else "sum")
    if isinstance(op, ops.Annotation):
        return pointwise([op.output.shape], op.output.shape)
    if isinstance(op, ops.RandomBits) and op.einsum:
        # An element hashes its position in the dimensions that the keys do not have.
        (keys,) = op.einsum.inputs
        return Einsum((keys,), ((*keys, *(None,) * (op.output.ndim - len(keys))),))
    return op.einsum if op.is_resizable or isinstance(op, _SYMMETRIC) else None


def _places(tensor: Tensor, other: Tensor) -> Labels:
    """Labels the dimensions that a reshape between the two tensors leaves intact."""
    own, others = ([(math.prod(x.shape[:dim]), size) for dim, size in enumerate(x.shape)] for x in (tensor, other))
    return tuple(place if place[1] > 1 and place in others else None for place in own)
