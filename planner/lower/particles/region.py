"""The op that stands for a loop over particles."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from planner.comm.halo import Halo
from planner.ir import ops
from planner.ir.graph import Op
from planner.ir.tensor import Tensor
from planner.kernel.launch import Launch
from planner.lower.particles.views import View, row_count
from planner.sharding.layout import ceil_div
from planner.sharding.mesh import Axes, ProcessMesh

# When XLA runs a region, it loops over tiles of at most this many rows. On a CPU a tile's vectors should stay in
# the cache; an accelerator needs enough rows to keep it busy.
CPU_TILE, ACCELERATOR_TILE = 4096, 2**21
# A tile's temporaries take about this many bytes for each row.
TILE_ROW_BYTES = 400
# There are at least this many tiles, so that those temporaries stay small beside the particles.
MIN_TILES = 16


@dataclass(frozen=True, eq=False, repr=False)
class Region(Launch):
    """Runs its body one row at a time, so that nothing as wide as the `(N, 8, 3)` corners of a paint is stored.

    Its outputs are those of its body. If it finds the strays for a route, their destinations follow as one more.

    Attributes:
        views: For each op of the body that works on rows, which of its dimensions number them.
        constants: The values of the inputs that are known while planning.
        is_native: Whether it runs as generated code. Otherwise XLA loops over tiles of rows.
        max_tile: The most rows that such a tile may have.
        merges_constants: Whether `jit` would turn `x * a * b` into `x * (a * b)`. The kernel must round alike.
        initial: For each result that is a painted grid, the input that holds its initial contents.
        overwrites: For each result that is written in place, the input whose buffer it takes.
    """

    views: Mapping[Op, View]
    constants: Mapping[Tensor, np.ndarray]
    is_native: bool
    max_tile: int
    merges_constants: bool
    initial: Mapping[Tensor, Tensor] = field(default_factory=dict)
    overwrites: Mapping[Tensor, Tensor] = field(default_factory=dict)
    kind = "region"

    @cached_property
    def producers(self) -> dict[Tensor, Op]:
        """The op of the body that computes each tensor."""
        return {op.output: op for op in self.bodies[0].ops}

    @property
    def results(self) -> tuple[Tensor, ...]:
        """The body's outputs, by which the kernels name what they store and paint."""
        return self.bodies[0].outputs

    @property
    def mesh(self) -> ProcessMesh:
        return self.results[0].layout.mesh

    @property
    def rows(self) -> int:
        """The number of rows on each device."""
        return row_count(self.views[self.producers[self.results[0]]])

    @property
    def tile(self) -> int:
        """The number of rows in a tile, if XLA runs the region."""
        return min(self.rows, self.max_tile, ceil_div(self.rows, MIN_TILES * 32) * 32)

    @property
    def xla_tile(self) -> int | None:
        """The same, or `None` if the region runs as generated code."""
        return None if self.is_native else self.tile

    @property
    def batch(self) -> int:
        """How many strays a device serves at once when they go index by index."""
        return min(self.rows, max(self.tile, 16 * self.mesh.size))

    @property
    def stored_ops(self) -> list[Op]:
        """The producers of the results that are not grids: each row stores its own part of those."""
        return [op for tensor in self.results if not isinstance(op := self.producers[tensor], ops.Put)]

    @cached_property
    def painted_grids(self) -> dict[Tensor, list[ops.Put]]:
        """For each result that is a grid, the puts that paint it, in order."""
        grids: dict[Tensor, list[ops.Put]] = {}
        for result in self.results:
            tensor = result
            while isinstance(put := self.producers.get(tensor), ops.Put):
                grids.setdefault(result, []).insert(0, put)
                tensor = put.inputs[0]
        return grids

    @property
    def in_place_results(self) -> list[Tensor]:
        in_place = {*self.painted_grids, *self.overwrites}
        return [output for output, result in zip(self.outputs, self.results) if result in in_place]

    @property
    def can_stray(self) -> bool:
        """Whether the region indexes a grid that a device's block and halo do not cover."""
        return any(halo_of(op).leaky_dims for op in self.bodies[0].ops if isinstance(op, ops.Indexing))

    def scratch_bytes(self) -> int:
        return 0 if self.is_native else self.tile * TILE_ROW_BYTES

    def __str__(self) -> str:
        return f"region[{self.implementation}]"


@dataclass(frozen=True, eq=False, repr=False)
class CountOnce(Op):
    """Keeps a grid on the first device along some mesh axes, and gives the others the identity of a reduction.

    Devices that each paint their own copy of a grid start from this, so that the grid's old contents count only
    once when the copies are combined.

    Attributes:
        axes: The mesh axes over which the copies will be combined.
        reduction: How they will be combined, such as "sum".
    """

    axes: Axes
    reduction: str
    kind = "count_once"
    is_auxiliary = is_fusible = works_in_place = True


def halo_of(op: ops.Indexing) -> Halo:
    """The halo around the op's grid. A grid without one gets a halo of width zero."""
    return op.halo or Halo.bare(op.inputs[0].layout)
