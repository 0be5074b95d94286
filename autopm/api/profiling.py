"""`profile`: counts a real run's strays and ghosts, the bytes that it sends, and each device's load."""

from __future__ import annotations

import functools
import threading
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import io_callback

from autopm.backend.emitter import Emitter
from autopm.backend.kernels import Arrays, run_kernel
from autopm.backend.nests import Counts, run_with_ghosts
from autopm.backend.registry import Env
from autopm.driver.program import Program
from autopm.runtime.blocks import position
from autopm.runtime.metering import meter
from autopm.settings import Settings
from planner.comm.reach import reach_of
from planner.ir import ops
from planner.ir.graph import Op
from planner.ir.tensor import Source
from planner.kernel.builder import Kernel
from planner.lower.nests.ghosts import GhostNest
from planner.lower.particles.counters import HOST, counting_kernels
from planner.lower.particles.region import Region, halo_of
from planner.lower.particles.strays import StrayExchange, StrayRoute
from planner.lower.reorders import CellSort, RowExchange
from planner.words import in_bytes, table


@dataclass(frozen=True)
class Site:
    """The paints or the reads of one source line, summed over all iterations of the loops around it.

    Attributes:
        source: The line.
        kind: "paint" or "read".
        strays: The number of indices past the halo.
        reach: For each grid dimension, how many cells the furthest index was outside its device's block.
        width: For each grid dimension, the width of the halo.
        load: For each device, the number of indices that it served.
        displacement: The rms displacement along an axis, in cells, that would put the indices as far from their
            blocks as they were on average.
        has_cells: Whether the indices are cells of a grid, and not row numbers as in `x[permutation]`.
    """

    source: Source
    kind: str
    strays: int
    reach: tuple[int, ...]
    width: tuple[int, ...]
    load: tuple[int, ...]
    displacement: float = 0.0
    has_cells: bool = True

    @property
    def indices(self) -> int:
        return sum(self.load)


@dataclass(frozen=True)
class GhostExchange:
    """The loops over neighbours of one source line, summed over all iterations of the loops around it.

    Attributes:
        source: The line.
        rounds: The rounds in which the devices ran their rows. There are more if ghosts overflow their buffer.
        sent_bytes: The bytes that each device sent. Messages have fixed sizes, so all devices send equally many.
        ghosts: For each device, the entries of other devices that it fetched or added to.
        load: For each device, the rows that it ran. A row that had to wait for ghosts counts again.
    """

    source: Source
    rounds: int
    sent_bytes: int
    ghosts: tuple[int, ...]
    load: tuple[int, ...]


@dataclass(frozen=True)
class Transfer:
    """What one source line sent in messages whose number depends on the data, which a plan can only estimate.

    Attributes:
        source: The line.
        kind: "strays", "ghosts", "reordering", or else the name of the op, such as "sort".
        sent_bytes: The bytes that each device sent, including the unused parts of its messages.
    """

    source: Source
    kind: str
    sent_bytes: int


@dataclass(frozen=True)
class Profile:
    """What `profile` measured. Printing it gives a table with a line for each site.

    Attributes:
        name: The function's name.
        sites: The source lines that paint or read a large grid.
        seconds: The time of one ordinary call, without compilation.
        exchanges: The source lines that use ghosts.
        transfers: The source lines whose traffic depends on the data.
    """

    name: str
    sites: tuple[Site, ...]
    seconds: float
    exchanges: tuple[GhostExchange, ...] = ()
    transfers: tuple[Transfer, ...] = ()

    @property
    def sent_bytes(self) -> int:
        """What each device sent in all `transfers`. The plan gives the rest, such as halos and transposes."""
        return sum(each.sent_bytes for each in self.transfers)

    @property
    def strays(self) -> int:
        return sum(site.strays for site in self.sites)

    @property
    def _grid_sites(self) -> list[Site]:
        """The sites that `halo=` and `reach=` are for. A flat table counts only if there is no other grid."""
        sites = [site for site in self.sites if site.has_cells]
        return [site for site in sites if len(site.reach) > 1] or sites

    @property
    def halo(self) -> int:
        """The narrowest `halo=` with which no paint or read of a grid has strays."""
        return max((reach for site in self._grid_sites for reach in site.reach), default=0)

    @property
    def reach(self) -> float:
        """The `reach=` to pass for this run: the displacement at the line with the most indices into a grid."""
        return max(((site.indices, site.displacement) for site in self._grid_sites), default=(0, 0.0))[1]

    def __str__(self) -> str:
        head = f"{self.name}: {self.seconds * 1e3:,.1f} ms a call, {self.strays:,} strays"
        if self._grid_sites:
            among = " on grids" * (len(self._grid_sites) < len(self.sites))
            head += f"; halo={self.halo} leaves none{among}; pass reach={self.reach:g}"
        rows = [("line", "op", "indices", "strays", "halo", "reach", "load on a device")]
        for site in self.sites:
            strays = f"{site.strays:,} ({site.strays / max(site.indices, 1):.2%})"
            halo, reach = ("×".join(map(str, each)) for each in (site.width, site.reach))
            load = f"{min(site.load):,} to {max(site.load):,}"
            rows.append((str(site.source), site.kind, f"{site.indices:,}", strays, halo, reach, load))
        exchanges: list[tuple[str, ...]] = [("line", "rounds", "ghosts on a device", "rows on a device")]
        for each in self.exchanges:
            counts = (f"{min(own):,} to {max(own):,}" for own in (each.ghosts, each.load))
            exchanges.append((str(each.source), f"{each.rounds:,}", *counts))
        transfers = [("line", "exchange", "sent by a device")]
        transfers += [(str(each.source), each.kind, in_bytes(each.sent_bytes)) for each in self.transfers]
        tables = (own for own in (rows, exchanges, transfers) if len(own) > 1)
        return "\n\n".join([head, *("\n".join(table(own)) for own in tables)])

    __repr__ = __str__


