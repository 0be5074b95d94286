"""The pass that gives each `Reorder` and `Permute` its kernels and its rounds.

Rows change devices as strays do, in rounds of a fixed capacity, except that they do not come back.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from planner.comm.rounds import StrayRounds
from planner.comm.traffic import Traffic
from planner.ir import ops
from planner.ir.graph import Graph, Op, needed
from planner.ir.inserted import on_behalf_of
from planner.ir.ops.reordering import MovesRows, Permute, Reorder, Rows
from planner.ir.tensor import Tensor
from planner.kernel import counting
from planner.kernel.builder import Kernel
from planner.kernel.program import KernelProgram, index_type
from planner.lower.particles import views
from planner.lower.particles.cell_keys import disorder_kernel, key_kernel
from planner.lower.particles.local_rows import destination_type
from planner.lower.particles.region import Region, halo_of
from planner.lower.strays import ROUND_SHARE
from planner.passes.reorder.anchors import Anchor, first_anchor
from planner.passes.rewriting import Context, graph_pass
from planner.sharding.layout import Layout, ceil_div
from planner.sharding.mesh import Axes
from planner.words import in_bytes

# The table of counts by which rows are sorted has at most one entry for this many of a device's rows.
ROWS_PER_KEY = 8
# The arrays that travel together hold at most this share of all. More groups would take longer to compile.
GROUP_SHARE = 0.6
# A round carries at most a tile, or this many rows if that is more. That needs only one size of message.
ROUND_ROWS = 2**14


class Transport(NamedTuple):
    """How the rows of an op's arrays get to their new places.

    Attributes:
        layout: The layout of an array with one number for each row.
        rounds: The size of a round, and the devices between which the rows are split.
        counting_sort: The generated code that lists the rows that leave, or `None` if XLA's sort does.
    """

    layout: Layout
    rounds: StrayRounds
    counting_sort: KernelProgram | None


class CellOrder(NamedTuple):
    """How a `Reorder` finds out whether to sort, and by what.

    Attributes:
        disorder: The kernel that estimates what the present order costs.
        keys: The kernel that gives each row its key.
        key_count: The number of different keys.
        ranker: The generated code that counts the rows with each key, or `None` if XLA's sort does.
        names: The name by which the kernels know each of the op's inputs after the first.
        xla_tile: The number of rows that XLA runs at a time, or `None` if the kernels run as generated code.
    """

    disorder: Kernel
    keys: Kernel
    key_count: int
    ranker: KernelProgram | None
    names: tuple[Tensor, ...]
    xla_tile: int | None


@dataclass(frozen=True, eq=False, repr=False)
class RowExchange(MovesRows):
    """A `Permute` that is ready to run.

    Attributes:
        transport: How its rows travel.
    """

    transport: Transport
    kind = "permute_rows"
    is_collective = True

    @property
    def row_bytes(self) -> int:
        """The bytes that are sent for a row that changes device."""
        rows = self.transport.layout.local_size
        return sum(x.local_bytes // rows for x in self.arrays) + 4 * len(self.groups)

    @property
    def groups(self) -> list[list[int]]:
        """The positions of the arrays that travel together. Only one group exists twice at any time."""
        sizes, groups = [x.local_bytes for x in self.arrays], [list[int]()]
        limit = max(*sizes, sum(sizes) * GROUP_SHARE if self.transport.rounds.axes else 0)
        for position, size in enumerate(sizes):
            if size + sum(sizes[i] for i in groups[-1]) > limit:
                groups.append([])
            groups[-1].append(position)
        return groups

    @property
    def expected_bytes(self) -> int:
        """What a device sends if the op puts rows from a random order in place."""
        devices = max(self.transport.rounds.devices, 1)
        return self.transport.layout.local_size * self.row_bytes * (devices - 1) // devices

    @property
    def reason(self) -> str:
        return f"restores the order if sorted{self._traffic_in_words}"

    @property
    def _traffic_in_words(self) -> str:
        return f", about {in_bytes(self.expected_bytes)}" * bool(self.expected_bytes)

    def scratch_bytes(self) -> int:
        layout, rounds, _ = self.transport
        copies = max(sum(self.arrays[i].local_bytes for i in group) for group in self.groups)
        return copies + (
            12 * layout.local_size + rounds.slots * self.row_bytes if rounds.axes else 4 * layout.local_size
        )


@dataclass(frozen=True, eq=False, repr=False)
class CellSort(RowExchange):
    """`history, *others, *arrays -> history, has moved, *arrays`: a `Reorder` that is ready to run.

    Attributes:
        order: How it finds the rows' cells from its inputs. `None` if it cannot, and so never moves anything.
        trips_left: As for `Reorder`.
        is_forced: As for `Reorder`.
    """

    order: CellOrder | None
    trips_left: int | None
    is_forced: bool
    kind = "reorder"

    @property
    def reason(self) -> str:
        return f"sorts by cell when it pays{self._traffic_in_words}"


@functools.partial(graph_pass, required=True)
def prepare_reorders(graph: Graph, context: Context) -> Graph:
    """Each op that moves rows learns how they travel, and each `Reorder` learns by which cells it sorts.

    Exact: a `Reorder` may choose any permutation.
    """
    if not any(isinstance(op, MovesRows) for op, _ in graph.walk()):
        return graph
    prepared: dict[Op, Op] = {}
    for position, op in enumerate(graph.ops):
        if op in prepared:
            continue
        if isinstance(op, Reorder):
            later = graph.ops[position + 1 :]
            sort = _cell_sort(op, later, context)
            # What the kernels read besides the rows is the same before and after the sort, but must come first.
            prepared |= {each: each for each in needed([x for x in later if not x.effectful], sort.inputs)}
            prepared[op] = sort
        elif isinstance(op, Permute):
            prepared[op] = _like(op, RowExchange(op.rows, _transport(op, (), context)), op.inputs, 0)
        else:
            prepared[op] = op
    bodies = (
        op.but(bodies=tuple(prepare_reorders(b, context) for b in op.bodies)) if op.bodies else op
        for op in prepared.values()
    )
    return Graph(graph.inputs, tuple(bodies), graph.outputs)


def _like(op: MovesRows, exchange: RowExchange, inputs: Sequence[Tensor], size: int) -> RowExchange:
    """The exchange in the place of `op`. It sends `size` bytes even if no row moves."""
    mesh = exchange.transport.layout.mesh
    axes = mesh.live_axes if size else exchange.transport.rounds.axes
    traffic = (Traffic(size, 1, axes),) if axes else ()
    placed = on_behalf_of(op, exchange.but(traffic=traffic), inputs, op.outputs)
    assert isinstance(placed, RowExchange)
    return placed


def _layout_of_rows(array: Tensor, rows: Rows) -> Layout:
    layout = array.layout
    splits = (split._replace(dim=rows.index(split.dim)) for split in layout.splits)
    return Layout.of(layout.mesh, [array.shape[dim] for dim in rows], splits)


def _transport(op: MovesRows, grid_axes: Sequence[Axes], context: Context) -> Transport:
    """Devices are numbered as the grid's blocks are, so that rows which are sorted by block land on its device."""
    layout = _layout_of_rows(op.arrays[0], op.rows[0])
    rows, own = layout.local_size, layout.axes_of(len(layout.shape) - 1)
    others = tuple(axis for axis in own if not any(axis in axes for axes in grid_axes))
    size = 1 if context.tiny_buffers else min(ceil_div(rows, ROUND_SHARE), max(context.max_tile, ROUND_ROWS))
    rounds = StrayRounds(layout.mesh, (*grid_axes, *[others] * bool(others)), size)
    if not rounds.axes or not _counts_on_cpu(context):
        return Transport(layout, rounds, None)
    dtype = destination_type(rounds.devices)
    return Transport(
        layout, rounds, counting.list_by_destination(rows, dtype, rounds.devices + 1, index_type(rows))
    )


