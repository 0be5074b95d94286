"""How many indices stray past the halo in a real run, how far they reach, and who serves them."""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import io_callback

from autopm.backend.emitter import Emitter
from autopm.backend.kernels import run_kernel
from autopm.driver.program import Program
from autopm.runtime.blocks import position
from autopm.settings import Settings
from planner.comm.reach import reach_of
from planner.ir import ops
from planner.ir.tensor import Source
from planner.lower.particles.census import census_kernel
from planner.lower.particles.region import Region, halo_of


@dataclass(frozen=True)
class Site:
    """The paints or reads of one source line, over all their trips.

    `reach` is how many cells the furthest index lay outside its device's block, for each grid
    dimension, and `load` how many indices each device served. `displacement` is the rms along an axis, in cells,
    that would put the indices as far from their blocks as they were on average. A site `has_cells` unless its
    indices are row numbers, as in `x[permutation]`.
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
class Profile:
    """`seconds` is the time of one ordinary call, compilation aside."""

    name: str
    sites: tuple[Site, ...]
    seconds: float

    @property
    def strays(self) -> int:
        return sum(site.strays for site in self.sites)

    @property
    def _grid_sites(self) -> list[Site]:
        """Those that `halo=` and `reach=` are for. Beside a grid of three dimensions, a flat table is no grid."""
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
        widths = [max(map(len, column)) for column in zip(*rows)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join([head, "", *lines] if self.sites else [head])

    __repr__ = __str__


class _Counting(Emitter):
    """Each region reports to `tally`, once in each process."""

    def __init__(self, tally: _Tally, settings: Settings) -> None:
        super().__init__(settings)
        self._tally = tally

    def region(self, op: Region, blocks: list[Array]) -> Sequence[Array]:
        mesh, kernel = self.settings.mesh, census_kernel(op)
        with jax.enable_x64(True):
            zeros = {
                name: jnp.zeros(each.shape, each.dtype)
                for name, each in zip(kernel.paints, kernel.program.results)
            }
            counts = run_kernel(
                kernel, dict(zip(op.inputs, blocks)) | zeros, self.settings, None if op.is_native else op.tile
            )
        for each in (
            each for each in op.bodies[0].ops if isinstance(each, ops.Indexing) and (each, "load") in counts
        ):
            with jax.enable_x64(True):  # a callback gets 32 bits at most, so a sum goes as two halves
                sums = [counts[each, name] for name in ("strays", "load", "distance") if (each, name) in counts]
                totals = lax.psum(sums, mesh.axis_names)
                halves = [jnp.stack([total >> 24, total % 2**24]).astype(np.int32) for total in totals]
                reach = (
                    [lax.pmax(counts[each, "reach"], mesh.axis_names).astype(np.int32)]
                    if (each, "reach") in counts
                    else []
                )
            io_callback(
                functools.partial(self._tally.add, each), None, position(mesh, mesh.live_axes), *halves, *reach
            )
        return super().region(op, blocks)


class _Tally:
    def __init__(self, reporter: int) -> None:
        self._reporter, self._lock = reporter, threading.Lock()
        self.sites: dict[tuple[Source, str, int, bool], Site] = {}
        self._moves: dict[tuple[Source, str, int, bool], dict[tuple[int, int], np.ndarray]] = {}

    def add(
        self, op: ops.Indexing, device: Array, strays: Array, load: Array, distance: Any = None, reach: Any = None
    ) -> None:
        if int(device) != self._reporter:
            return
        halo = halo_of(op)
        dims = [i for i, (dim, _) in enumerate(halo.digits) if op.passed[dim] is None]
        (count,), served = (np.array([2**24, 1]) @ np.asarray(each, np.int64) for each in (strays, load))
        key = op.source, "paint" if isinstance(op, ops.Put) else "read", len(dims), halo.has_cells
        with self._lock:
            for dim in halo.routed_dims:
                moves, blocks = (
                    self._moves.setdefault(key, {}),
                    (halo.layout.local_shape[dim], halo.layout.shape[dim]),
                )
                total = np.array([2**24, 1]) @ np.asarray(distance, np.int64)[:, dim]
                moves[blocks] = moves.get(blocks, 0) + np.array([total, served.sum()])
            old = self.sites.get(key) or Site(*key[:2], 0, (0,) * len(dims), (0,) * len(dims), (0,) * len(served))
            self.sites[key] = Site(
                *key[:2],
                old.strays + int(count),
                tuple(np.maximum(old.reach, 0 if reach is None else np.asarray(reach)[dims]).tolist()),
                tuple(np.maximum(old.width, np.take(halo.widths, dims)).tolist()),
                tuple((old.load + served).tolist()),
                has_cells=halo.has_cells,
            )

    def site(self, key: tuple[Source, str, int, bool]) -> Site:
        moves = self._moves.get(key, {}).items()
        reaches = [reach_of(total / max(count, 1), *blocks) for blocks, (total, count) in moves]
        return replace(self.sites[key], displacement=round(float(np.mean(reaches or [0])), 1))


def profile_of(program: Program, args: Sequence[Any]) -> Profile:
    devices = program.devices.devices.ravel()
    tally = _Tally(next(i for i, device in enumerate(devices) if device.process_index == jax.process_index()))
    with program.context():
        args = program.placed(args)
        plain = program.sparing.lower(*args, *program.constants).compile()  # type: ignore[attr-defined]
    jax.block_until_ready(program(*args, executable=program.jitted((), functools.partial(_Counting, tally))))
    jax.effects_barrier()
    start = time.perf_counter()
    jax.block_until_ready(program(*args, executable=plain))
    return Profile(program.name, tuple(map(tally.site, sorted(tally.sites))), time.perf_counter() - start)
