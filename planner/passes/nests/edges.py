"""The pass that gives lists of edges ghosts.

In `segment_sum(f(pos[senders] - pos[receivers]), receivers)`, many edges read the same particle. As strays they
would each travel to it. As the rows of a nest they share one ghost of it, and add up their results before those
are sent. A list with only a few neighbours for each particle, which is not wide, is treated in the same way.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from planner.ir import make, ops
from planner.ir.builder import Builder, Place
from planner.ir.graph import Graph, Op
from planner.ir.tensor import Tensor
from planner.kernel.nest import LoopNest
from planner.passes.nests.families import Families
from planner.passes.nests.fusion import Fusion, fused_families
from planner.passes.nests.roots import Root
from planner.passes.nests.shapes import long_size
from planner.passes.reorder.disorder import is_disordered
from planner.passes.rewriting import Context, graph_pass
from planner.sharding.layout import ceil_div
from planner.sharding.scale import SHORT, Scale

# Ghosts pay only if there are at least this many indices for each entry.
MIN_SHARING = 2
# Whether the edges are in order is judged from one in this many.
SAMPLE_STRIDE = 16


@graph_pass
def fuse_edge_lists(graph: Graph, context: Context) -> Graph:
    """The gathers and scatters along a list of edges, and the arithmetic between them, become nests.

    With one device, or without generated code, particle regions do the same work faster. Exact up to the order in
    which a scatter adds its terms.
    """
    if context.mesh.size == 1 or not context.kernel_support:
        return graph
    return fused_families(graph, context, _EdgeLists, _EdgeFusion)


class _EdgeLists(Families):
    """Families whose rows are edges. None of their tensors is stored unless another op reads it."""

    def _find(self, all_ops: Sequence[Op]) -> None:
        seeds = {op: rows for op in all_ops if isinstance(op, ops.Indexing) and (rows := self._edges_of(op))}
        self.visits.update(seeds)
        self.rows.update(seeds.items())
        # What follows from the gathers. Floats that are computed before them stay with XLA, and are stored.
        for op in all_ops:
            sources = (self.graph.producers.get(x) for x in op.inputs)
            counts = {self.rows[x] for x in sources if x in self.rows and not isinstance(x, ops.Put)}
            rows = counts.pop() if len(counts) == 1 else 0
            if rows and self._works_on_edges(op, rows) and not self._has_large_table(op, rows):
                self.rows.setdefault(op, rows)
        # The wrapping and clamping of indices, and their masks.
        for op in reversed(all_ops):
            for tensor in self.row_operands(op, self.rows[op]) if op in self.rows else ():
                source = self.graph.producers.get(tensor)
                is_exact = source and self._is_exact_arithmetic(source) and not isinstance(source, ops.Indexing)
                if source and is_exact and self._works_on_edges(source, self.rows[op]):
                    self.rows.setdefault(source, self.rows[op])
        self.wide.update(op.output for op in self.rows if not isinstance(op, ops.Put))

    def _edges_of(self, op: ops.Indexing) -> int | None:
        """The number of edges, if the op reaches a large table through one list of particles' numbers."""
        indices = [index for index in op.indices if not self.is_known(index)]
        if len(indices) != 1 or indices[0] in self._cells or sum(n > SHORT for n in indices[0].shape) != 1:
            return None
        rows, entries = long_size(indices[0].shape), self._entries(op)
        is_shared = MIN_SHARING * entries <= indices[0].size and entries > SHORT
        return rows if is_shared and self._has_large_table(op, rows) and self._works_on_edges(op, rows) else None

    def _works_on_edges(self, op: Op, rows: int) -> bool:
        """Whether the op treats each edge by itself."""
        if op.bodies or isinstance(op, ops.Cumulative) or not self._fits(op, rows):
            return False
        if isinstance(op, ops.Put):
            return op.how != "set"
        return rows in op.output.shape and not (isinstance(op, ops.Move) and op.output.shape[op.axis] == rows)

    def _has_large_table(self, op: Op, rows: int) -> bool:
        return isinstance(op, ops.Indexing) and Scale(rows).is_large(self._entries(op))


class _EdgeFusion(Fusion):
    """Keeps the original ops beside a nest whose ghosts may not fit, and lets the indices choose at run time.

    If the particles are numbered at random, each edge needs a page of its own. It is then far cheaper to send the
    edges as strays.
    """

    @staticmethod
    def left_to_xla(graph: Graph, context: Context) -> set[Op]:
        """A graph network's layers stay with XLA, but its gathers and sums along edges need ghosts too."""
        support, left = context.kernel_support, Fusion.left_to_xla(graph, context)
        return {
            op for op in left if not isinstance(op, ops.Indexing) or (support and support.unsupported_reason(op))
        }

    def _add_nest(self, builder: Builder, roots: Sequence[Root]) -> None:
        super()._add_nest(own := Builder(builder.scale), roots)
        nest_ops = [op.but(rows_are_edges=True) if isinstance(op, LoopNest) else op for op in own.scopes[0].ops]
        results = tuple(root.tensor for root in roots)
        nest = next(op for op in nest_ops if isinstance(op, LoopNest))
        cone, _ = self._cone(*(root.op for root in roots))
        indices, shared = self._first_indices(cone), [x for x in nest.inputs[nest.row_inputs :] if x.size > SHORT]
        if not indices or not shared or nest.ghost_blocks(shared) >= self.context.mesh.size - 1:
            builder.scopes[0].ops += nest_ops
            return
        bodies = []
        for steps in (nest_ops, cone):
            with builder.scope(is_branch=True) as scope:
                bodies.append(scope.graph((), builder.inline(Graph((), tuple(steps), results), ())))
        with builder.at(Place.of(nest)._replace(name="test of order")):
            strays = make.scalar(builder, False, bool)
            for index in indices:
                strays = make.apply(builder, "or", strays, is_disordered(builder, _sampled(builder, index)))
            builder.add(ops.Cond(bodies=tuple(bodies)), [make.convert(builder, strays, np.int32)], [])
        builder.scopes[0].ops[-1] = builder.scopes[0].ops[-1].but(outputs=results)

    def _first_indices(self, cone: Sequence[Op]) -> list[Tensor]:
        """The lists of particles among these ops that are known before any of them has gathered anything."""
        gathered: set[Tensor] = set()
        for op in cone:
            if isinstance(op, ops.Take) or not gathered.isdisjoint(op.inputs):
                gathered.update(op.outputs)
        visits = (op for op in cone if isinstance(op, ops.Indexing) and op in self.families.visits)
        lists = (x for op in visits for x in op.indices if x not in gathered and not self.families.is_known(x))
        return list(dict.fromkeys(lists))


def _sampled(builder: Builder, index: Tensor) -> Tensor:
    """A vector of one particle from each of some of the rows."""
    rows = long_size(index.shape)
    for dim, size in enumerate(index.shape):
        index = make.sliced(
            builder, index, dim, 0, ceil_div(size, SAMPLE_STRIDE) if size == rows else 1, SAMPLE_STRIDE
        )
    return make.reshape(builder, index, (index.size,))