def _counts_on_cpu(context: Context) -> bool:
    return context.kernel_support is not None and context.kernel_support.platform == "cpu"


def _cell_sort(op: Reorder, later: Sequence[Op], context: Context) -> RowExchange:
    anchor = first_anchor(later, op.moved, context.scale)
    region = anchor and _region(anchor, op, later, context)
    if not anchor or not region:
        idle = CellSort(op.rows, _transport(op, (), context), None, op.trips_left, op.is_forced)
        return _like(op, idle, op.inputs, 0)
    halo = halo_of(anchor.op)
    transport = _transport(op, [halo.layout.axes_of(dim) for dim in halo.routed_dims], context)
    *batch, rows = transport.layout.local_shape
    keys, count = key_kernel(region, rows // (ROWS_PER_KEY * halo.layout.mesh.parts(halo.axes)))
    disorder = disorder_kernel(region)
    is_native = region.is_native and _counts_on_cpu(context)
    ranker = counting.rank_by_owner(region.rows, math.prod(batch) * count) if is_native else None
    read = dict.fromkeys((*keys.operands, *disorder.operands))
    others = [name for name in read if isinstance(name, Tensor) and name not in op.moved]
    order = CellOrder(disorder, keys, count, ranker, (*others, *op.moved), region.xla_tile)
    sort = CellSort(op.rows, transport, order, op.trips_left, op.is_forced)
    return _like(op, sort, (op.inputs[0], *others, *op.arrays), 4)


def _region(anchor: Anchor, reorder: Reorder, later: Sequence[Op], context: Context) -> Region | None:
    """The ops from the sorted rows to the anchor's cells. `None` if the rows change their layout on the way."""
    op, layout = anchor.op, _layout_of_rows(reorder.arrays[0], reorder.rows[0])
    shape = op.rows.layout.local_shape
    digits = views.with_rows(layout.local_shape, range(len(anchor.rows)))
    view = tuple(dict(zip(anchor.rows, digits)).get(dim) for dim in range(len(shape)))
    own = [split for split in op.rows.layout.splits if split.dim in anchor.rows]
    if tuple(split._replace(dim=anchor.rows.index(split.dim)) for split in own) != layout.splits:
        return None
    if len(own) < len(op.rows.layout.splits) or op.implementation == "masked" or views.row_count(view) < 2:
        return None
    # Arrays of constants are recomputed too, or they would have to be stored.
    free = [
        each for each in later if isinstance(each, ops.Broadcast) and context.scale.is_small(each.inputs[0].size)
    ]
    steps = [
        each for each in needed([*free, *anchor.steps], op.indices) if not context.scale.is_small(each.output.size)
    ]
    wanted: list[tuple[Op, views.View]] = [(op, view)]
    by_tensor = {each.output: each for each in steps}
    for each, own_view in wanted:
        if (input_views := views.input_views(each, own_view)) is None:
            return None
        found = [(by_tensor[x], v) for x, v in zip(each.inputs, input_views) if x in by_tensor and v is not None]
        wanted += [pair for pair in found if pair not in wanted]
    support = context.kernel_support
    is_native = support is not None and not any(map(support.unsupported_reason, steps))
    body = Graph((), (*steps, op), op.outputs)
    return Region({op: view}, {}, is_native, context.max_tile, context.merges_constants, bodies=(body,))
