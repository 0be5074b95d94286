"""The pass that gives each region's strays a route and an exchange.

grid = region pos                  ->        partial, destinations = region pos
                                             route = stray_route destinations
                                             grid = stray_exchange route partial pos
"""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from planner.comm.rounds import StrayRounds, all_to_all_axes, capacity_for, send_sizes
from planner.comm.traffic import Traffic
from planner.ir import ops
from planner.ir.graph import Graph, Op
from planner.ir.inserted import on_behalf_of, placed_like
from planner.ir.tensor import Tensor
from planner.kernel import counting
from planner.kernel.launch import Launch
from planner.kernel.program import index_type
from planner.lower.particles.by_index import Messages, phases_of
from planner.lower.particles.by_row import round_kernels
from planner.lower.particles.local_rows import DESTINATIONS, LocalRows, destination_type
from planner.lower.particles.region import Region
from planner.lower.particles.strays import StrayExchange, StrayRoute
from planner.passes.reorder.lattices import on_lattices
from planner.passes.rewriting import Context, graph_pass
from planner.sharding.layout import Layout, ceil_div
from planner.sharding.mesh import ProcessMesh

# A round carries at most one in this many of a device's rows.
ROUND_SHARE = 16
# Nor does it carry more than a tile, or than this many rows if that is more: about what a CPU's cache holds.
CACHED_ROWS = 2**15
# If the share of strays can be predicted, a round is only large enough to carry them in about this many rounds.
EXPECTED_ROUNDS = 2


@functools.partial(graph_pass, required=True)
def route_strays(graph: Graph, context: Context) -> Graph:
    """A region whose rows can stray is followed by their exchange. Regions with the same strays share a route.

    Exact: they share one only if they compute the destinations by the same steps from the same arrays.
    """
    return _routed(
        graph, on_lattices(graph, context.scale) if context.reordering == "unless a lattice" else set(), context
    )


def _routed(graph: Graph, lattices: set[Tensor], context: Context) -> Graph:
    op_list = [
        op.but(bodies=tuple(_routed(body, lattices, context) for body in op.bodies))
        if op.bodies and not isinstance(op, Launch)
        else op
        for op in graph.ops
    ]
    strays = {op: _Strays.of(op, context) for op in op_list if isinstance(op, Region) and op.can_stray}
    keys = {each.key for each in strays.values()}
    # A paint treats its dropped indices like any others if that lets it share the route of a read.
    shared = {
        op: each.key_with_dropped if each.key_with_dropped in keys else each.key for op, each in strays.items()
    }
    last_readers: dict[Tensor, Op | None] = {tensor: op for op in op_list for tensor in op.reads}
    last_readers.update(dict.fromkeys((*graph.inputs, *graph.captures, *graph.outputs)))
    no_loans = {key for op, key in shared.items() if not _may_borrow(strays[op], lattices, last_readers)}
    routes: dict[Hashable, Op] = {}
    routed: list[Op] = []
    for op in op_list:
        if isinstance(op, Region) and op in strays:
            routed += _with_exchange(strays[op], shared[op], shared[op] not in no_loans, routes)
        else:
            routed.append(op)
    return Graph(graph.inputs, tuple(routed), graph.outputs)


def _may_borrow(strays: _Strays, lattices: set[Tensor], last_readers: Mapping[Tensor, Op | None]) -> bool:
    """Whether devices may borrow a crowded block of the region's grids, and serve their own strays on it.

    A lattice starts evenly spread, so it is spared the code. A borrowed block overwrites the device's own, so no
    later op may read that.
    """
    region, accesses = strays.rows.region, strays.rows.straying_accesses()
    computed = (op.output for op in region.bodies[0].ops)
    is_last = all(
        last_readers.get(each.op.inputs[0]) is region for each in accesses if isinstance(each.op, ops.Take)
    )
    has_cells = all(each.halo.has_cells for each in accesses)
    is_list = sum(map(bool, region.views[accesses[0].op])) == 1 and lattices.isdisjoint(computed)
    return bool(strays.rounds.axes) and has_cells and is_last and is_list


