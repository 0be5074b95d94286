"""The XLA target: runs a kernel program as a loop of XLA's ops over tiles of rows.

It is the reference for the generated code, and what runs on TPUs and AMD GPUs. Each value is a vector with an
entry for each row of the tile, or a scalar.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, assert_never

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from autopm.backend.lowerings.arithmetic import applied
from autopm.runtime.combine import BINARY, gather, scatter
from planner.kernel.program import (
    Apply,
    Carry,
    Column,
    Coordinate,
    Fetch,
    Instruction,
    KernelProgram,
    Literal,
    Load,
    Loop,
    Memory,
    Paint,
    Read,
    Statement,
    Store,
    Value,
    Variable,
    When,
    Write,
    index_type,
    operands_of,
)
from planner.sharding.layout import ceil_div


@dataclass(frozen=True)
class XlaTarget:
    """Runs `tile` rows at a time."""

    tile: int

    def run(self, program: KernelProgram, arrays: Sequence[Array]) -> list[Array]:
        # Each row needs the scratch memory for itself.
        return run(program, 1 if program.outputs else self.tile, *arrays)


@functools.partial(jax.jit, static_argnums=(0, 1))
def run(program: KernelProgram, tile: int, *arrays: Array) -> list[Array]:
    operands = [array.reshape(buffer.shape) for array, buffer in zip(arrays, program.operands)]
    grids = [grid.ravel() for grid in arrays[len(operands) :]]
    index, tiles = index_type(program.rows).type, ceil_div(program.rows, tile)

    def step(number: Array, state: list[list[Array]]) -> list[list[Array]]:
        stored, grids, outputs = state
        # The last tile overlaps the one before it rather than run past the end.
        start = lax.min(number * index(tile), index(program.rows - tile))
        rows = _Tile(program, operands, outputs, start, tile)
        fresh = rows.numbers >= number * index(tile) if program.rows % tile else None
        stored = [
            lax.dynamic_update_slice_in_dim(old, rows.stacked(store), rows.start, 1, allow_negative_indices=False)
            for old, store in zip(stored, program.stores)
        ]
        grids = [rows.painted(grid, paint, fresh) for grid, paint in zip(grids, program.paints)]
        return [stored, grids, rows.memory["outputs"]]

    stored = [lax.empty(store.buffer.shape, store.buffer.dtype) for store in program.stores]
    state = [stored, grids, [lax.empty(buffer.shape, buffer.dtype) for buffer in program.outputs]]
    state = step(jnp.zeros((), index), state) if tiles == 1 else lax.fori_loop(index(0), index(tiles), step, state)
    return [array for group in state for array in group]


class _Tile:
    def __init__(
        self, program: KernelProgram, operands: Sequence[Array], outputs: Sequence[Array], start: Array, size: int
    ) -> None:
        self.program, self.operands, self.start, self.size = program, operands, start, size
        self.numbers = start + lax.iota(start.dtype, size)
        self.values: dict[Value, Any] = {}
        scratch = [lax.empty(buffer.shape, buffer.dtype) for buffer in program.scratch]
        self.memory = {"outputs": list(outputs), "scratch": scratch}
        self.execute(program.statements, self.spread(np.True_))

    def value(self, value: Value) -> Any:
        stack = [value]
        while stack:
            step = self.program.steps[stack[-1]]
            if stack[-1] in self.values:
                stack.pop()
            elif waiting := [each for each in operands_of(step) if each not in self.values]:
                stack += reversed(waiting)
            else:
                self.values[stack.pop()] = self.evaluate(step)
        return self.values[value]

    def evaluate(self, step: Instruction) -> Any:
        match step:
            case Literal():
                return step.value
            case Coordinate(dtype, stride, size):
                high = self.numbers if stride == 1 else lax.div(self.numbers, np.array(stride, self.numbers.dtype))
                digit = high if stride * size == self.program.rows else lax.rem(high, np.array(size, high.dtype))
                return digit.astype(dtype)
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
            case Variable() | Read():
                raise ValueError(f"%{step.number} is used outside the statement that defines it:\n{self.program}")
        assert_never(step)

    def spread(self, value: Any) -> Array:
        return value if np.ndim(value) else lax.broadcast(value, (self.size,))

    def vector(self, value: Value) -> Array:
        return self.spread(self.value(value))

    def execute(self, statements: Sequence[Statement], active: Array) -> None:
        """All rows run every statement, but only the `active` ones write or change their carries."""
        for each in statements:
            match each:
                case Fetch():
                    step = self.program.steps[each.value]
                    assert isinstance(step, Read)
                    self.values[each.value] = gather(self.array(step.memory), self.vector(step.offset))
                case Write(memory, offset, value):
                    offsets = jnp.where(active, self.vector(offset), -1)
                    written = scatter(self.array(memory), offsets, self.vector(value), "set")
                    self.memory[memory.space][memory.number] = written
                case When() | Loop():
                    carried = [self.vector(carry.initial) for carry in each.carries]
                    if isinstance(each, When):
                        carried = self.iteration(each, carried, active & self.vector(each.condition), {})
                    else:
                        carried = self.loop(each, carried, active)
                    self.values |= {carry.variable: last for carry, last in zip(each.carries, carried)}

    def array(self, memory: Memory) -> Array:
        return (self.operands if memory.space == "operands" else self.memory[memory.space])[memory.number]

    def loop(self, loop: Loop, carried: list[Array], active: Array) -> list[Array]:
        stop = jnp.where(active, self.vector(loop.stop), 0)

        def step(counter: Array, state: Any) -> Any:
            self.memory, carried = state
            carried = self.iteration(loop, carried, counter < stop, {loop.counter: counter})
            return self.memory, carried

        self.memory, carried = lax.fori_loop(stop.dtype.type(0), stop.max(), step, (self.memory, carried))
        return carried

    def iteration(
        self, owner: Loop | When, carried: list[Array], active: Array, own: dict[Value, Any]
    ) -> list[Array]:
        def updated(carry: Carry, old: Array) -> Array:
            new = self.vector(carry.update)
            return lax.select(active, BINARY[carry.how](old, new) if carry.how else new, old)

        outside = self.values
        self.values = outside | own | {carry.variable: old for carry, old in zip(owner.carries, carried)}
        self.execute(owner.body, active)
        carried = list(map(updated, owner.carries, carried))
        self.values = outside
        return carried

    def stacked(self, store: Store) -> Array:
        # If XLA fused a vector into the stack, it would compute it element by element, several times as slowly.
        vectors = [lax.optimization_barrier(self.vector(value)) for value in store.values]
        after = store.buffer.shape[2]
        return jnp.stack([jnp.stack(vectors[at : at + after], -1) for at in range(0, len(vectors), after)])

    def painted(self, grid: Array, paint: Paint, fresh: Array | None) -> Array:
        """One long scatter is several times as fast as one for each corner."""
        offsets, values = (list(map(self.vector, own)) for own in (paint.offsets, paint.values))
        if fresh is not None:
            offsets = [lax.select(fresh, each, lax.full_like(each, -1)) for each in offsets]
        return scatter(grid, lax.concatenate(offsets, 0), lax.concatenate(values, 0), paint.how)
