"""Finds the ops that work on wide tensors, and the loops that work row by row.

A *family* is a connected set of such ops, with one number of rows. It grows from a *seed*, which is one of:

- A gather or scatter at a list of other particles for each row, such as `pos[neighbours]`.
- An op that expands particles into many elements each, such as `pos[:, None] - pos`.
- A loop whose trip count differs from row to row, that visits other particles, or that is long.

Indices that are rounded positions address a grid. Those reads and paints belong to particle regions, which have
halos, so they are no seeds. These choices affect only speed and memory: `elements` is exact for any ops and rows.
"""

from __future__ import annotations

import math
from collections.abc import Container, Iterator, Sequence

from planner.ir import ops
from planner.ir.graph import Graph, Op
from planner.ir.marking import marked
from planner.ir.tensor import Tensor, category, is_inexact
from planner.passes.nests.accumulators import scattered_carries
from planner.passes.nests.elements import EXPRESSIBLE
from planner.passes.nests.shapes import is_grid, long_size, row_run, rows_of_list
from planner.passes.rewriting import use_counts
from planner.sharding.scale import MAX_CORNERS, MAX_WIDTH, SHORT

# A tensor is wide if it has this many elements for each row. Without a gather, a family needs a tensor with more.
WIDE, VERY_WIDE = SHORT + 1, 32
# A table with fewer entries than the rows divided by this holds parameters or bins, and not particles or cells.
TABLE_SHARE = 64
# A concatenation of more pieces than this is stored.
MAX_SEGMENTS = 64
# A loop of only arithmetic is fused from this many iterations on.
LONG_LOOP = 32