# What a `Transfer` calls the exchanges that autopm itself inserts.
_KINDS = {
    StrayRoute.kind: "strays",
    StrayExchange.kind: "strays",
    GhostNest.kind: "ghosts",
    CellSort.kind: "reordering",
    RowExchange.kind: "reordering",
}
# A callback's integers may have only 32 bits, so a count is passed as its quotient and remainder by this.
_SPLIT = 2**24


def _split(count: Array) -> Array:
    return jnp.stack([count // _SPLIT, count % _SPLIT]).astype(np.int32)


def _joined(parts: Array) -> np.ndarray:
    return np.array([_SPLIT, 1]) @ np.asarray(parts, np.int64)


class _CountingEmitter(Emitter):
    """Runs each region's counting kernel before the region, and reports the counts of all devices to a tally."""

    def __init__(self, kernels: Mapping[Region, Kernel], tally: _Tally, settings: Settings) -> None:
        super().__init__(settings)
        self._kernels, self._tally = kernels, tally

    def lower(self, op: Op, blocks: list[Array], env: Env) -> Sequence[Array]:
        if not op.is_collective:
            return self._counted(op, blocks, env)
        with meter(functools.partial(self._tally.add_sent, op.source, _KINDS.get(op.kind, op.name))):
            return self._counted(op, blocks, env)

    def _counted(self, op: Op, blocks: list[Array], env: Env) -> Sequence[Array]:
        if isinstance(op, Region) and HOST not in self._kernels[op].operands:
            self._count(op, dict(zip(op.inputs, blocks)))
        if isinstance(op, StrayExchange) and op.has_loans:
            # Who serves a stray is known only once the route is.
            region = next(each for each in self._kernels if each.bodies == op.region.bodies)
            host = blocks[op.route_arrays - 1][-1].astype(np.int32)
            self._count(region, {HOST: host, **{tensor: env[tensor] for tensor in region.inputs}})
        if isinstance(op, GhostNest):
            results, counts = run_with_ghosts(op, blocks, self.settings)
            mesh = self.settings.mesh
            gathered = lax.all_gather(counts, mesh.axis_names)
            io_callback(
                functools.partial(self._tally.add_ghosts, op), None, position(mesh, mesh.live_axes), gathered
            )
            return results
        return super().lower(op, blocks, env)

    def _count(self, region: Region, arrays: Arrays) -> None:
        mesh, kernel = self.settings.mesh, self._kernels[region]
        with jax.enable_x64(True):
            for name, buffer in zip(kernel.paints, kernel.program.results):
                arrays[name] = jnp.zeros(buffer.shape, buffer.dtype)
            counts = run_kernel(kernel, arrays, self.settings, region.xla_tile)
        for op in region.bodies[0].ops:
            if not isinstance(op, ops.Indexing) or (op, "load") not in counts:
                continue
            with jax.enable_x64(True):
                sums = [counts[op, name] for name in ("strays", "load", "distance") if (op, name) in counts]
                reported = list(map(_split, lax.psum(sums, mesh.axis_names)))
                if (op, "reach") in counts:
                    reported.append(lax.pmax(counts[op, "reach"], mesh.axis_names).astype(np.int32))
            io_callback(functools.partial(self._tally.add, op), None, position(mesh, mesh.live_axes), *reported)


# What tells sites apart: the source line, the kind, the number of indexed dimensions, and `has_cells`.
_SiteKey = tuple[Source, str, int, bool]


class _Tally:
    """Adds up the counts. Every device reports the same totals, so only those of the `reporter` are used."""

    def __init__(self, reporter: int, local_devices: int) -> None:
        self._reporter, self._local_devices, self._lock = reporter, local_devices, threading.Lock()
        self._sites: dict[_SiteKey, Site] = {}
        # For each site, and each pair of a block's and a box's length: the sum of the distances, and their number.
        self._distances: dict[_SiteKey, dict[tuple[int, int], np.ndarray]] = {}
        self._exchanges: dict[Source, GhostExchange] = {}
        # The bytes that all of this process's devices have sent, by line and kind.
        self._sent: Counter[tuple[Source, str]] = Counter()

    def add_sent(self, source: Source, kind: str, size: int) -> None:
        with self._lock:
            self._sent[source, kind] += size

    def transfers(self) -> tuple[Transfer, ...]:
        return tuple(Transfer(*key, size // self._local_devices) for key, size in sorted(self._sent.items()))

    def exchanges(self) -> tuple[GhostExchange, ...]:
        return tuple(
            replace(each, sent_bytes=self._sent[source, "ghosts"] // self._local_devices)
            for source, each in sorted(self._exchanges.items())
        )

    def add_ghosts(self, op: GhostNest, device: Array, counts: Counts) -> None:
        """Each count has an element for each device."""
        if int(device) != self._reporter:
            return
        pagings, (rounds, rows, pages) = op.pagings.values(), jax.tree.map(np.int64, counts)
        ghosts = sum(own * each.entries for each, own in zip(pagings, pages))
        with self._lock:
            old = self._exchanges.get(op.source) or GhostExchange(
                op.source, 0, 0, (0,) * len(rows), (0,) * len(rows)
            )
            self._exchanges[op.source] = replace(
                old,
                # The last round only finds that all rows are complete.
                rounds=old.rounds + int(rounds[0]) - 1,
                ghosts=tuple(np.add(old.ghosts, ghosts).tolist()),
                load=tuple(np.add(old.load, rows).tolist()),
            )

    def add(
        self, op: ops.Indexing, device: Array, strays: Array, load: Array, distance: Any = None, reach: Any = None
    ) -> None:
        if int(device) != self._reporter:
            return
        halo, served = halo_of(op), _joined(load)
        dims = [i for i, (dim, _) in enumerate(halo.digits) if op.passed[dim] is None]
        key = op.source, "paint" if isinstance(op, ops.Put) else "read", len(dims), halo.has_cells
        with self._lock:
            distances = self._distances.setdefault(key, {})
            for dim in halo.routed_dims:
                lengths = halo.layout.local_shape[dim], halo.layout.shape[dim]
                distances[lengths] = distances.get(lengths, 0) + np.array([_joined(distance)[dim], served.sum()])
            old = self._sites.get(key) or Site(*key[:2], 0, (0,) * len(dims), (0,) * len(dims), (0,) * len(served))
            self._sites[key] = Site(
                *key[:2],
                strays=old.strays + _joined(strays).item(),
                reach=tuple(np.maximum(old.reach, 0 if reach is None else np.asarray(reach)[dims]).tolist()),
                width=tuple(np.maximum(old.width, np.take(halo.widths, dims)).tolist()),
                load=tuple((old.load + served).tolist()),
                has_cells=halo.has_cells,
            )

    def sites(self) -> tuple[Site, ...]:
        return tuple(
            replace(self._sites[key], displacement=self._displacement(key)) for key in sorted(self._sites)
        )

    def _displacement(self, key: _SiteKey) -> float:
        distances = self._distances[key].items()
        reaches = [reach_of(total / max(count, 1), *lengths) for lengths, (total, count) in distances]
        return round(float(np.mean(reaches or [0])), 1)


def profile_of(program: Program, args: Sequence[Any]) -> Profile:
    """Runs the program twice: once with counters, and once without them to time it."""
    compiled, devices = program.compiled, program.devices.devices.ravel()
    local = [i for i, device in enumerate(devices) if device.process_index == jax.process_index()]
    tally = _Tally(local[0], len(local))
    with compiled.context():
        args = program.placed(args)
        plain = compiled.without_donation.lower(*args, *program.constants).compile()  # type: ignore[attr-defined]
    counting = compiled.jit((), functools.partial(_CountingEmitter, counting_kernels(compiled.graph), tally))
    jax.block_until_ready(program(*args, executable=counting))
    jax.effects_barrier()
    start = time.perf_counter()
    jax.block_until_ready(program(*args, executable=plain))
    seconds = time.perf_counter() - start
    return Profile(compiled.traced.name, tally.sites(), seconds, tally.exchanges(), tally.transfers())
