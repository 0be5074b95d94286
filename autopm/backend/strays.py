"""Lowers the two ops that serve a region's strays: first those that go by row, then those that go by index."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from autopm import compat
from autopm.backend.kernels import Arrays, run_kernel, types_used
from autopm.backend.registry import Scope, lowering
from autopm.backend.targets.cpu import CpuTarget
from autopm.runtime import loans, routing, strays
from autopm.runtime.permutations import changed_if
from autopm.settings import Settings
from planner.kernel.builder import Kernel, Position
from planner.kernel.program import KernelProgram
from planner.lower.particles.by_index import Messages
from planner.lower.particles.by_row import ARRIVED, RoundKernels
from planner.lower.particles.stray_rows import BEGINS, COUNTS, ORDER
from planner.lower.particles.strays import StrayExchange, StrayRoute
from planner.sharding.reductions import identity

# The name under which an exchange appears in XLA's profiles.
SCOPE = "strays"


@dataclass(frozen=True)
class CountingSort:
    """A generated counting sort, as a `Lister` or a `Ranker`. It compares by value, so `jit` can cache on it.

    Attributes:
        program: The sort, which the planner has built for the right sizes.
    """

    program: KernelProgram

    def __call__(self, keys: Array, *_: Any) -> Sequence[Array]:
        positions, counts = CpuTarget().run(self.program, [keys])
        return positions, counts.squeeze()


@lowering(StrayRoute)
def stray_route(op: StrayRoute, destinations: Array) -> list[Array]:
    lister = CountingSort(op.counting_sort) if op.counting_sort else strays.listed_by_sorting
    route = strays.route(destinations, op.rounds, op.outputs[0].dtype, lister, op.lent_cells)
    return [array for array in route if array is not None]


@lowering(StrayExchange, with_scope=True)
def stray_exchange(scope: Scope, op: StrayExchange, *blocks: Array) -> list[Array]:
    exchange = _Exchange(op, blocks, scope.settings)
    route, results = exchange.route, exchange.results({})
    types = [dtype for kernel in op.kernels for dtype in types_used(kernel.program)]
    with compat.keeping(types), jax.named_scope(SCOPE):
        if op.by_row:
            one_round = functools.partial(exchange.serve_round, op.by_row)
            results = strays.for_each_round(route, op.rounds, one_round, results)
        if op.by_index:
            results = strays.for_each_batch(route, op.region.batch, exchange.serve_batch, results)
        if op.by_row and route.loans is not None:
            results = exchange.serve_at_home(op.by_row, route.loans, results)
    return [result.reshape(tensor.layout.local_shape) for result, tensor in zip(results, op.outputs)]


class _Exchange:
    """The bodies of an exchange's two loops. Each takes the region's results so far, and returns them corrected.

    Attributes:
        route: Which rows go where.
        arrays: The exchange's inputs, by the names that its kernels know them by.
    """

    def __init__(self, op: StrayExchange, blocks: Sequence[Array], settings: Settings) -> None:
        self.op, self.settings = op, settings
        self.route = strays.Route(*blocks[: op.route_arrays])
        # Flatten them before the loops. Otherwise XLA computes each grid twice: for the region and for the loops.
        self.arrays: Arrays = {
            name: block.ravel() for name, block in zip(op.names, blocks[op.route_arrays :], strict=True)
        }
        self.arrays[ORDER] = self.route.order

    def results(self, changed: Arrays) -> list[Array]:
        return [(self.arrays | changed)[name] for name in self.op.region.results]

    def serve_round(
        self, kernels: RoundKernels, this_round: strays.Round, results: list[Array], at_host: Arrays | None = None
    ) -> list[Array]:
        local: Arrays = {BEGINS: this_round.begins, COUNTS: this_round.counts, ARRIVED: this_round.arrived}
        local.update(zip(self.op.region.results, results))
        local |= self._run(kernels.pack, local)
        local |= {name: this_round.send(local[name]) for name in kernels.sent}
        local |= self._run(kernels.serve, local | (at_host or {}))
        local |= {name: this_round.send_back(local[name]) for name in kernels.serve.stores}
        return self.results(local | self._run(kernels.finish, local))

    def serve_at_home(self, kernels: RoundKernels, lent: Array, results: list[Array]) -> list[Array]:
        """Serves the strays for this device's host on a copy of its block.

        This comes last, so that the copies of the grids that are read can take the place of the device's own.
        """
        op, serve = self.op, kernels.serve
        hows = {name: paint.how for name, paint in zip(serve.paints, serve.program.paints)}
        abroad = [name for name in serve.operands if isinstance(name, Position) and name.is_abroad]

        def borrow(state: tuple[list[Array], list[Array]]) -> tuple[list[Array], list[Array]]:
            grids, own = state[0], dict(zip(op.region.results, state[1]))
            at_host: Arrays = {name: loans.host_position(lent, op.rounds, name.axes) for name in abroad}
            grids = [loans.borrowed(grid, lent, op.rounds) for grid in grids]
            at_host |= dict(zip(op.borrowed, grids))
            starts = [
                jnp.full_like(x, identity(hows[name], x.dtype)) if name in hows else x for name, x in own.items()
            ]
            one_round = functools.partial(self.serve_round, kernels, at_host=at_host)
            served = strays.for_each_round_at_home(self.route, op.rounds, one_round, starts)
            return grids, [
                loans.returned(own[name], x, hows[name], lent, op.rounds) if name in hows else x
                for name, x in zip(op.region.results, served)
            ]

        grids = [self.arrays[name] for name in op.borrowed]
        return changed_if(loans.any_loans(lent), borrow, (grids, results))[1]

    def serve_batch(self, begin: Array, count: Array, results: list[Array]) -> list[Array]:
        local: Arrays = {BEGINS: begin, COUNTS: count}
        local.update(zip(self.op.region.results, results))
        for phase in self.op.by_index:
            local |= self._run(phase.kernel, local)
            for messages in phase.messages:
                local |= self._send(messages, self.arrays | local)
        return self.results(local)

    def _run(self, kernel: Kernel, local: Arrays) -> Arrays:
        tile = self.op.xla_tile and min(self.op.xla_tile, kernel.program.rows)
        return run_kernel(kernel, self.arrays | local, self.settings, tile)

    def _send(self, messages: Messages, arrays: Arrays) -> Arrays:
        """Returns the grid that the messages paint, or the values that they read."""
        rank = CountingSort(messages.counting_sort) if messages.counting_sort else routing.ranks_by_sorting
        name, mesh, axes = messages.name, self.settings.mesh, messages.halo.axes
        owners, offsets = arrays[name, "owners"], arrays[name, "offsets"]
        grids = [arrays[grid] for grid in messages.grids]
        if messages.how:
            painted = routing.deliver(
                mesh, axes, rank, messages.how, owners, offsets, *grids, arrays[name, "values"]
            )
            return {messages.grids[0]: painted}
        return {(name, "values"): routing.fetch(mesh, axes, rank, owners, offsets, grids)}
