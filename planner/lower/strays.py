"""Gives each region's strays a route and an exchange."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from planner.comm import parcels
from planner.comm.parcels import Rounds
from planner.comm.traffic import Traffic
from planner.ir.graph import Graph, Op
from planner.ir.tensor import Tensor
from planner.kernel.launch import Launch
from planner.kernel.program import index_type
from planner.lower.particles.home import DESTINATIONS, HomeRows, destination_type
from planner.lower.particles.region import Region
from planner.lower.particles.scattered import Delivery, scattered_stages
from planner.lower.particles.strays import StrayExchange, StrayRoute
from planner.lower.particles.travel import trip_of
from planner.passes.rewriting import Context, graph_pass
from planner.sharding.layout import Layout, ceil_div
from planner.sharding.mesh import ProcessMesh

# A round carries at most this share of a device's rows, and this many: on a CPU, what its cache holds.
ROUND_SHARE, FEWEST_ROWS = 16, 2**15
# Where the share of strays is foreseen, a round is no larger than it takes to carry them in about so many.
EXPECTED_ROUNDS = 2


@functools.partial(graph_pass, required=True)
def route_strays(graph: Graph, context: Context) -> Graph:
    """A region whose rows can stray is followed by their exchange. Regions with the same strays share a route.

    Exact, since they share one only if they work out destinations by the same steps from the same arrays.
    """
    steps = [
        op.but(bodies=tuple(route_strays(body, context) for body in op.bodies))
        if op.bodies and not isinstance(op, Launch)
        else op
        for op in graph.ops
    ]
    leaks = {op: _Leak.of(op) for op in steps if isinstance(op, Region) and op.can_stray}
    exact = {leak.key for leak in leaks.values()}
    routes: dict[Hashable, StrayRoute] = {}
    made: list[Op] = []
    for op in steps:
        made += _with_strays(op, leaks[op], exact, routes) if isinstance(op, Region) and op in leaks else [op]
    return Graph(graph.inputs, tuple(made), graph.outputs)


class _Leak(NamedTuple):
    """Regions with the same `key` have the same destinations. The `wider_key` counts dropped indices too."""

    rows: HomeRows
    rounds: Rounds
    can_scatter: bool
    key: Hashable
    wider_key: Hashable

    @classmethod
    def of(cls, region: Region) -> _Leak:
        rows = HomeRows(region)
        wanted = min(ceil_div(region.rows, ROUND_SHARE), max(region.max_tile, FEWEST_ROWS))
        if (share := rows.leaky()[0].halo.strays) is not None:
            wanted = min(wanted, max(ceil_div(wanted, 8), int(share * region.rows / EXPECTED_ROUNDS)))
        rounds = Rounds(region.mesh, rows.rings, wanted)
        kernels = (
            rows.builder.kernel(region.rows, {DESTINATIONS: rows.destinations(d)}, {}) for d in (False, True)
        )
        return cls(rows, rounds, rows.can_scatter, *((each, rounds, region.is_native) for each in kernels))


def _with_strays(
    region: Region, leak: _Leak, exact: set[Hashable], routes: dict[Hashable, StrayRoute]
) -> Iterator[Op]:
    key = leak.wider_key if leak.wider_key in exact else leak.key
    first = tuple(Tensor(each.shape, each.dtype, each.layout) for each in region.outputs)
    routes_dropped = key != leak.key
    kernel = leak.rows.kernel(gives_destinations=key not in routes, routes_dropped=routes_dropped)
    region = region.but(outputs=first, routes_dropped=routes_dropped, kernel=kernel)
    if key in routes:
        yield region
    else:
        route = routes[key] = _route(region, leak.rounds)
        yield region.but(outputs=(*first, *route.inputs))
        yield route
    yield _exchange(region, leak, routes[key])


def _on_each_device(mesh: ProcessMesh, size: int, dtype: Any) -> Tensor:
    layout = Layout.blocks(mesh, (size * mesh.size,), [mesh.live_axes])
    return Tensor(layout.shape, dtype, layout)


def _route(region: Region, rounds: Rounds) -> StrayRoute:
    mesh, index, agreed = region.mesh, index_type(region.rows), len(rounds.neighbours) + 2
    sizes = region.rows, rounds.parts + 2, max(rounds.parts, 1), agreed
    hops = parcels.hops(mesh, rounds.axes) if rounds.rings else []
    traffic = [Traffic(rounds.parts * (agreed + 1) * index.itemsize, 1, axes) for axes in hops]
    if others := tuple(axis for axis in mesh.live_axes if axis not in rounds.axes):
        traffic.append(Traffic(agreed * index.itemsize, 1, others))
    return StrayRoute(
        rounds,
        region.is_native,
        inputs=(_on_each_device(mesh, region.rows, destination_type(rounds.parts)),),
        outputs=tuple(_on_each_device(mesh, size, index) for size in sizes),
        traffic=tuple(traffic),
        **region.attribution(StrayRoute.kind),
    )


def _exchange(region: Region, leak: _Leak, route: StrayRoute) -> StrayExchange:
    rounds = leak.rounds
    trip = trip_of(region, rounds) if rounds.rings else None
    stages = tuple(scattered_stages(region)) if leak.can_scatter else ()
    deliveries = [each for stage in stages for each in stage.deliveries]
    kernels = [*(trip or ()), *(stage.kernel for stage in stages)]
    used = {*(name for each in kernels for name in each.operands), *(g for each in deliveries for g in each.grids)}
    operands = [tensor for tensor in region.inputs if tensor in used]
    count = _collectives(region.mesh, deliveries) + (len(trip.parcels) * rounds.collectives if trip else 0)
    return StrayExchange(
        region,
        rounds,
        trip,
        stages,
        (*region.results, *operands),
        inputs=(*route.outputs, *region.outputs, *operands),
        outputs=region.results,
        traffic=(Traffic(0, count, rounds.axes or deliveries[0].halo.axes),),
        **region.attribution(StrayExchange.kind),
    )


def _collectives(mesh: ProcessMesh, deliveries: Sequence[Delivery]) -> int:
    """Each agrees on its rounds, and then sends offsets and values."""
    count = 0
    for each in deliveries:
        parts = mesh.parts(each.halo.axes)
        sizes = parcels.rungs(parcels.even_share(each.messages, parts), parts)
        count += 1 + 2 * len(sizes) * len(parcels.hops(mesh, each.halo.axes))
    return count