class Families:
    """The families of a graph and of the bodies in it. The ops in `blocked` join none.

    Attributes:
        rows: The number of rows of each op in a family. A loop's body belongs to the loop, and is not listed.
        wide: The wide tensors that those ops read or compute.
        visits: The gathers and scatters at other particles.
        loops: The loops that are seeds.
        numbered: The producer of each integer or boolean tensor that follows from iotas and constants alone.
    """

    def __init__(self, graph: Graph, blocked: Container[Op] = ()) -> None:
        self.graph, self.blocked, self.uses = graph, blocked, use_counts(graph)
        self.rows: dict[Op, int] = {}
        self.wide: set[Tensor] = set()
        self.visits: set[Op] = set()
        self.loops: set[Op] = set()
        self.numbered: dict[Tensor, Op] = {}
        self._cells, self._inside_loops = marked(graph, _rounded_positions), set[Op]()
        all_ops = [op for op, _ in graph.walk()]
        self._constants = {op.output for op in all_ops if isinstance(op, ops.Constant)}
        for op in all_ops:
            if self._is_exact_arithmetic(op) and all(map(self.is_known, op.inputs)):
                self.numbered[op.output] = op
        self._find(all_ops)

    def _find(self, all_ops: Sequence[Op]) -> None:
        """Grows a family from each seed among these ops."""
        lists = {op: rows for op in all_ops if isinstance(op, ops.Indexing) and (rows := self._rows_of_list(op))}
        self.visits.update(lists)
        for op in all_ops:
            if op not in self._inside_loops and isinstance(op, ops.Loop) and (rows := self._rows_of_loop(op)):
                self.loops.add(op)
                self._join(self._family(op, rows), rows)
        for op, rows in lists.items():
            self._join(self._family(op, rows), rows)
        tried: set[Op] = set()
        for op in all_ops:
            if op not in tried and (rows := self._rows_of_expansion(op)):
                tried.update(family := self._family(op, rows))
                if self._needs_loops(family, rows):
                    self._join(family, rows)

    def _is_exact_arithmetic(self, op: Op) -> bool:
        """Whether the op is cheap and has no floats, so that computing it again anywhere gives the same."""
        is_exact = not any(is_inexact(x.dtype) for x in (*op.inputs, *op.outputs))
        return not op.bodies and op.is_fusible and is_exact and self._is_expressible(op)

    def is_known(self, tensor: Tensor) -> bool:
        return tensor in self.numbered or tensor in self._constants

    def _entries(self, op: ops.Indexing) -> int:
        """The number of places that the op's data-dependent indices choose from."""
        sizes = (op.inputs[0].shape[dim] for dim, index in zip(op.indexed, op.indices) if not self.is_known(index))
        return math.prod(sizes)

    def stays_in_row(self, op: ops.Indexing, rows: int) -> bool:
        """Whether each row picks among its own elements, as `take_along_axis` does."""
        return self._entries(op) * rows <= op.inputs[0].size

    def _picks(self, op: ops.Take, rows: int) -> bool:
        """Whether computing the elements that the op reads takes less work than storing all of them."""
        return self.stays_in_row(op, rows) or WIDE * op.output.size <= op.inputs[0].size

    def _is_on_grid(self, op: Op, rows: int) -> bool:
        """Whether the op reads or paints a grid at rounded positions."""
        if not isinstance(op, ops.Indexing) or self._cells.isdisjoint(op.indices):
            return False
        return self._entries(op) * TABLE_SHARE >= rows and not self.stays_in_row(op, rows)

    def _visits_particles(self, op: Op, rows: int) -> bool:
        if not isinstance(op, ops.Indexing) or not self._cells.isdisjoint(op.indices):
            return False
        return self._entries(op) > SHORT and self._entries(op) * TABLE_SHARE >= rows

    def _rows_of_list(self, op: ops.Indexing) -> int | None:
        """The number of rows, if the op's indices list many particles for each. They may have been flattened."""
        indices = [max(op.indices, key=lambda index: (not self.is_known(index), index.size))]
        for index in indices:
            rows = rows_of_list(index.shape, self._entries(op))
            if isinstance(op, ops.Lookup) and rows and not 0 <= self._entries(op) - rows <= 1:
                return None  # a small table that has no entry for each row holds a function or bins
            if rows and index.size >= WIDE * rows and self._visits_particles(op, rows):
                return rows
            if isinstance(
                source := self.graph.producers.get(index), ops.Reshape | ops.Elementwise | ops.Cumulative
            ):
                indices += [x for x in dict.fromkeys(source.inputs) if x.size == index.size and x not in indices]
        return None

    def _rows_of_expansion(self, op: Op) -> int | None:
        """The number of rows, if the op computes many elements from each row of some data."""
        if not isinstance(op, ops.Elementwise | ops.Broadcast | ops.Take | ops.Dot):
            return None
        for tensor in op.indices if isinstance(op, ops.Take) else op.inputs:
            rows, size = long_size(tensor.shape), op.output.size
            # A line of wavenumbers that expands into a grid has too few rows.
            if rows > SHORT**2 and WIDE * rows <= size <= VERY_WIDE * rows**2 and not self.is_known(tensor):
                return rows
        return None

    def _needs_loops(self, family: list[Op], rows: int) -> bool:
        """Whether a family that visits no particles is very wide, and not the corners of a paint or read."""
        widest = max((tensor for op in family for tensor in op.outputs), key=lambda x: x.size, default=None)
        if widest is None or is_grid(widest.shape):  # such as k², which grows from lines of wavenumbers
            return False
        width = widest.size // rows
        windows = [op.inputs[0].size // self._entries(op) for op in family if self._is_on_grid(op, rows)]  # type: ignore[arg-type]
        return width > MAX_WIDTH and min(windows) >= WIDE if windows else width >= VERY_WIDE

    def _rows_of_loop(self, loop: ops.Loop) -> int | None:
        scattered = scattered_carries(loop, self.uses)
        carries = [x for x in loop.outputs[: loop.carries] if x not in scattered]
        inside = [op for body in loop.bodies for op, _ in body.walk()]
        shapes = [x.shape for x in carries] + [op.rows.shape for op in inside if isinstance(op, ops.Put)]
        rows = max(map(long_size, shapes), default=1)
        rows = min([rows, *(self._rows_of_list(op) or rows for op in inside if op in self.visits)])  # type: ignore[arg-type]
        if rows <= SHORT or not self._fits(loop, rows):
            return None
        if any(isinstance(op, ops.While) and _is_ragged(op) for op in (loop, *inside)):
            return rows
        if any(self._visits_particles(op, rows) and not isinstance(op, ops.Lookup) for op in inside):
            return rows
        has_stacks = any(self.uses[x] for x in loop.outputs[loop.carries :])
        is_plain = not has_stacks and not scattered and not any(self._is_on_grid(op, rows) for op in inside)
        has_row_stacks = any(x.size >= rows * loop.trips for x in loop.inputs[loop.carries :])
        return rows if is_plain and not has_row_stacks and loop.trips >= LONG_LOOP and rows > SHORT**2 else None

    def _is_expressible(self, op: Op) -> bool:
        tensors = (*op.inputs, *op.outputs)
        if op in self.blocked or op.effectful or any(not x.size or category(x.dtype) == "key" for x in tensors):
            return False
        if isinstance(op, ops.Dot):
            return not op.is_matrix_product and not op.has_algorithm
        if isinstance(op, ops.Cumulative):
            return op.how in ops.COMBINERS
        if isinstance(op, ops.Move):
            return len(op.segments) <= MAX_SEGMENTS
        return isinstance(op, (*EXPRESSIBLE, ops.Put, ops.Loop))

    def _fits(self, op: Op, rows: int) -> bool:
        """Whether the op can be in a family with this many rows."""
        if not self._is_expressible(op) or isinstance(op, ops.Cond):
            return False
        if isinstance(op, ops.Put):
            return row_run(op.rows.shape, rows) is not None
        if not isinstance(op, ops.Loop):
            return not _moves_rows(op, rows) or (isinstance(op, ops.Move) and op.output.size >= WIDE * rows)
        scattered = scattered_carries(op, self.uses).values()
        puts = {part for each in scattered for part in each.parts if isinstance(part, ops.Put)}
        changing = {port for body in op.bodies for port in body.inputs}
        for inner, is_test in _inner_ops(op):
            if not self._is_expressible(inner) or _moves_rows(inner, rows):
                return False
            if isinstance(inner, ops.Put) and (inner not in puts or not self._fits(inner, rows)):
                return False
            if isinstance(inner, ops.Cond) and any(isinstance(each, ops.While) for each, _ in _inner_ops(inner)):
                return False  # a branch that is not taken might never end
            if not is_test and _is_shared_work(inner, rows):
                return False
            grid = inner.inputs[0] if isinstance(inner, ops.Take) and not self.stays_in_row(inner, rows) else None
            if grid and grid in changing and grid.size >= rows:
                return False
            if not changing.isdisjoint(inner.reads):
                changing.update(inner.outputs, *(body.inputs for body in inner.bodies))
        return True

    def row_operands(self, op: Op, rows: int) -> list[Tensor]:
        """What the op reads, apart from a grid that it scatters into or in which it visits other rows."""
        grids = {each.start for each in scattered_carries(op, self.uses).values()}
        for each in (op, *(inner for inner, _ in _inner_ops(op))):
            if isinstance(each, ops.Put) or (isinstance(each, ops.Take) and not self._picks(each, rows)):
                grids.add(each.inputs[0])
        if _moves_rows(op, rows):  # a roll of a table of cells is index arithmetic on the stored table
            grids.update(x for x in op.inputs if not isinstance(self.graph.producers.get(x), ops.Move))
        return [tensor for tensor in op.reads if tensor not in grids]

    def _family(self, seed: Op, rows: int) -> list[Op]:
        """The ops that are connected to the seed by wide tensors, and are in no family yet."""
        family, seen = [], set[Op | Tensor]()
        pending = [seed]
        while pending:
            op = pending.pop()
            if op in seen or op in self.rows or op in self._inside_loops:
                continue
            seen.add(op)
            if not self._fits(op, rows):
                continue
            family.append(op)
            seen.update(inner for inner, _ in _inner_ops(op))
            for tensor in self._wide_tensors(op, rows):
                # Unrelated work may share a tensor of zeros, or of indices.
                if tensor not in seen and not self.is_generated(tensor):
                    seen.add(tensor)
                    users = (x for x in self.graph.users.get(tensor, ()) if tensor in self.row_operands(x, rows))
                    source = self.graph.producers.get(tensor)
                    pending += [
                        *reversed(list(users)),
                        *([source] if source and not isinstance(source, ops.Put) else []),
                    ]
        return family

    def is_generated(self, tensor: Tensor) -> bool:
        while (op := self.graph.producers.get(tensor)) and isinstance(op, ops.Broadcast | ops.Reshape):
            tensor = op.inputs[0]
        return self.is_known(tensor)

    def _wide_tensors(self, op: Op, rows: int) -> list[Tensor]:
        tensors = (*self.row_operands(op, rows), *(() if isinstance(op, ops.Put) else op.outputs))
        return [tensor for tensor in tensors if tensor.size >= WIDE * rows]

    def _running_sum(self, term: Tensor, rows: int) -> Op | None:
        """The op that adds a family's only result to another tensor, as a Python loop over 27 cells does.

        The nest does that too, or XLA would keep all 27 terms for one sum at the end.
        """
        op, source = next(iter(self.graph.users.get(term, ())), None), self.graph.producers[term]
        is_sum = isinstance(op, ops.Elementwise) and op.function in ("add", "add_any", "sub")
        if (
            not op
            or not is_sum
            or op in self.rows
            or self.uses[term] > 1
            or not isinstance(source, ops.Reduce | ops.Dot)
        ):
            return None
        return op if op.output.shape == term.shape and row_run(term.shape, rows) and self._fits(op, rows) else None

    def _join(self, family: list[Op], rows: int) -> None:
        for op in family:
            self._inside_loops.update(inner for inner, _ in _inner_ops(op))
            self.rows[op] = rows
            self.wide.update(self._wide_tensors(op, rows))
        ends = [x for op in family for x in op.outputs if x not in self.wide and self.uses[x]]
        if len(ends) == 1 and (total := self._running_sum(ends[0], rows)):
            self.rows[total] = rows
            self.wide.add(ends[0])
        self.rows = {op: own for op, own in self.rows.items() if op not in self._inside_loops}


def _rounded_positions(op: Op, cells: set[Tensor]) -> Sequence[Tensor]:
    """The op's integer results, if they are computed from floats or from other such integers."""
    numbers = [x for x in (op.inputs[:1] if isinstance(op, ops.Take) else op.inputs) if x.dtype != bool]
    if isinstance(op, (*EXPRESSIBLE, ops.Annotation)) and any(x in cells or is_inexact(x.dtype) for x in numbers):
        return [x for x in op.outputs if category(x.dtype) in ("int", "uint")]
    return ()


def _inner_ops(op: Op) -> Iterator[tuple[Op, bool]]:
    """The ops in the bodies, each with whether its result is the condition of a while loop."""
    for number, body in enumerate(op.bodies):
        for inner in body.ops:
            yield inner, isinstance(op, ops.While) and number == 0 and inner.outputs == body.outputs
            yield from _inner_ops(inner)


def _is_shared_work(op: Op, rows: int) -> bool:
    """Whether the op mixes the rows, or is a long computation that every row of a nest would have to repeat."""
    if not isinstance(op, ops.Reduce | ops.Dot | ops.Cumulative | ops.Loop) or any(
        x.size >= rows for x in op.outputs
    ):
        return False
    return op.trips * max((x.size for x in op.inputs), default=1) >= min(rows, MAX_CORNERS)


def _is_ragged(loop: ops.While) -> bool:
    """Whether the loop runs for as long as any of several flags is set."""
    test = loop.bodies[0]
    return isinstance(op := test.producers.get(test.outputs[0]), ops.Reduce) and op.how == "or"


def _moves_rows(op: Op, rows: int) -> bool:
    """Whether the op shifts whole rows, or sums along them. XLA does that with far less traffic."""
    if not isinstance(op, ops.Move | ops.Cumulative):
        return False
    runs = (row_run(x.shape, rows) for x in (op.inputs[0], op.output))
    return any(run and run.extra == 1 and run.start <= op.axis < run.stop for run in runs)
