"""Runs a region again for its strays: rounds of rows that travel, then batches of scattered ones."""

from __future__ import annotations

from collections.abc import Sequence

import jax
from jax import Array

from autopm import compat
from autopm.backend.kernels import Arrays, run_kernel, types_used
from autopm.backend.targets import searching
from autopm.runtime import routing, strays
from autopm.settings import Settings
from planner.kernel.builder import Kernel
from planner.lower.particles.listed import BEGINS, COUNTS, ORDER
from planner.lower.particles.scattered import Delivery
from planner.lower.particles.strays import ROUTE, StrayExchange, StrayRoute
from planner.lower.particles.travel import ARRIVED, Trip

# Their name in XLA's profiles.
SCOPE = "strays"


def run_route(op: StrayRoute, destinations: Array, settings: Settings) -> list[Array]:
    lister, _ = searching.methods(op.is_native and settings.platform == "cpu")
    return list(strays.route(destinations, op.rounds, op.outputs[0].dtype, lister))


def run_exchange(op: StrayExchange, blocks: Sequence[Array], settings: Settings) -> list[Array]:
    exchange = _Exchange(op, blocks, settings)
    route, results = exchange.route, exchange.results({})
    kernels = [*(op.trip or ()), *(stage.kernel for stage in op.stages)]
    types = [dtype for kernel in kernels for dtype in types_used(kernel.program)]
    with compat.keeping(types), jax.named_scope(SCOPE):
        if trip := op.trip:
            results = strays.in_rounds(route, op.rounds, lambda *state: exchange.travel(trip, *state), results)
        if op.stages:
            results = strays.in_batches(route, op.region.batch, exchange.scatter, results)
    return [result.reshape(tensor.layout.local_shape) for result, tensor in zip(results, op.outputs)]


class _Exchange:
    def __init__(self, op: StrayExchange, blocks: Sequence[Array], settings: Settings) -> None:
        self.op, self.region, self.settings = op, op.region, settings
        self.route = strays.Route(*blocks[:ROUTE])
        # Flattened before the loops, or XLA would make each grid once for the region and once for them.
        self.arrays: Arrays = {
            name: block.reshape(-1) for name, block in zip(op.names, blocks[ROUTE:], strict=True)
        }
        self.arrays[ORDER] = self.route.order

    def results(self, changed: Arrays) -> list[Array]:
        return [(self.arrays | changed)[name] for name in self.region.results]

    def run(self, kernel: Kernel, own: Arrays) -> Arrays:
        tile = None if self.region.is_native else min(kernel.program.rows, self.region.batch)
        return run_kernel(kernel, self.arrays | own, self.settings, tile)

    def travel(self, trip: Trip, each: strays.Round, results: list[Array]) -> list[Array]:
        own: Arrays = {BEGINS: each.begins, COUNTS: each.counts, ARRIVED: each.arrived}
        own.update(zip(self.region.results, results))
        for kernel, send in ((trip.pack, each.send), (trip.serve, each.send_back)):
            own |= self.run(kernel, own)
            own |= {name: send(own[name]) for name in kernel.stores}
        return self.results(own | self.run(trip.finish, own))

    def scatter(self, begin: Array, count: Array, results: list[Array]) -> list[Array]:
        own: Arrays = {BEGINS: begin, COUNTS: count}
        own.update(zip(self.region.results, results))
        for kernel, deliveries in self.op.stages:
            own |= self.run(kernel, own)
            for delivery in deliveries:
                own |= self.delivered(delivery, self.arrays | own)
        return self.results(own)

    def delivered(self, delivery: Delivery, arrays: Arrays) -> Arrays:
        _, rank = searching.methods(self.region.is_native and self.settings.platform == "cpu")
        name, places = delivery.name, (self.settings.mesh, delivery.halo.axes, rank)
        owners, offsets = (arrays[name, part] for part in ("owners", "offsets"))
        grids = [arrays[grid] for grid in delivery.grids]
        if delivery.how:
            values = arrays[name, "values"]
            return {delivery.grids[0]: routing.deliver(*places, delivery.how, owners, offsets, grids[0], values)}
        return {(name, "values"): routing.fetch(*places, owners, offsets, grids)}
