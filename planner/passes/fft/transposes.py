"""Cancels the transposes around work in Fourier space.

jaxDecomp, and so JaxPM, transposes a spectrum after the forward FFT and back after the inverse one. Sharding needs
none of that here, and each transpose would be a pass over memory that leaves the FFT's axes out of order.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from planner.ir import make, ops
from planner.ir.builder import Builder
from planner.ir.graph import Graph, Op
from planner.ir.tensor import Tensor, Type
from planner.passes.rewriting import Context, graph_pass, rewritten

Permutation = tuple[int, ...]


@graph_pass
def cancel_transposes(graph: Graph, context: Context) -> Graph:
    """Turn `ifftn(g(x.T)).T` into `ifftn(g(x))` for an elementwise g, wherever that leaves fewer transposes.

    Exact up to the order of an FFT's passes: elementwise ops and FFTs commute with transposes.
    """
    orders: dict[Tensor, Permutation] = {}
    for body in graph.nested_graphs():
        orders |= _orders_to_undo(body, context)

    def rule(builder: Builder, op: Op) -> Sequence[Tensor] | None:
        if not isinstance(op, ops.Elementwise | ops.Fft) or (order := orders.get(op.output)) is None:
            return None
        # `merge_shapes` cancels the transposes between one op and the next.
        inverse = _inverse(order)
        inputs = [_transposed(builder, tensor, inverse) for tensor in op.inputs]
        result = Type(tuple(op.output.shape[dim] for dim in inverse), op.output.dtype)
        if isinstance(op, ops.Fft):
            computed = make.fft(builder, inputs[0], op.transform, [order[axis] for axis in op.axes], result)
        else:
            (computed,) = builder.add(op, inputs, [result])
        return [make.transpose(builder, computed, order)]

    return rewritten(graph, context, rule) if orders else graph


def _orders_to_undo(graph: Graph, context: Context) -> dict[Tensor, Permutation]:
    """For the result of each op that is to be rewritten, the permutation that its operands have been given."""
    orders: dict[Tensor, Permutation] = {}
    seen: set[Op] = set()
    # A transpose between two groups disappears only if just one of them is rewritten.
    cancelled: set[Op] = set()
    for fft in graph.ops:
        if not isinstance(fft, ops.Fft) or fft in seen or not context.scale.is_large(fft.output.size):
            continue
        group, sources = _group_of(fft, graph)
        seen |= group
        before = [graph.producers.get(tensor) for tensor in sources]
        if not (order := next((op.permutation for op in before if isinstance(op, ops.Transpose)), None)):
            continue
        after = {user for op in group for user in graph.users.get(op.output, []) if user not in group}
        gone = {*_transposes(before, order), *_transposes([*after], _inverse(order))} - cancelled
        needed = sum(not isinstance(op, ops.Broadcast) for op in before) + len(after) - len(gone)
        if len(gone) > needed + sum(op.output in graph.outputs for op in group):
            cancelled |= gone
            orders |= {op.output: order for op in group}
    return orders


def _group_of(fft: ops.Fft, graph: Graph) -> tuple[set[Op], list[Tensor]]:
    """The FFTs and elementwise ops that are linked to this FFT by whole arrays, and the arrays that enter them."""
    group: set[Op] = {fft}
    sources: dict[Tensor, None] = {}
    stack: list[Op] = [fft]
    while stack:
        op = stack.pop()
        linked = [user for user in graph.users.get(op.output, []) if op.output in _whole_operands(user)]
        for tensor in _whole_operands(op):
            if isinstance(producer := graph.producers.get(tensor), ops.Elementwise | ops.Fft):
                linked.append(producer)
            else:
                sources[tensor] = None
        stack += [each for each in dict.fromkeys(linked) if each not in group]
        group.update(linked)
    return group, list(sources)


def _whole_operands(op: Op) -> list[Tensor]:
    """The operands of an FFT or an elementwise op, apart from factors that it broadcasts. Other ops have none."""
    if isinstance(op, ops.Elementwise):
        return [tensor for tensor in op.inputs if tensor.shape == op.output.shape]
    return [*op.inputs] if isinstance(op, ops.Fft) else []


def _transposes(candidates: Sequence[Op | None], order: Permutation) -> list[Op]:
    return [op for op in candidates if isinstance(op, ops.Transpose) and op.permutation == order]


def _inverse(order: Permutation) -> Permutation:
    return tuple(np.argsort(order).tolist())


def _transposed(builder: Builder, x: Tensor, order: Permutation) -> Tensor:
    """Transposes an operand. A scalar stays as it is, and a broadcast remains one."""
    if spread := builder.produced_by(x, ops.Broadcast):
        kept = [dim for dim in order if dim in spread.axes]
        core = make.transpose(builder, spread.inputs[0], [spread.axes.index(dim) for dim in kept])
        return make.broadcast(builder, core, tuple(x.shape[dim] for dim in order), list(map(order.index, kept)))
    return make.transpose(builder, x, order) if x.ndim else x