class _Strays(NamedTuple):
    """What is known about one region's strays.

    Attributes:
        rows: The region, evaluated on its local rows.
        rounds: The size of a round, and the devices that take part in it.
        sorts_by_counting: Whether generated counting sorts replace XLA's sort, which is slow on a CPU.
        key: Is equal for regions whose rows have the same destinations.
        key_with_dropped: The same, if the indices that the region's puts drop could make strays too.
    """

    rows: LocalRows
    rounds: StrayRounds
    sorts_by_counting: bool
    key: Hashable
    key_with_dropped: Hashable

    @classmethod
    def of(cls, region: Region, context: Context) -> _Strays:
        rows, support = LocalRows(region), context.kernel_support
        size = min(ceil_div(region.rows, ROUND_SHARE), max(region.max_tile, CACHED_ROWS))
        if (share := rows.straying_accesses()[0].halo.strays) is not None:
            size = min(size, max(ceil_div(size, 8), int(share * region.rows / EXPECTED_ROUNDS)))
        rounds = StrayRounds(region.mesh, rows.axes_by_dim, size)

        def key(with_dropped: bool) -> Hashable:
            kernel = rows.builder.kernel(region.rows, {DESTINATIONS: rows.destinations(with_dropped)}, {})
            return kernel, rounds, region.is_native

        on_cpu = region.is_native and support is not None and support.platform == "cpu"
        return cls(rows, rounds, on_cpu, key(False), key(True))


def _with_exchange(strays: _Strays, key: Hashable, lends: bool, routes: dict[Hashable, Op]) -> Iterator[Op]:
    """Yields the region, its route unless an earlier region has the same, and its exchange."""
    region = strays.rows.region
    kernel = strays.rows.kernel(stores_destinations=key not in routes, with_dropped=key != strays.key)
    uncorrected = tuple(placed_like(each, each.layout) for each in region.outputs)
    region = region.but(outputs=uncorrected, kernel=kernel)
    if key in routes:
        yield region
    else:
        route = routes[key] = _route(region, strays, lends)
        yield region.but(outputs=(*uncorrected, *route.inputs))
        yield route
    yield _exchange(region, strays, routes[key])


def _on_each_device(mesh: ProcessMesh, size: int, dtype: Any) -> Tensor:
    """A tensor of which each device has its own `size` elements."""
    layout = Layout.blocks(mesh, (size * mesh.size,), [mesh.live_axes])
    return Tensor(layout.shape, dtype, layout)


def _route(region: Region, strays: _Strays, lends: bool) -> Op:
    mesh, rounds, index = region.mesh, strays.rounds, index_type(region.rows)
    dtype, maxima = destination_type(rounds.devices), len(rounds.neighbours) + 2
    sizes = region.rows, rounds.devices + 2, max(rounds.devices, 1), maxima, *[rounds.devices + 1] * lends
    hops = all_to_all_axes(mesh, rounds.axes) if rounds.axes else []
    traffic = [Traffic(rounds.devices * (maxima + 1) * index.itemsize, 1, axes) for axes in hops]
    if others := tuple(axis for axis in mesh.live_axes if axis not in rounds.axes):
        traffic.append(Traffic(maxima * index.itemsize, 1, others))
    traffic += [Traffic(rounds.devices * index.itemsize, 1, mesh.live_axes)] * lends
    kinds, lent_cells = rounds.devices + 1, lends * math.prod(strays.rows.straying_accesses()[0].halo.local_shape)
    sort = counting.list_by_destination(region.rows, dtype, kinds, index) if strays.sorts_by_counting else None
    inputs = [_on_each_device(mesh, region.rows, dtype)]
    outputs = [_on_each_device(mesh, size, index) for size in sizes]
    return on_behalf_of(region, StrayRoute(rounds, sort, lent_cells, traffic=tuple(traffic)), inputs, outputs)


def _exchange(region: Region, strays: _Strays, route: Op) -> Op:
    rounds = strays.rounds
    by_row = round_kernels(region, rounds) if rounds.axes else None
    by_index = tuple(phases_of(region, strays.sorts_by_counting)) if strays.rows.can_go_by_index else ()
    messages = [each for phase in by_index for each in phase.messages]
    kernels = [*(by_row.kernels if by_row else ()), *(phase.kernel for phase in by_index)]
    used = {name for kernel in kernels for name in kernel.operands} | {g for each in messages for g in each.grids}
    operands = [tensor for tensor in region.inputs if tensor in used]
    count = _collectives(region.mesh, messages) + (len(by_row.send_buffers) * rounds.collectives if by_row else 0)
    exchange = StrayExchange(region, rounds, by_row, by_index, (*region.results, *operands))
    if by_row and isinstance(route, StrayRoute) and route.lent_cells:
        count += len(exchange.borrowed) + len(by_row.serve.paints)
    exchange = exchange.but(traffic=(Traffic(0, count, rounds.axes or messages[0].halo.axes),))
    return on_behalf_of(region, exchange, (*route.outputs, *region.outputs, *operands), region.results)


def _collectives(mesh: ProcessMesh, messages: Sequence[Messages]) -> int:
    """For each set, one agrees on the number of rounds. Offsets and values then each have one for every size."""
    count = 0
    for each in messages:
        devices = mesh.parts(each.halo.axes)
        sizes = send_sizes(capacity_for(each.size, devices), devices)
        count += 1 + 2 * len(sizes) * len(all_to_all_axes(mesh, each.halo.axes))
    return count
