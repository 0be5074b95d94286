"""The halos of a user's operator: filled around its operands, folded from around its results."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from autopm.runtime import movement
from autopm.runtime.blocks import is_key, masked, on_bits
from planner.comm.movement import Schedule, halo_schedule, slab_size
from planner.comm.traffic import Traffic
from planner.sharding.layout import Layout, Shape


@dataclass(frozen=True)
class OperatorHalo:
    """So many cells on both sides of each dimension of one array, whether that is split or not."""

    widths: tuple[int, ...]
    periodic: bool
    itemsize: int

    def around(self, shape: Shape) -> Shape:
        return tuple(size + 2 * width for size, width in zip(shape, self.widths))

    def schedules(self, layout: Layout) -> list[tuple[int, Schedule]]:
        parts = (layout.mesh.parts(layout.axes_of(dim)) for dim in range(len(layout.shape)))
        return [
            (dim, halo_schedule(size, count, width, width, self.periodic))
            for dim, (size, count, width) in enumerate(zip(layout.shape, parts, self.widths))
            if width
        ]

    def fill(self, block: Array, layout: Layout) -> Array:
        """Padding that the halo does not cover becomes zero."""

        def widen(data: Array) -> Array:
            for dim, schedule in self.schedules(layout):
                zero = jnp.zeros((), data.dtype)
                data = movement.move([data], zero, dim, schedule, layout.mesh, layout.axes_of(dim))
            return data

        return on_bits(widen, [block if is_key(block.dtype) else masked(jnp.asarray(block), layout, None, 0)])

    def fold(self, wide: Array, layout: Layout) -> Array:
        how = "or" if wide.dtype == bool else "sum"
        for dim, schedule in reversed(self.schedules(layout)):
            wide = movement.fold(wide, how, dim, schedule, layout.mesh, layout.axes_of(dim))
        return wide

    def traffic(self, layout: Layout) -> Iterator[Traffic]:
        shape = list(layout.local_shape)
        for dim, schedule in self.schedules(layout):
            yield from schedule.traffic(layout, dim, slab_size(shape, dim) * self.itemsize)
            shape[dim] = schedule.length


@dataclass(frozen=True)
class OperatorHalos:
    """The exchange of an operator."""

    operands: tuple[OperatorHalo, ...]
    results: tuple[OperatorHalo, ...]

    def traffic(self, inputs: Sequence[Layout], outputs: Sequence[Layout], itemsize: int) -> list[Traffic]:
        pairs = (*zip(self.operands, inputs), *zip(self.results, outputs))
        return [each for halo, layout in pairs for each in halo.traffic(layout)]
