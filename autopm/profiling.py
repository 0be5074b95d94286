"""How many indices stray past the halo in a real run, how far they reach, and who serves them."""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import io_callback

from autopm.emit.access import Near, Visit, frame_of
from autopm.emit.emitter import Emitter
from autopm.emit.regions import Region
from autopm.placement import placed
from autopm.program import Program
from autopm.runtime.blocks import position
from autopm.runtime.combine import scatter
from autopm.settings import Settings
from planner.graph import Op, Source
from planner.signature import Indexing


@dataclass(frozen=True)
class Site:
    """The paints or reads of one source line, over all their trips.

    `reach` is how many cells the furthest index lay outside its device's block, for each grid
    dimension, and `load` how many indices each device served.
    """

    source: Source
    kind: str
    strays: int
    reach: tuple[int, ...]
    width: tuple[int, ...]
    load: tuple[int, ...]

    @property
    def indices(self) -> int:
        return sum(self.load)


@dataclass(frozen=True)
class Profile:
    """`seconds` is the time of one ordinary call, compilation aside."""

    name: str
    sites: tuple[Site, ...]
    seconds: float

    @property
    def strays(self) -> int:
        return sum(site.strays for site in self.sites)

    @property
    def halo(self) -> int:
        """The narrowest `halo=` with which this run has no strays."""
        return max((reach for site in self.sites for reach in site.reach), default=0)

    def __str__(self) -> str:
        head = f"{self.name}: {self.seconds * 1e3:,.1f} ms a call, {self.strays:,} strays"
        head += f"; halo={self.halo} leaves none"
        rows = [("line", "op", "indices", "strays", "halo", "reach", "load on a device")]
        for site in self.sites:
            strays = f"{site.strays:,} ({site.strays / max(site.indices, 1):.2%})"
            halo, reach = ("×".join(map(str, each)) for each in (site.width, site.reach))
            load = f"{min(site.load):,} to {max(site.load):,}"
            rows.append((str(site.source), site.kind, f"{site.indices:,}", strays, halo, reach, load))
        widths = [max(map(len, column)) for column in zip(*rows)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join([head, "", *lines] if self.sites else [head])

    __repr__ = __str__


class _Counting(Emitter):
    """Each region reports to `tally`, once in each process."""

    def __init__(self, tally: _Tally, settings: Settings) -> None:
        super().__init__(settings)
        self._tally = tally

    def region(self, op: Op, blocks: list[Array]) -> Sequence[Array]:
        watched = [each for each in op.bodies[0].ops if isinstance(each.signature, Indexing)]
        results, seen = Region(op, blocks, self.settings.platform).run(functools.partial(_count, watched))
        mesh = self.settings.mesh
        names, here = mesh.axis_names, position(mesh, mesh.live_axes)
        for each, (strays, reach, load) in zip(watched, seen):
            # Halves of counts, so that their sums over tiles and devices fit in 32 bits.
            halves = [jnp.stack([count >> 12, count & 4095]).sum(1, dtype=np.int32) for count in (strays, load)]
            totals = lax.psum([jnp.stack([half >> 12, half & 4095]) for half in halves], names)
            report = functools.partial(self._tally.add, each)
            io_callback(report, None, here, *totals, lax.pmax(reach.max(0), names))
        return results


def _count(watched: Sequence[Op], rows: Near, fresh: Any) -> list[tuple[Array, Array, Array]]:
    found = []
    for op in watched:
        frame = frame_of(op)
        mesh = frame.layout.mesh
        strays, load = jnp.int32(0), jnp.zeros(mesh.size, np.int32)
        reach = jnp.zeros(len(frame.halo), np.int32)
        for visit in (visit for visit in rows.visits if visit.op is op):
            counted = rows.spread(rows.all_of([fresh, *visit.masks]))
            strayed = rows.any_of(rows.escapes(visit)) & counted
            strays += strayed.sum(dtype=np.int32)
            load = scatter(load, _server(visit, strayed), counted.astype(np.int32), "sum")
            for dim in frame.routed_dims:
                reach = reach.at[dim].max(jnp.where(counted, _distance(visit, dim), 0).max())
        found.append((strays, reach, load))
    return found


def _distance(visit: Visit, dim: int) -> Array:
    """From the block, the shorter way around the periodic box."""
    layout = frame_of(visit.op).layout
    size, block = layout.shape[dim], layout.local_shape[dim]
    ahead = (visit.indices[dim] - position(layout.mesh, layout.axes_of(dim)) * np.int32(block)) % size
    return jnp.where(ahead < block, 0, jnp.minimum(ahead - block + 1, size - ahead))


def _server(visit: Visit, strayed: Array) -> Array:
    """The device that serves each index: its owner if it strayed, else this one."""
    layout = frame_of(visit.op).layout
    mesh = layout.mesh
    place = {axis: position(mesh, (axis,)) for axis in range(mesh.ndim)}
    for dim in frame_of(visit.op).routed_dims:
        owner = visit.indices[dim] // layout.local_shape[dim]
        for axis in reversed(layout.axes_of(dim)):
            place[axis], owner = (
                jnp.where(strayed, owner % mesh.shape[axis], place[axis]),
                owner // mesh.shape[axis],
            )
    return functools.reduce(
        lambda high, axis: high * mesh.shape[axis] + place[axis], place, jnp.zeros(strayed.shape, np.int32)
    )


class _Tally:
    def __init__(self, reporter: int) -> None:
        self._reporter, self._lock = reporter, threading.Lock()
        self.sites: dict[tuple[Source, str, int], Site] = {}

    def add(self, op: Op, device: Array, strays: Array, load: Array, reach: Array) -> None:
        if int(device) != self._reporter:
            return
        frame = frame_of(op)
        dims = [i for i, (dim, _) in enumerate(frame.digits) if op.params["passed"][dim] is None]
        weights = np.array([[2**24, 2**12], [2**12, 1]], np.int64)
        count, served = (np.tensordot(weights, np.asarray(each, np.int64), 2) for each in (strays, load))
        key = op.source, "paint" if op.kind == "put" else "read", len(dims)
        with self._lock:
            old = self.sites.get(key) or Site(*key[:2], 0, (0,) * len(dims), (0,) * len(dims), (0,) * len(served))
            self.sites[key] = Site(
                *key[:2],
                old.strays + int(count),
                tuple(np.maximum(old.reach, np.asarray(reach)[dims]).tolist()),
                tuple(np.maximum(old.width, np.take(frame.halo, dims)).tolist()),
                tuple((old.load + served).tolist()),
            )


def profile_of(program: Program, args: Sequence[Any]) -> Profile:
    devices = program.devices.devices.ravel()
    tally = _Tally(next(i for i, device in enumerate(devices) if device.process_index == jax.process_index()))
    with program.context():
        args = list(map(placed, args, program.in_shardings))
        plain = program.sparing.lower(*args, *program.constants).compile()  # type: ignore[attr-defined]
    jax.block_until_ready(program(*args, executable=program.jitted((), functools.partial(_Counting, tally))))
    jax.effects_barrier()
    start = time.perf_counter()
    jax.block_until_ready(program(*args, executable=plain))
    return Profile(
        program.name, tuple(tally.sites[key] for key in sorted(tally.sites)), time.perf_counter() - start
    )
