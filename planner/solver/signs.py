"""Which puts may leave -0 in a cell. A sum between devices would make that +0, unless it is told."""

from __future__ import annotations

import numpy as np

from planner.ir import ops
from planner.ir.graph import Graph, Op
from planner.ir.tensor import Tensor, is_inexact


def signed_sums(graph: Graph) -> set[Op]:
    """A sum is -0 only if all its terms are, so a put into a grid of plain zeros is none of these."""
    plain = _without_negative_zero(graph, set())
    sums = (op for op, _ in graph.walk() if isinstance(op, ops.Put) and op.how == "sum")
    return {op for op in sums if is_inexact(op.output.dtype) and op.inputs[0] not in plain}


def _without_negative_zero(graph: Graph, known: set[Tensor]) -> set[Tensor]:
    """The tensors that are known to hold none, given some of those that the graph reads."""
    plain = known & {*graph.inputs, *graph.captures}
    for op in graph.ops:
        if isinstance(op, ops.Loop):
            plain |= _in_a_loop(op, plain)
        elif isinstance(op, ops.Cond):
            for body in op.bodies:
                plain |= _without_negative_zero(body, plain)
            ends = zip(op.outputs, *(body.outputs for body in op.bodies))
            plain |= {result for result, *each in ends if plain.issuperset(each)}
        elif _gives_none(op, plain):
            plain.add(op.output)
    return plain


def _in_a_loop(op: ops.Loop, plain: set[Tensor]) -> set[Tensor]:
    body = op.bodies[-1]
    carries = [i for i in range(op.carries) if op.inputs[i] in plain]
    while True:
        inside = _without_negative_zero(body, {*plain & {*body.captures}, *(body.inputs[i] for i in carries)})
        if (lasting := [i for i in carries if body.outputs[i] in inside]) == carries:
            return inside | {op.outputs[i] for i in carries}
        carries = lasting


def _gives_none(op: Op, plain: set[Tensor]) -> bool:
    if isinstance(op, ops.Constant) and is_inexact(op.output.dtype):
        return not any(np.any((part == 0) & np.signbit(part)) for part in (op.value.real, op.value.imag))
    if isinstance(op, ops.Put):
        return op.how == "sum" and op.inputs[0] in plain
    moves = isinstance(op, ops.Reshape | ops.Broadcast | ops.Transpose | ops.Move | ops.Copy | ops.Annotation)
    return moves and plain.issuperset(op.inputs)
