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
from autopm.backend.targets import loops
from autopm.runtime.combine import BINARY, gather, scatter
from planner.ir.ordering import operands_first
from planner.ir.tensor import category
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
    Update,
    Value,
    Variable,
    When,
    While,
    Write,
    index_type,
    operands_of,
)
from planner.sharding.layout import ceil_div

_PRODUCTS = ("mul", "div", "integer_pow", "square", "pow", "one_minus_square")


@dataclass(frozen=True)
class XlaTarget:
    """Runs `tile` rows at a time."""

    tile: int

    def run(self, program: KernelProgram, arrays: Sequence[Array]) -> list[Array]:
        return run(program, min(self.tile, program.rows), *arrays)


@functools.partial(jax.jit, static_argnums=(0, 1))
def run(program: KernelProgram, tile: int, *arrays: Array) -> list[Array]:
    operands = [array.reshape(buffer.shape) for array, buffer in zip(arrays, program.operands)]
    grids = [grid.ravel() for grid in arrays[len(operands) :]]
    index, tiles = index_type(program.rows).type, ceil_div(program.rows, tile)

    def step(number: Array, state: list[list[Array]]) -> list[list[Array]]:
        stored, grids, outputs = state
        # The last tile overlaps the one before it rather than run past the end.
        start = lax.min(number * index(tile), index(program.rows - tile))
        fresh = start + lax.iota(index, tile) >= number * index(tile) if program.rows % tile else None
        rows = _Tile(program, operands, {"paints": list(grids), "outputs": list(outputs)}, start, tile, fresh)
        stored = [rows.stored(old, store) for old, store in zip(stored, program.stores)]
        grids = [rows.painted(grid, paint) for grid, paint in zip(rows.memory["paints"], program.paints)]
        return [stored, grids, rows.memory["outputs"]]

    stored = [lax.empty(store.buffer.shape, store.buffer.dtype) for store in program.stores]
    kept = {result: operands[operand] for operand, result in program.aliases}
    outputs = [
        kept[result] if result in kept else lax.empty(buffer.shape, buffer.dtype)
        for result, buffer in enumerate(program.outputs, len(stored) + len(grids))
    ]
    state = [stored, grids, outputs]
    state = step(jnp.zeros((), index), state) if tiles == 1 else lax.fori_loop(index(0), index(tiles), step, state)
    return [array for group in state for array in group]


