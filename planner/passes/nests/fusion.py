"""The pass that replaces the families of wide tensors by loop nests."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import networkx as nx

from planner.ir import ops
from planner.ir.builder import Builder
from planner.ir.graph import Graph, Op
from planner.ir.jumps import feeding_discontinuities
from planner.ir.ordering import operands_first, with_replacements
from planner.ir.tensor import Tensor, is_inexact
from planner.passes.indexing.last_write import by_max_and_add
from planner.passes.nests.accumulators import Accumulation, scattered_carries
from planner.passes.nests.elements import Elements, contracted_sizes
from planner.passes.nests.expressions import Unfusable
from planner.passes.nests.families import WIDE, Families
from planner.passes.nests.preparing import by_rows, from_identity, is_repeated
from planner.passes.nests.roots import Root, Rows, nest_ops
from planner.passes.nests.shapes import long_size, row_run
from planner.passes.rewriting import Context, graph_pass, rewritten
from planner.passes.simplify.prune import prune

# Without a loop or a gather, a nest must avoid a tensor this many times as large as any that it loads or stores.
MIN_SAVING = 4
# A sum across rows is taken over at most this many of them in the kernel. XLA sums those totals.
MAX_ROWS_TOGETHER = 256


@graph_pass
def fuse_loop_nests(graph: Graph, context: Context) -> Graph:
    """Work on each particle's neighbours, and loops that work row by row, become kernels with inner loops.

    A wide tensor is stored only if the program returns or carries it, or if an op that cannot be fused reads it.
    Otherwise each nest that needs it computes it again. Exact up to the order of the terms of a reduction.
    """
    return fused_families(graph, context, Families, Fusion)


def fused_families(graph: Graph, context: Context, find: type[Families], fusion: type[Fusion]) -> Graph:
    """Replaces the families that `find` gives by nests. An op that turns out not to fit is left out."""
    if not find(graph).rows:
        return graph
    graph = fusion(find(graph, fusion.left_to_xla(graph, context)), context).prepared()
    blocked = fusion.left_to_xla(graph, context)
    while True:
        try:
            return fusion(find(graph, blocked), context).fused(graph)
        except Unfusable as failure:
            assert failure.op not in blocked, f"{failure.op!r} was fused although it is blocked."
            blocked.add(failure.op)


class Fusion:
    """Decides which tensors of the families are stored, and groups the roots into nests.

    Attributes:
        rows: The number of rows of each op that a nest computes.
        stored: The tensors that are in memory.
        recomputed: The producers of the tensors that a nest computes even if they are in memory. They round
            nothing, so all that compute them agree.
    """

    def __init__(self, families: Families, context: Context) -> None:
        self.families, self.context, self.graph = families, context, families.graph
        self.rows = dict(families.rows)
        self.constants = {op.output: op.value for op, _ in self.graph.walk() if isinstance(op, ops.Constant)}
        self.recomputed = families.numbered | {
            op.output: op
            for op, _ in self.graph.walk()
            if isinstance(op, ops.Reshape | ops.Broadcast | ops.Iota)
            and op.output.size
            and op not in families.blocked
        }
        self.stored: set[Tensor] = set()
        while True:
            self.stored = set(self._stored(self.graph))
            useless = [op for op in self.rows if (roots := self._roots(op)) and not all(map(self._gains, roots))]
            if not useless:
                break
            self.rows = {op: rows for op, rows in self.rows.items() if op not in useless}

    @staticmethod
    def left_to_xla(graph: Graph, context: Context) -> set[Op]:
        """The ops of neural networks, and those that generated code lacks.

        A nest that XLA had to run would not round as the others do. The features around a matrix product are tiled
        together with it, after layouts are chosen.
        """
        support, all_ops = context.kernel_support, [op for op, _ in graph.walk() if not op.bodies]
        found = {op for op in all_ops if support and support.unsupported_reason(op)}
        for product in (op for op in all_ops if isinstance(op, ops.Dot) and op.is_matrix_product):
            size = sorted(x.size for x in (*product.inputs, product.output))[1]
            features = [x for x in (*product.inputs, product.output) if x.size >= size]
            for tensor in features:
                for op in (graph.producers.get(tensor), *graph.users.get(tensor, ())):
                    if op and not op.bodies and op not in found:
                        found.add(op)
                        features += [
                            x for x in (*op.inputs, *op.outputs) if x.size >= size and is_inexact(x.dtype)
                        ]
        return found

    def _stored(self, graph: Graph) -> Iterator[Tensor]:
        """What the graph returns, what XLA reads, and what a nest reads and does not compute itself."""
        yield from graph.outputs
        for op in graph.ops:
            if op not in self.rows:
                yield from op.inputs
                yield from (tensor for body in op.bodies for tensor in self._stored(body))
                continue
            fusible = self.families.row_operands(op, self.rows[op])
            for tensor in op.reads:
                source = self.graph.producers.get(tensor)
                is_computed = source is not None and self.rows.get(source) == self.rows[op]
                is_wide = is_computed and tensor in self.families.wide and tensor in fusible
                is_grid = source is not None and self._accumulation(source, tensor) is not None
                if (is_grid or not is_wide) and not self._continues(op, tensor):
                    yield tensor

    def _continues(self, op: Op, tensor: Tensor) -> bool:
        """Whether the op is a put that only adds to the result of another, so that both fit in one nest."""
        earlier = self.graph.producers.get(tensor)
        if not isinstance(op, ops.Put) or not isinstance(earlier, ops.Put) or tensor is not op.inputs[0]:
            return False
        is_alike = earlier.how == op.how != "set" and self.rows.get(earlier) == self.rows.get(op, 0)
        return is_alike and self.families.uses[tensor] == 1 == len(self.graph.users[tensor])

    def _accumulation(self, op: Op, tensor: Tensor) -> Accumulation | None:
        if not isinstance(op, ops.Put):
            return scattered_carries(op, self.families.uses).get(tensor) if op in self.rows else None
        puts: list[ops.Put] = [op]
        while self._continues(puts[0], puts[0].inputs[0]):
            puts.insert(0, self.graph.producers[puts[0].inputs[0]])  # type: ignore[arg-type]
        return Accumulation(puts[0].inputs[0], op.how, list(puts))

    def _roots(self, op: Op) -> list[Root]:
        return [self._root(op, tensor) for tensor in op.outputs if tensor in self.stored]

    def _root(self, op: Op, tensor: Tensor) -> Root:
        """A result without the family's rows, such as a few elements that are picked out, has rows of its own."""
        rows, accumulation = self.rows[op], self._accumulation(op, tensor)
        summed = list(contracted_sizes(op).values()) if isinstance(op, ops.Reduce | ops.Dot) else []
        if not row_run(tensor.shape, rows) and math.prod(summed) == rows:
            # Nothing is reduced within a row, as in a sum over sources for a few targets. So a row takes several.
            rows //= max(n for n in range(1, min(math.isqrt(rows), MAX_ROWS_TOGETHER) + 1) if rows % n == 0)
        has_rows = accumulation or row_run(tensor.shape, rows) or row_run(summed, rows)
        return Root(op, tensor, rows if has_rows else long_size(tensor.shape), accumulation)

    def _producer(self, tensor: Tensor) -> Op | None:
        """The op by which a nest computes a tensor that it reads, if it does not load it."""
        op = self.graph.producers.get(tensor)
        return op if op in self.rows and tensor not in self.stored else self.recomputed.get(tensor)

    def _tables(self, op: Op) -> set[Tensor]:
        """The stored grids of the op's gathers, which are loaded in their own shape so that they can be split."""
        inside = (op, *(each for body in op.bodies for each, _ in body.walk()))
        grids = (each.inputs[0] for each in inside if isinstance(each, ops.Take))
        real = (x for x in grids if not self.families.is_generated(x) and not is_repeated(self.graph.producers, x))
        return self.stored.intersection(real)

    def _cone(self, *roots: Op) -> tuple[list[Op], list[Tensor]]:
        """The ops that a nest runs for these, and the tensors that it loads."""

        def sources(op: Op) -> list[Op]:
            tables = self._tables(op)
            return [source for x in op.reads if x not in tables and (source := self._producer(x))]

        cone = list(operands_first(roots, sources))
        tables = set().union(*map(self._tables, cone))
        loaded = (x for op in cone for x in op.reads if x in tables or not self._producer(x))
        return cone, list(dict.fromkeys(loaded))

    def _gains(self, root: Root) -> bool:
        """Whether a nest is better than XLA: it loops, visits other particles, or stores much less."""
        cone, loaded = self._cone(root.op)
        if root.sums_rows and max(x.size for x in root.op.inputs) == root.rows * root.tensor.size:
            return False  # nothing is reduced within a row
        if any(op in self.families.loops or op in self.families.visits for op in cone):
            return True
        grid = root.accumulation and root.accumulation.start
        arrays = loaded if grid else [*loaded, root.tensor]
        in_memory = max((x.size for x in arrays if x in self.families.wide and x is not grid), default=root.rows)
        return any(x.size >= MIN_SAVING * in_memory for op in cone for x in op.inputs)

    @functools.cached_property
    def _ordered(self) -> set[Op]:
        """The sums and loops whose results are recomputed and then compared, as `x == x.min()` does."""
        in_order = [op for op, _ in self.graph.walk() if op in self.rows]
        fused = [
            op for op in in_order if isinstance(op, ops.Elementwise) or not self.stored.issuperset(op.outputs)
        ]
        return {each for op in feeding_discontinuities(fused) for each, _ in Graph((), (op,), ()).walk()}

    def _elements(self, roots: Sequence[Root]) -> Elements:
        cone, loaded = self._cone(*(root.op for root in roots))
        inside = (each for op in cone for body in op.bodies for each, _ in body.walk())
        inlined = {x: op for op in (*cone, *inside) for x in op.outputs}
        inlined = {x: op for x, op in inlined.items() if x not in loaded}
        return Elements(roots[0].rows, inlined, self.constants, self._ordered, self.context.merges_constants)

    def prepared(self) -> Graph:
        """The graph after the rewrites of `preparing`, and with no write whose order across rows matters."""
        rewrites = {op.output: own for op in self.rows if (own := self._preparation(op))}

        def rule(builder: Builder, op: Op) -> Sequence[Tensor] | None:
            rewrite = rewrites.get(op.outputs[0]) if op.outputs else None
            return [found] if rewrite and (found := rewrite(builder, op)) else None

        return prune(rewritten(self.graph, self.context, rule), self.context) if rewrites else self.graph

    def _preparation(self, op: Op) -> Callable[[Builder, Any], Tensor | None] | None:
        if isinstance(op, ops.Cumulative):
            return functools.partial(by_rows, rows=self.rows[op])
        if not isinstance(op, ops.Put):
            return None
        if op.how == "set":
            return None if self._stays_in_row(self._root(op, op.output)) else by_max_and_add
        grid = op.inputs[0]
        is_computed = grid in self.graph.producers and not self.families.is_generated(grid)
        is_narrow = grid.size < WIDE * self.rows[op]
        return from_identity if is_computed and is_narrow and not self._continues(op, grid) else None

    def _stays_in_row(self, root: Root) -> bool:
        elements = self._elements([root])
        try:
            return elements.run(Rows(elements).own_dim(root)) is not None
        except Unfusable:
            return False

    def fused(self, graph: Graph) -> Graph:
        """The graph with nests, in the bodies of the loops and branches that remain too."""
        builder = Builder(self.context.scale)
        for roots in self._groups(graph):
            self._add_nest(builder, roots)
        kept = (
            op.but(bodies=tuple(map(self.fused, op.bodies))) if op.bodies and op not in self.rows else op
            for op in graph.ops
        )
        return with_replacements(Graph(graph.inputs, tuple(kept), graph.outputs), builder.scopes[0].ops)

    def _add_nest(self, builder: Builder, roots: Sequence[Root]) -> None:
        """Adds the ops that define these roots."""
        cone, _ = self._cone(*(root.op for root in roots))
        lead = next((op for op in cone if op.bodies or op in self.families.visits), roots[0].op)
        nest_ops(builder, roots, self._elements(roots), lead)

    def _groups(self, graph: Graph) -> list[list[Root]]:
        """Roots share a nest if they share work, and as many nests must run before each of them."""
        level: dict[Tensor, int] = defaultdict(int)
        sharing, roots, last_effect = nx.utils.UnionFind(), dict[tuple[Tensor], Root](), 0
        for op in graph.ops:
            if op not in self.rows:
                own = max([0, *(level[x] for x in op.reads)])
                if op.effectful:
                    own = last_effect = max(own, last_effect)
                level |= dict.fromkeys(op.outputs, own)
                continue
            cone, loaded = self._cone(op) if self._roots(op) else ([], list(op.reads))
            own = max([0, *(level[x] for x in (*loaded, *op.reads))])
            level |= dict.fromkeys(op.outputs, own)
            for root in self._roots(op):
                level[root.tensor], roots[root.tensor,] = own + 1, root
                shared = (each for each in cone if each in self.rows and not each.is_relabelling)
                sharing.union((root.tensor,), *((each, own, root.rows) for each in shared))
        groups = defaultdict(list)
        for key, root in roots.items():
            groups[sharing[key]].append(root)
        return list(groups.values())
