"""Runs a row program as a loop of XLA's ops over tiles of rows: the reference, and the path for TPUs and ROCm.

Each value is a vector with an entry for each row of the tile, or a scalar.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, assert_never

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from autopm.backend.lowerings.arithmetic import applied
from autopm.runtime.combine import gather, scatter
from planner.kernel.program import (
    Apply,
    Column,
    Coordinate,
    Instruction,
    KernelProgram,
    Literal,
    Load,
    Paint,
    Store,
    index_type,
)
from planner.sharding.layout import ceil_div


@functools.partial(jax.jit, static_argnums=(0, 1))
def run(program: KernelProgram, tile: int, *arrays: Array) -> list[Array]:
    operands, grids = arrays[: len(program.operands)], list(arrays[len(program.operands) :])
    index, tiles = index_type(program.rows).type, ceil_div(program.rows, tile)

    def step(number: Array, state: tuple[list[Array], list[Array]]) -> tuple[list[Array], list[Array]]:
        # The last tile overlaps the one before it rather than run past the end.
        rows = _Tile(program, operands, lax.min(number * index(tile), index(program.rows - tile)), tile)
        fresh = rows.numbers >= number * index(tile) if program.rows % tile else None
        stored = [
            lax.dynamic_update_slice_in_dim(old, rows.stacked(store), rows.start, 1, allow_negative_indices=False)
            for old, store in zip(state[0], program.stores)
        ]
        return stored, [rows.painted(grid, paint, fresh) for grid, paint in zip(state[1], program.paints)]

    state = [lax.empty(buffer.shape, buffer.dtype) for buffer, _ in program.stores], grids
    stored, grids = (
        step(jnp.zeros((), index), state) if tiles == 1 else lax.fori_loop(index(0), index(tiles), step, state)
    )
    return [*stored, *grids]


class _Tile:
    def __init__(self, program: KernelProgram, operands: Sequence[Array], start: Array, size: int) -> None:
        self.program, self.operands, self.start, self.size = program, operands, start, size
        self.numbers = start + lax.iota(start.dtype, size)
        self.values: list[Any] = []
        for step in program.steps:
            self.values.append(self.evaluate(step))

    def evaluate(self, step: Instruction) -> Any:
        match step:
            case Literal():
                return step.value
            case Coordinate(dtype, stride, size):
                high = self.numbers if stride == 1 else lax.div(self.numbers, dtype.type(stride))
                return high if stride * size == self.program.rows else lax.rem(high, dtype.type(size))
            case Column(_, operand, before, after):
                at = (self.start.dtype.type(before), self.start, self.start.dtype.type(after))
                return lax.dynamic_slice(
                    self.operands[operand], at, (1, self.size, 1), allow_negative_indices=False
                ).ravel()
            case Load(_, operand, offset):
                if isinstance(known := self.program.steps[offset], Literal):
                    return self.operands[operand][np.clip(known.value, 0, len(self.operands[operand]) - 1)]
                return gather(self.operands[operand], jnp.asarray(self.values[offset]))
            case Apply(dtype, function, numbers, primitive):
                operands = [self.values[number] for number in numbers]
                if len(operands) > 2 and any(map(np.ndim, operands)):
                    operands = list(map(self.spread, operands))
                return applied(function, primitive, dtype, operands)
        assert_never(step)

    def spread(self, value: Any) -> Array:
        return value if np.ndim(value) else lax.broadcast(value, (self.size,))

    def stacked(self, store: Store) -> Array:
        # Fused into the stack, a vector would be worked out element by element, several times as slowly.
        vectors = [lax.optimization_barrier(self.spread(self.values[number])) for number in store.values]
        after = store.buffer.shape[2]
        return jnp.stack([jnp.stack(vectors[at : at + after], -1) for at in range(0, len(vectors), after)])

    def painted(self, grid: Array, paint: Paint, fresh: Array | None) -> Array:
        """One long scatter is several times as fast as one for each corner."""
        offsets, values = (
            [self.spread(self.values[number]) for number in own] for own in (paint.offsets, paint.values)
        )
        if fresh is not None:
            offsets = [lax.select(fresh, each, lax.full_like(each, -1)) for each in offsets]
        return scatter(grid, lax.concatenate(offsets, 0), lax.concatenate(values, 0), paint.how)