class _Tile:
    """The `size` rows from number `start` on. Those that are not `fresh` were in the previous tile too."""

    def __init__(
        self,
        program: KernelProgram,
        operands: Sequence[Array],
        results: dict[str, list[Array]],
        start: Array,
        size: int,
        fresh: Array | None,
    ) -> None:
        self.program, self.operands, self.start, self.size, self.fresh = program, operands, start, size, fresh
        self.numbers = start + lax.iota(start.dtype, size)
        self.values: dict[Value, Any] = {}
        scratch = [lax.empty((size * buffer.size,), buffer.dtype) for buffer in program.scratch]
        self.memory = results | {"scratch": scratch}
        # The rows that run statements and paint, unless all do.
        self.active = fresh
        if program.statements and program.guard is not None:
            self.active = self.vector(program.guard) if fresh is None else fresh & self.vector(program.guard)
        self.execute(program.statements, self.spread(np.True_) if self.active is None else self.active)

    def value(self, value: Value) -> Any:
        for each in operands_first([value], lambda each: operands_of(self.program.steps[each]), self.values):
            self.values[each] = self.evaluate(self.program.steps[each])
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
                result = applied(function, primitive, dtype, operands)
                if self.program.statements and function in _PRODUCTS and category(dtype) == "float":
                    # Kernels that recompute a value may compare their results, as in `x == x.min()`. So each must
                    # round alike, and this keeps XLA from fusing the product with a sum in only some of them.
                    return jnp.where(result == result, result, np.array(np.nan, dtype))
                return result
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
                    offsets = self.place(step.memory, self.vector(step.offset))
                    self.values[each.value] = gather(self.array(step.memory), offsets)
                case Write(memory, offset, value):
                    self.update(Update(memory, offset, value, "set"), active)
                case Update():
                    self.update(each, active)
                case When() | Loop() | While():
                    carried = [self.vector(carry.initial) for carry in each.carries]
                    if isinstance(each, When):
                        carried = self.iteration(each, carried, active & self.vector(each.condition), {})
                    elif isinstance(each, Loop):
                        carried = self.loop(each, carried, active)
                    else:
                        carried = self.repeat(each, carried, active)
                    self.values |= {carry.variable: last for carry, last in zip(each.carries, carried)}

    def array(self, memory: Memory) -> Array:
        return (self.operands if memory.space == "operands" else self.memory[memory.space])[memory.number]

    def place(self, memory: Memory, offsets: Array) -> Array:
        """Where these offsets are in an array. The rows' scratch memories are interleaved."""
        return offsets * self.size + lax.iota(offsets.dtype, self.size) if memory.space == "scratch" else offsets

    def update(self, update: Update, active: Array) -> None:
        memory, offsets, values, how = (
            update.memory,
            self.vector(update.offset),
            self.vector(update.value),
            update.how,
        )
        if memory.space == "scratch":
            active &= (offsets >= 0) & (offsets < self.program.buffer(memory).size)
        array, offsets = self.array(memory), jnp.where(active, self.place(memory, offsets), -1)
        if memory.space != "paints" and how != "set":  # XLA has no scatter for some ways to combine
            values, how = _combined(how, gather(array, offsets), values), "set"
        self.memory[memory.space][memory.number] = scatter(array, offsets, values, how)

    def loop(self, loop: Loop, carried: list[Array], active: Array) -> list[Array]:
        stop, trips = jnp.where(active, self.vector(loop.stop), 0), loops.fixed_trips(self.program, loop)
        number, (long, period) = stop.dtype.type, loops.long_sums(self.program, loop)
        sums = [loop.carries.index(carry) for carry in long]

        def step(counter: Array, state: Any) -> Any:
            self.memory, carried = state
            carried = self.iteration(loop, carried, counter < stop, {loop.counter: counter.astype(stop.dtype)})
            return self.memory, carried

        def block(count: Array, state: Any) -> Any:
            """Runs some iterations, and moves their subtotals to the totals, all but what rounding would lose."""
            first, (inner, totals) = count.astype(stop.dtype) * number(period), state
            memory, carried = lax.fori_loop(first, jnp.minimum(first + period, number(trips)), step, inner)
            new = [total + carried[i] for i, total in zip(sums, totals)]
            for i, before, after in zip(sums, totals, new):
                lost = carried[i] - (after - before)
                carried[i] = jnp.where(jnp.isfinite(lost), lost, 0)
            return (memory, carried), new

        if trips and sums:
            start = (self.memory, carried), [jnp.zeros_like(carried[i]) for i in sums]
            (self.memory, carried), totals = lax.fori_loop(
                number(0), number(ceil_div(trips, period)), block, start
            )
            for i, total in zip(sums, totals):
                carried[i] += total
        else:
            longest = stop.max() if trips is None else number(trips)
            self.memory, carried = lax.fori_loop(number(0), longest, step, (self.memory, carried))
        return carried

    def repeat(self, loop: While, carried: list[Array], active: Array) -> list[Array]:
        condition = [carry.variable for carry in loop.carries].index(loop.condition)

        def step(state: Any) -> Any:
            self.memory, carried = state
            carried = self.iteration(loop, carried, active & carried[condition], {})
            return self.memory, carried

        state = self.memory, carried
        self.memory, carried = lax.while_loop(lambda now: jnp.any(active & now[1][condition]), step, state)
        return carried

    def iteration(
        self, owner: Loop | When | While, carried: list[Array], active: Array, own: dict[Value, Any]
    ) -> list[Array]:
        def updated(carry: Carry, old: Array) -> Array:
            new = self.vector(carry.update)
            return lax.select(active, _combined(carry.how, old, new) if carry.how else new, old)

        outside = self.values
        self.values = outside | own | {carry.variable: old for carry, old in zip(owner.carries, carried)}
        self.execute(owner.body, active)
        carried = list(map(updated, owner.carries, carried))
        self.values = outside
        return carried

    def stored(self, old: Array, store: Store) -> Array:
        # If XLA fused a vector into the stack, it would compute it element by element, several times as slowly.
        vectors = [lax.optimization_barrier(self.vector(value)) for value in store.values]
        after = store.buffer.shape[2]
        new = jnp.stack([jnp.stack(vectors[at : at + after], -1) for at in range(0, len(vectors), after)])
        if self.fresh is not None and self.program.statements:
            kept = lax.dynamic_slice_in_dim(old, self.start, self.size, 1, allow_negative_indices=False)
            new = jnp.where(self.fresh[:, None], new, kept)
        return lax.dynamic_update_slice_in_dim(old, new, self.start, 1, allow_negative_indices=False)

    def painted(self, grid: Array, paint: Paint) -> Array:
        """One long scatter is several times as fast as one for each corner."""
        if not paint.offsets:
            return grid
        offsets, values = (list(map(self.vector, own)) for own in (paint.offsets, paint.values))
        if self.active is not None:
            offsets = [lax.select(self.active, each, lax.full_like(each, -1)) for each in offsets]
        return scatter(grid, lax.concatenate(offsets, 0), lax.concatenate(values, 0), paint.how)


def _combined(how: str, first: Array, second: Array) -> Array:
    """XLA neither adds nor multiplies booleans."""
    return BINARY[{"sum": "or", "prod": "and"}.get(how, how) if first.dtype == bool else how](first, second)
