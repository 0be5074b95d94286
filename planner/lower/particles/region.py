"""The op that stands for a loop over particles."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from planner.comm.halo import Halo
from planner.ir import ops
from planner.ir.graph import Op
from planner.ir.tensor import Tensor
from planner.kernel.launch import Launch
from planner.lower.particles.views import View, row_count
from planner.sharding.layout import ceil_div
from planner.sharding.mesh import Axes, ProcessMesh

# Rows in a tile. On a CPU a tile's vectors stay in cache; an accelerator needs enough to fill it.
CPU_TILE, ACCELERATOR_TILE = 4096, 2**21
# A tile's temporaries take about so many bytes a row, so it is at most this share of the rows.
TILE_ROW_BYTES, MIN_TILES = 400, 16


@dataclass(frozen=True, eq=False, repr=False)
class Region(Launch):
    """Runs its body one row at a time, so that nothing as wide as `(N, 8, 3)` is stored.

    `views` says how the ops see their rows, and `constants` has the values of the inputs that are known.
    If it `is_native` it runs as generated kernels. Otherwise XLA loops over tiles of at most `max_tile` rows.
    It `merges_constants` if `jit` would turn `x * a * b` into `x * (a * b)`.

    If it `gives_destinations` for its strays, they are its last output. It `routes_dropped` indices of its puts
    like any others where that lets it share a route with a read.
    """

    views: Mapping[Op, View]
    constants: Mapping[Tensor, np.ndarray]
    is_native: bool
    max_tile: int
    merges_constants: bool
    initial: Mapping[Tensor, Tensor] = field(default_factory=dict)
    routes_dropped: bool = False
    kind = "region"

    @cached_property
    def producers(self) -> dict[Tensor, Op]:
        return {op.output: op for op in self.bodies[0].ops}

    @property
    def results(self) -> tuple[Tensor, ...]:
        """As its body and its kernels name them."""
        return self.bodies[0].outputs

    @property
    def mesh(self) -> ProcessMesh:
        return self.results[0].layout.mesh

    @property
    def rows(self) -> int:
        return row_count(self.views[self.producers[self.results[0]]])

    @property
    def tile(self) -> int:
        return min(self.rows, self.max_tile, ceil_div(self.rows, MIN_TILES * 32) * 32)

    @property
    def batch(self) -> int:
        """How many scattered rows a device serves at once."""
        return min(self.rows, max(self.tile, 16 * self.mesh.size))

    @property
    def sinks(self) -> list[Op]:
        """The producers of the results to which each row writes its own part."""
        return [
            self.producers[tensor] for tensor in self.results if not isinstance(self.producers[tensor], ops.Put)
        ]

    @cached_property
    def chains(self) -> dict[Tensor, list[ops.Put]]:
        """For each result that is a grid, the puts that follow each other into it."""
        chains: dict[Tensor, list[ops.Put]] = {}
        for result in self.results:
            tensor = result
            while isinstance(put := self.producers.get(tensor), ops.Put):
                chains.setdefault(result, []).insert(0, put)
                tensor = put.inputs[0]
        return chains

    @property
    def in_place_results(self) -> list[Tensor]:
        return [output for output, result in zip(self.outputs, self.results) if result in self.chains]

    @property
    def can_stray(self) -> bool:
        return any(halo_of(op).leaky_dims for op in self.bodies[0].ops if isinstance(op, ops.Indexing))

    def attribution(self, kind: str) -> dict[str, Any]:
        """The fields of an op of this kind that the planner adds on the region's behalf."""
        return {
            "name": kind,
            "implementation": kind,
            "source": self.source,
            "origin": self.origin,
            "chunk": self.chunk,
        }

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
    return op.halo or Halo.bare(op.inputs[0].layout)
