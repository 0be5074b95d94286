"""Chooses the *anchors*: the ops around which particle regions form."""

from __future__ import annotations

import math
from collections.abc import Sequence

from planner.ir import ops
from planner.ir.graph import Op
from planner.ir.tensor import Tensor, is_inexact
from planner.sharding.scale import SHORT, Scale

# A chain of this many table lookups is worth a region of its own.
SEARCH_DEPTH = 3
# From this many features on, copying or adding a row as one vector is faster than a kernel's single numbers.
MANY_FEATURES = 8
# A product with a matrix whose sides are both this long is a layer of a network, and not a change of coordinates.
LAYER_FEATURES = 4


def grid_accesses(op_list: Sequence[Op], scale: Scale) -> set[Op]:
    """The paints, histograms and reads that gain from a kernel, or that need one in order to route their strays.

    That leaves out a gather or sum of features along edges, if the nodes are on this device and the features are
    stored anyway, as a network's layers need them to be. XLA moves each row of features as one vector.
    """
    layer_rows = {op.inputs[0].shape[0] for op in op_list if _is_layer(op)}
    row_ops = [op for op in op_list if op.works_by_rows]
    computed, read = {op.output for op in row_ops}, {tensor for op in row_ops for tensor in op.inputs}

    def is_left_to_xla(op: ops.Indexing) -> bool:
        features = _features(op) if op.implementation != "routed" else 0
        is_alone = op.rows not in (computed if isinstance(op, ops.Put) else read)
        return (features >= MANY_FEATURES and is_alone) or (features > 1 and op.rows.shape[0] in layer_rows)

    accesses = (op for op in op_list if isinstance(op, ops.Indexing) and _is_grid_access(op, scale))
    return {op for op in accesses if not is_left_to_xla(op)}


def _is_layer(op: Op) -> bool:
    """Whether the op multiplies each row by one matrix of weights, as `rows @ weights` does."""
    if not isinstance(op, ops.Dot) or op.batch[0] or op.contracted[0] != (1,):
        return False
    return op.inputs[1].ndim == 2 and min(op.inputs[1].shape) >= LAYER_FEATURES


def _features(op: ops.Indexing) -> int:
    """The width of a row, if the op is `nodes[i]` or a `segment_sum` of floats for a vector `i`. Otherwise 0."""
    by_edge = op.rows.ndim > 1 and op.passed == (None, *range(1, op.rows.ndim))
    by_edge = by_edge and op.indices[0].size == op.rows.shape[0]
    return math.prod(op.rows.shape[1:]) if by_edge and is_inexact(op.rows.dtype) else 0


def _is_grid_access(op: ops.Indexing, scale: Scale) -> bool:
    """Whether the op is a paint, a histogram or a read of a grid. A lookup in a small table is not."""
    if isinstance(op, ops.Lookup) or not op.works_by_rows:
        return False
    if op.implementation == "routed":
        return True
    indexed_size = math.prod(op.inputs[0].shape[dim] for dim in op.indexed)
    is_table = isinstance(op, ops.Take) and scale.is_small(indexed_size)
    return not is_table and bool(op.rows.size) and any(scale.is_large(index.size) for index in op.indices)


def chained_lookups(op_list: Sequence[Op], scale: Scale) -> set[Op]:
    """The table lookups that depend on several earlier ones, as in a binary search.

    They serve as anchors too, because XLA would repeat all the earlier lookups for each of them.
    """
    depths: dict[Tensor, int] = {}
    for op in op_list:
        if op.works_by_rows and scale.is_large(op.output.size):
            is_lookup = isinstance(op, ops.Lookup)
            depths[op.output] = max((depths.get(tensor, 0) for tensor in op.inputs), default=0) + is_lookup
    return {op for op in op_list if isinstance(op, ops.Lookup) and depths.get(op.output, 0) >= SEARCH_DEPTH}


def stacks_of_stored_arrays(op_list: Sequence[Op], scale: Scale) -> set[Op]:
    """The ops like `jnp.stack(fields, axis=-1)` whose pieces are in memory anyway, as the results of FFTs are.

    They serve as anchors on a CPU, where XLA interleaves the pieces one element at a time, stores the stack, and
    does not vectorise the arithmetic on its components either.
    """
    stored = {tensor for op in op_list if isinstance(op, ops.Fft) for tensor in op.outputs}
    stacks: set[Op] = set()
    for op in op_list:
        if isinstance(op, ops.Reshape) and op.inputs[0] in stored:
            stored.add(op.output)
        elif isinstance(op, ops.Move) and op.works_by_rows and scale.is_large(op.output.size):
            is_stack = op.axis == op.output.ndim - 1 and 1 < op.output.shape[-1] == len(op.inputs) <= SHORT
            if is_stack and stored.issuperset(op.inputs):
                stacks.add(op)
    return stacks
