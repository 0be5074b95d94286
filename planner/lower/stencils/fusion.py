"""The pass that replaces chains of stencils by launches of kernels."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from planner.ir import ops
from planner.ir.graph import Graph, Op
from planner.ir.inserted import on_behalf_of, placed_like
from planner.ir.ordering import with_replacements
from planner.ir.tensor import Tensor
from planner.kernel.launch import Launch
from planner.lower.stencils.grouping import group
from planner.lower.stencils.halos import HaloFetcher
from planner.lower.stencils.nest import Nest
from planner.lower.stencils.program import NestWriter
from planner.lower.stencils.sweeps import SweepFinder, Sweeps, is_always_inlined, is_total, own_cost
from planner.lower.stencils.terms import is_fusible
from planner.passes.rewriting import Context, graph_pass
from planner.sharding.layout import Layout


@dataclass(frozen=True, eq=False, repr=False)
class Stencil(Launch):
    """Runs a chain of stencils tile by tile. Its inputs are those of its body, and then their halo strips.

    Its outputs are those of its body, and then each tile's share of any reductions of whole grids.
    """

    kind = "stencil"

    def __str__(self) -> str:
        return self.kind


@graph_pass
def fuse_stencils(graph: Graph, context: Context) -> Graph:
    """On CPUs, each chain of shifts, windows and arithmetic on grids becomes a tiled kernel with one halo
    exchange.

    Without generated kernels, barriers make XLA store what the kernels would. On other platforms XLA's own fusion
    weighs storing against recomputing. Exact up to the order of the terms in a sum.
    """
    return _Fuser(context).fused(graph) if context.platform == "cpu" else graph


class _Fuser:
    def __init__(self, context: Context) -> None:
        self.context = context
        self.constants: dict[Tensor, np.ndarray] = {}
        # The cost of each tensor that is computed from coordinates and constants alone, and the ops that do that.
        self.index_costs: dict[Tensor, int] = {}
        self.index_ops: dict[Op, None] = {}

    def fused(self, graph: Graph) -> Graph:
        outer, steps = dict(self.index_ops), []
        fusible = dict(outer)
        for op in graph.ops:
            if isinstance(op, ops.Constant):
                self.constants[op.output], self.index_costs[op.output] = op.value, 0
            if op.bodies and not isinstance(op, Launch):
                op = op.but(bodies=tuple(map(self.fused, op.bodies)))
            elif is_fusible(op, self.context.kernel_support):
                fusible[op] = None
                if is_always_inlined(op, self.index_costs) and all(
                    tensor in self.index_costs for tensor in op.inputs
                ):
                    self.index_costs[op.output] = own_cost(op) + sum(map(self.index_costs.__getitem__, op.inputs))
                    self.index_ops[op] = None
            steps.append(op)
        self.index_ops = outer
        graph = Graph(graph.inputs, tuple(steps), graph.outputs)
        if self.context.kernel_support is None:
            return _with_barriers(
                graph, SweepFinder(graph, fusible, (), self.index_costs, self.context.scale).find()
            )
        nests = self._nests(graph, fusible)
        if not nests:
            return graph
        order, halos = {op: position for position, op in enumerate(fusible)}, HaloFetcher()
        launches = [op for nest in nests for op in self._launch(nest, order, halos)]
        return with_replacements(graph, [*launches, *halos.ops.values()])

    def _nests(self, graph: Graph, fusible: dict[Op, None]) -> list[Nest]:
        """The ops of a sweep that turns out to be no stencil are left to XLA, and the search starts again."""
        totals = {op for op in graph.ops if is_total(op) and op not in fusible}
        while True:
            found = SweepFinder(graph, fusible, totals, self.index_costs, self.context.scale).find()
            nests, failed = group(found) if not found.failed else ([], found.failed)
            if not failed:
                return nests
            for sweep in failed:
                totals -= sweep.totals.keys()
                irregular = [op for op in sweep.ops if not isinstance(op, ops.Elementwise | ops.Broadcast)]
                for op in irregular or sweep.ops:
                    fusible.pop(op, None)

    def _launch(self, nest: Nest, order: dict[Op, int], halos: HaloFetcher) -> list[Op]:
        """The launch of the nest's kernel, and the ops that finish its totals."""
        totals = [op for sweep in nest.sweeps for op in sweep.totals]
        inside = sorted({op for sweep in nest.sweeps for op in sweep.ops}, key=order.__getitem__)
        # The plan shows the kernel at the line of its first shift.
        lead = next((op for op in inside if isinstance(op, ops.Move | ops.Sliding)), [*totals, *inside][-1])
        boxes = {source: halos.boxes(nest, source, lead) for source in nest.inputs}
        kernel = NestWriter(nest, boxes, self.constants, self.context).kernel()
        steps, outputs = tuple(op.but(traffic=()) if op.traffic else op for op in inside), tuple(nest.outputs)
        # An operand that no cell reads, as when all taps of a window fall in its padding, must not be an input.
        read, operands = (
            {each.tensor for sweep in nest.sweeps for each in sweep.reads},
            Graph((), steps, ()).captures,
        )
        unused = (on_behalf_of(lead, ops.Empty(), [], [tensor]) for tensor in operands if tensor not in read)
        body = Graph(tuple(filter(read.__contains__, operands)), (*unused, *steps), outputs)
        inputs = dict.fromkeys([*body.inputs, *(name for name in kernel.operands if isinstance(name, Tensor))])
        mesh, axes = self.context.mesh, tuple(axis for own in nest.mesh_axes for axis in own)
        layout = Layout.blocks(mesh, [kernel.program.rows * mesh.parts(axes)], [axes])
        shares = [placed_like(op.output, layout) for op in totals]
        launch = Stencil(kernel=kernel, bodies=(body,), implementation="kernel")
        finishing = (op.but(inputs=(own,), axes=(0,)) for op, own in zip(totals, shares))
        return [on_behalf_of(lead, launch, list(inputs), [*outputs, *shares]), *finishing]


def _with_barriers(graph: Graph, found: Sweeps) -> Graph:
    """XLA's CPU back end would fuse a chain into one loop, which recomputes each step at every neighbour."""
    read = {access.tensor for sweep in found.sweeps for access in sweep.reads}
    stored = {tensor for sweep in found.sweeps for tensor in sweep.tensors} & read
    steps: list[Op] = []
    for op in graph.ops:
        if stored.isdisjoint(op.outputs):
            steps.append(op)
        else:
            steps.append(op.but(outputs=(placed_like(op.output, op.output.layout),)))
            steps.append(on_behalf_of(op, ops.Barrier(), steps[-1].outputs, op.outputs))
    return Graph(graph.inputs, tuple(steps), graph.outputs)
