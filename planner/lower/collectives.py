"""Splits each op that both computes and communicates into local ops and collectives.

The solver prices a convolution, say, together with its halo. Afterwards the halo becomes an op of its own:

    y = convolution x w        ->        wide = halo_fill x
                                         y = convolution wide w
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from typing import Any

from planner.comm.halo import HaloSchedule
from planner.ir import ops
from planner.ir.graph import Graph, Op
from planner.ir.inserted import halo_fill, halo_fold, on_behalf_of, placed_like, reshard_ops
from planner.ir.tensor import Tensor
from planner.kernel.launch import Launch
from planner.passes.rewriting import Context, graph_pass
from planner.sharding.layout import Layout, Split


@functools.partial(graph_pass, required=True)
def expose_collectives(graph: Graph, context: Context) -> Graph:
    """Gives every collective an op of its own, so that all other ops work on one device's blocks alone.

    Exact.
    """
    return _exposed(graph)


def _exposed(graph: Graph) -> Graph:
    body = _Body()
    for op in graph.ops:
        if op.bodies and not isinstance(op, Launch):
            op = op.but(bodies=tuple(map(_exposed, op.bodies)))
        _split(op, body)
    return Graph(graph.inputs, tuple(body.ops), graph.outputs)


class _Body:
    """Collects the ops of one graph. The last of those that replace an op takes over its output tensors."""

    def __init__(self) -> None:
        self.ops: list[Op] = []
        self._filled: dict[Hashable, Tensor] = {}

    def add(self, op: Op) -> Sequence[Tensor]:
        self.ops.append(op)
        return op.outputs

    def add_local(self, op: Op, **changes: Any) -> Sequence[Tensor]:
        """Add the part of `op` that remains when its traffic has moved to other ops."""
        return self.add(op.but(traffic=(), **changes))

    def with_halo(self, tensor: Tensor, exchange: HaloSchedule, how: str, cause: Op) -> Tensor:
        """Return the tensor with its halo. Ops that need the same halo of one tensor share one exchange."""
        if not exchange.schedules:
            return tensor
        if (key := (tensor, exchange, how)) not in self._filled:
            (self._filled[key],) = self.add(halo_fill(tensor, exchange, how, cause))
        return self._filled[key]

    def resharded(self, tensor: Tensor, layout: Layout, cause: Op) -> Tensor:
        for step in reshard_ops(tensor, layout, cause):
            (tensor,) = self.add(step)
        return tensor


@functools.singledispatch
def _split(op: Op, body: _Body) -> None:
    """Add the ops that replace `op`. Most ops are local or collectives already, and stay as they are."""
    body.add(op)


@_split.register
def _sliding(op: ops.Sliding, body: _Body) -> None:
    exchange = op.windows.exchange([tensor.layout for tensor in (*op.inputs, *op.outputs)])
    inputs = list(op.inputs)
    for position, how in op.windowed_inputs.items():
        inputs[position] = body.with_halo(inputs[position], exchange, how, op)
    if op.folds_result and exchange.schedules:
        wide = placed_like(op.output, exchange.wide)
        body.add_local(op, inputs=tuple(inputs), outputs=(wide,), filled=exchange)
        body.add(halo_fold(wide, op.output, exchange, "sum", op))
    else:
        body.add_local(op, inputs=tuple(inputs), filled=exchange)


@_split.register
def _operator(op: ops.ShardedOperator | ops.HostOperator, body: _Body) -> None:
    halos, inputs = op.halos, list(op.inputs)
    for position, (halo, tensor) in enumerate(zip(halos.operands, op.inputs)):
        inputs[position] = body.with_halo(tensor, halo.exchange(tensor.layout), "sum", op)
    folds = [halo.exchange(tensor.layout) for halo, tensor in zip(halos.results, op.outputs)]
    outputs = [placed_like(x, fold.wide) if fold.schedules else x for x, fold in zip(op.outputs, folds)]
    without_halos = tuple(tensor.layout for tensor in (*op.inputs[: len(halos.operands)], *op.outputs))
    body.add_local(op, inputs=tuple(inputs), outputs=tuple(outputs), array_layouts=without_halos)
    for wide, result, fold in zip(outputs, op.outputs, folds):
        if fold.schedules:
            body.add(halo_fold(wide, result, fold, "or" if result.dtype == bool else "sum", op))


@_split.register
def _cumulative(op: ops.Cumulative, body: _Body) -> None:
    layout = op.output.layout
    if not layout.splits_of(op.axis):
        body.add(op)
        return
    (totals,) = body.add_local(op, outputs=(placed_like(op.output, layout),))
    prefix = placed_like(totals, _with_block_length(layout, op.axis, layout, 1))
    scan = ops.ExclusiveScan(op.how, op.axis, op.reverse, traffic=op.traffic)
    body.add(on_behalf_of(op, scan, [totals], [prefix]))
    body.add(on_behalf_of(op, ops.CombinePrefix(op.how, op.axis, op.reverse), [totals, prefix], op.outputs))


@_split.register
def _sort(op: ops.Sort, body: _Body) -> None:
    """A distributed sort sends in loops whose trip counts depend on the data, so it remains one op."""
    is_split = bool(op.inputs[0].layout.splits_of(op.axis))
    body.add(op.recast(ops.DistributedSort) if is_split else op)


@_split.register
def _top_k(op: ops.TopK, body: _Body) -> None:
    source = op.inputs[0].layout
    if not source.splits_of(op.axis):
        body.add(op)
        return
    layout = _with_block_length(op.outputs[0].layout, op.axis, source, op.k)
    best = body.add_local(op.recast(ops.BlockTopK), outputs=tuple(placed_like(x, layout) for x in op.outputs))
    whole = layout.with_splits(split for split in layout.splits if split.dim != op.axis)
    gathered = [body.resharded(tensor, whole, op) for tensor in best]
    body.add(on_behalf_of(op, ops.MergeTopK(op.k, op.axis), gathered, op.outputs))


@_split.register
def _keyless_uniform(op: ops.KeylessUniform, body: _Body) -> None:
    """Devices would draw different numbers, so an all-reduce passes the first device's on to the others."""
    layout = op.output.layout
    drawn = placed_like(op.output, layout.awaiting("select", layout.mesh.live_axes))
    if steps := reshard_ops(drawn, layout, op):
        (all_reduce,) = steps
        body.add_local(op, outputs=(drawn,))
        body.add(all_reduce.but(outputs=op.outputs))
    else:
        body.add(op)


def _with_block_length(layout: Layout, dim: int, split_like: Layout, length: int) -> Layout:
    """Return `layout` with blocks of `length` along `dim`, over the mesh axes that split `split_like` there."""
    axes = split_like.axes_of(dim)
    shape = [length * layout.mesh.parts(axes) if each == dim else size for each, size in enumerate(layout.shape)]
    others = [split for split in layout.splits if split.dim != dim]
    return Layout.of(layout.mesh, shape, [*others, Split(dim, 1, shape[dim], axes)])
