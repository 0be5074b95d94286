"""Writes the kernel program of a loop nest. A row of the program is one tile:

    for each step along the streamed axis:
        copy the next plane of each input, with its margins, into a ring buffer
        for each sweep, in order:
            for each line of its next plane:
                parallel for each cell of the line:
                    read neighbours from ring buffers; write to its own ring buffer, and to the outputs

The copies deal with periodic boundaries and halo strips, so the sweeps read with unit stride and test nothing.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from planner.ir import ops
from planner.ir.ordering import operands_first
from planner.ir.tensor import Tensor
from planner.kernel.builder import Kernel, KernelBuilder
from planner.kernel.program import Buffer, Coordinate, Memory, Value, flat, index_type
from planner.lower.stencils.halos import Box
from planner.lower.stencils.indices import Condition, Index, spatial_dims
from planner.lower.stencils.nest import VECTOR, Input, Nest
from planner.lower.stencils.sweeps import Field, Sweep
from planner.lower.stencils.terms import Access, Call, Choice, Count, Number, Term, subterms
from planner.passes.rewriting import Context
from planner.sharding.layout import Shape, ceil_div
from planner.sharding.reductions import identity

# For each axis of a sweep or input, how far a cell is from the first one that the tile needs.
Cell = dict[int, Value]


def _total_dtype(op: ops.Reduce) -> np.dtype:
    """The lines of a tile are added one after another, which would lose digits in single precision."""
    return np.dtype(np.float64) if op.output.dtype == np.float32 else op.output.dtype


class NestWriter:
    """Builds the kernel of one nest.

    Args:
        nest: The sweeps and their geometry.
        boxes: Where the cells of each input are.
        constants: The values of the tensors that are known while planning.
        context: The mesh, and how XLA would round.
    """

    def __init__(
        self,
        nest: Nest,
        boxes: Mapping[Input, Sequence[Box]],
        constants: Mapping[Tensor, np.ndarray],
        context: Context,
    ) -> None:
        self.nest, self.boxes, self.constants = nest, boxes, constants
        self.mesh = context.mesh
        self.builder, self.tile = KernelBuilder(context.merges_constants), nest.tile
        tensors = [*nest.outputs, *(box.tensor for own in boxes.values() for box in own)]
        sizes = (max(tensor.layout.local_size, *tensor.shape) for tensor in tensors)
        self.index = index_type(4 * max(*sizes, *(size for sweep in nest.sweeps for size in sweep.grid.shape)))
        self.unsigned = np.dtype(f"u{self.index.itemsize}")
        self.counts = nest.tile_counts
        # The tile's first unit within the device's share.
        self.origins = [
            self.builder.by(
                "mul", self.builder.add(Coordinate(self.index, math.prod(self.counts[axis + 1 :]), count)), tile
            )
            for axis, (count, tile) in enumerate(zip(self.counts, self.tile))
        ]
        self.planes = {source: nest.plane_shape(source, self.tile) for source in nest.extents}
        # The last vector of a line may read past the line's end, though nothing uses what it computes there.
        spare = 2 * VECTOR * max(ratio for extent in nest.extents.values() for ratio in extent.ratio.values())
        self.rings = {
            (source, own): self.builder.scratch(
                Buffer(own.tensor.dtype, (count * math.prod(self.planes[source].values()) + spare,))
            )
            for (source, own), count in nest.rings.items()
        }
        self.outputs = {tensor: self.builder.output(tensor, flat(tensor)) for tensor in nest.outputs}

        self.totals = {
            op: self.builder.scratch(Buffer(_total_dtype(op), (1,)))
            for sweep in nest.sweeps
            for op in sweep.totals
        }

    def kernel(self) -> Kernel:
        """It returns the nest's outputs and then, for each of its totals, a vector with each tile's share."""
        builder, zero, tiles = self.builder, self._number(0), math.prod(self.counts)
        for op, memory in self.totals.items():
            builder.write(memory, zero, builder.literal(identity(op.how, op.output.dtype), _total_dtype(op)))
        self._tile()
        for op, memory in self.totals.items():
            shares = builder.output(op.output, Buffer(op.output.dtype, (tiles,)))
            total = builder.convert(builder.read(memory, zero), op.output.dtype)
            builder.write(shares, builder.add(Coordinate(self.index, 1, tiles)), total)
        return builder.kernel(tiles, {}, {})

    def _tile(self) -> None:
        nest, builder, axis = self.nest, self.builder, self.nest.streamed
        sources: list[Sweep | Input] = [*nest.inputs, *nest.sweeps]
        streamed = {source: extent for source in sources if axis in (extent := nest.extents[source]).ratio}
        for source in sources:
            if source not in streamed:
                self._plane(source, {})
        if axis is not None:
            # The nest starts this many steps early, to fill the ring buffers.
            early = max(ceil_div(extent.margins(axis), extent.ratio[axis]) for extent in streamed.values())
            with builder.loop(self._number(early + self.tile[axis])) as step:
                for source, extent in streamed.items():
                    ratio = extent.ratio[axis]
                    with self._loop(ratio) as part:
                        plane = builder.apply("add", builder.by("mul", step, ratio), part)
                        plane = builder.by("add", plane, extent.margins(axis) - early * ratio)
                        with builder.when(builder.by("ge", plane, 0)):
                            self._plane(source, {axis: plane})

    def _number(self, value: int) -> Value:
        return self.builder.literal(value, self.index)

    @contextlib.contextmanager
    def _loop(self, count: int, is_parallel: bool = False) -> Iterator[Value]:
        if count == 1:
            yield self._number(0)
        else:
            with self.builder.loop(self._number(count), is_parallel) as counter:
                yield counter

    def _plane(self, source: Sweep | Input, cell: Cell) -> None:
        line, shape = self.nest.rank - 1, self.planes[source]
        with contextlib.ExitStack() as loops:
            cell = cell | {axis: loops.enter_context(self._loop(n)) for axis, n in shape.items() if axis != line}
            if isinstance(source, Input):
                for box in self.boxes[source]:
                    self._copy_line(source, box, cell)
            else:
                self._compute_line(source, cell)

    @contextlib.contextmanager
    def _line(self, source: Sweep | Input, cell: Cell) -> Iterator[Cell]:
        line = self.nest.rank - 1
        with self._loop(self.planes[source].get(line, 1), is_parallel=True) as counter:
            yield cell | ({line: counter} if line in self.planes[source] else {})

    def _in_share(self, source: Sweep | Input, cell: Cell, axis: int, shift: int = 0) -> Value:
        """The cell's coordinate, counted from the first cell of the device's share, plus `shift`."""
        builder, extent = self.builder, self.nest.extents[source]
        first = builder.by(
            "add", builder.by("mul", self.origins[axis], extent.ratio[axis]), extent.low[axis] + shift
        )
        return builder.apply("add", first, cell[axis])

    def _in_grid(self, source: Sweep | Input, cell: Cell, axis: int, shift: int = 0) -> Value:
        """The cell's coordinate in the whole grid, plus `shift`. It is not yet wrapped around."""
        builder, nest = self.builder, self.nest
        device = builder.convert(builder.position(nest.mesh_axes[axis]), self.index)
        first = builder.by("mul", device, nest.extents[source].ratio[axis] * nest.units[axis])
        return builder.apply("add", first, self._in_share(source, cell, axis, shift))

    def _is_below(self, value: Value, stop: int) -> Value:
        """`0 <= value < stop`."""
        return self.builder.by("lt", self.builder.convert(value, self.unsigned), stop)

    def _unsigned(self, function: str, value: Value, constant: int) -> Value:
        """Division and remainder take fewer instructions if the value is known not to be negative."""
        builder = self.builder
        return builder.convert(builder.by(function, builder.convert(value, self.unsigned), constant), self.index)

    def _wrapped(self, value: Value, size: int, lowest: int) -> Value:
        """`value % size`, for a value that is at least `lowest`."""
        return self._unsigned("rem", self.builder.by("add", value, size * max(ceil_div(-lowest, size), 0)), size)

    def _offset(self, indices: Sequence[Value], shape: Sequence[int]) -> Value:
        builder = self.builder
        terms = (builder.by("mul", index, math.prod(shape[dim + 1 :])) for dim, index in enumerate(indices))
        return functools.reduce(functools.partial(builder.apply, "add"), terms, self._number(0))

    def _ring_offset(self, source: Sweep | Input, own: Field, cell: Cell) -> Value:
        planes, shape = self.nest.rings[source, own], self.planes[source]
        slot = self._number(0)
        if self.nest.streamed in cell and planes > 1:
            slot = self._unsigned("rem", cell[self.nest.streamed], planes)
        return self._offset([slot, *(cell[axis] for axis in shape)], [planes, *shape.values()])

    def _copy_line(self, source: Input, box: Box, cell: Cell) -> None:
        """Copies the part of one line of an input that this box holds."""
        builder, nest, line = self.builder, self.nest, self.nest.rank - 1
        extent, shape, dims = nest.extents[source], box.tensor.layout.local_shape, dict(source.dims)
        indices, inside = {}, []
        for axis in cell:
            if (dim := dims[axis]) in box.starts:
                indices[dim] = self._in_share(source, cell, axis, -box.starts[dim])
                inside.append(self._is_below(indices[dim], shape[dim]))
            else:
                indices[dim] = self._wrapped(self._in_grid(source, cell, axis), shape[dim], extent.low[axis])

        def copy(cell: Cell, indices: dict[int, Value]) -> None:
            memory = builder.operand(box.tensor, flat(box.tensor))
            for (owner, own), ring in self.rings.items():
                if owner == source:
                    at = [indices[dim] if i is None else self._number(i) for dim, i in enumerate(own.component)]
                    offset = self._offset(at, shape)
                    builder.write(ring, self._ring_offset(source, own, cell), builder.read(memory, offset))
                    self._prefetch_next_plane(memory, offset, shape, dims)

        with builder.when(builder.all_of(inside)), self._line(source, cell) as cell:
            if line not in dims:
                copy(cell, indices)
                return
            dim, starts = dims[line], [box.starts.get(dims[line], 0)]
            if dim not in box.starts and line in extent.periodic:
                parts = self.mesh.parts(nest.mesh_axes[line])
                last = parts * extent.ratio[line] * nest.units[line] + extent.high[line] - 1
                starts = [
                    lap * shape[dim] for lap in range(extent.low[line] // shape[dim], last // shape[dim] + 1)
                ]
            for start in starts:
                index = (self._in_share if dim in box.starts else self._in_grid)(source, cell, line, -start)
                with builder.when(self._is_below(index, shape[dim])):
                    copy(cell, indices | {dim: index})

    def _prefetch_next_plane(self, memory: Memory, offset: Value, shape: Shape, dims: Mapping[int, int]) -> None:
        """A tile's part of a plane is too short for the CPU to foresee the next one."""
        if (axis := self.nest.streamed) is not None and axis in dims:
            self.builder.prefetch(memory, self.builder.by("add", offset, math.prod(shape[dims[axis] + 1 :])))

    def _compute_line(self, sweep: Sweep, line: Cell) -> None:
        builder, values, totals = self.builder, dict[Term, Value](), {}
        with self._line(sweep, line) as cell:
            is_own = self._is_own(sweep, cell)
            for own, term in sweep.terms.items():
                if (sweep, own) in self.rings:
                    value = self._value(sweep, cell, term, values)
                    builder.write(self.rings[sweep, own], self._ring_offset(sweep, own, cell), value)
                if own.tensor in self.outputs:
                    value, coordinates = self._value(sweep, cell, term, values), iter(range(self.nest.rank))
                    at = [
                        self._in_share(sweep, cell, next(coordinates)) if i is None else self._number(i)
                        for i in own.component
                    ]
                    memory, shape = self.outputs[own.tensor], own.tensor.layout.local_shape
                    with builder.when(is_own):
                        builder.write(memory, offset := self._offset(at, shape), value)
                        self._prefetch_next_plane(
                            memory, offset, shape, dict(enumerate(spatial_dims(own.tensor.shape)))
                        )
            for op, term in sweep.totals.items():
                nothing = builder.literal(identity(op.how, op.output.dtype), op.output.dtype)
                counts = builder.all_of([is_own, self._is_real(sweep, cell)])
                totals[op] = builder.reduce(
                    op.how, nothing, builder.where(counts, self._value(sweep, cell, term, values), nothing)
                )
        for op, total in totals.items():
            before = builder.read(self.totals[op], self._number(0))
            after = builder.apply(ops.COMBINERS[op.how], before, builder.convert(total, _total_dtype(op)))
            builder.write(self.totals[op], self._number(0), after)

    def _is_own(self, sweep: Sweep, cell: Cell) -> Value:
        """Whether the cell belongs to the tile itself: not to its margins, nor to what is past the block's end."""
        builder, extent, tests = self.builder, self.nest.extents[sweep], []
        for axis, block in enumerate(sweep.grid.block):
            length = extent.ratio[axis] * self.tile[axis]
            if extent.low[axis] or self.planes[sweep].get(axis, extent.length(axis, self.tile[axis])) > length:
                tests.append(self._is_below(builder.by("add", cell[axis], extent.low[axis]), length))
            if length * self.counts[axis] > block:
                tests.append(self._is_below(self._in_share(sweep, cell, axis), block))
        return builder.all_of(tests)

    def _is_real(self, sweep: Sweep, cell: Cell) -> Value:
        """Whether a cell of the device's block is a cell of the grid, and not padding."""
        padded = (
            axis
            for axis, (size, axes, block) in enumerate(zip(*sweep.grid))
            if axes and size != block * self.mesh.parts(axes)
        )
        return self.builder.all_of(
            self._is_below(self._in_grid(sweep, cell, axis), sweep.grid.shape[axis]) for axis in padded
        )

    def _value(self, sweep: Sweep, cell: Cell, root: Term, values: dict[Term, Value]) -> Value:
        """Adds the instructions for a term."""

        def parts(term: Term) -> tuple[Term, ...]:
            return (sweep.inlined[term],) if isinstance(term, Access) and term in sweep.inlined else subterms(term)

        for term in operands_first([root], parts, values):
            values[term] = self._evaluate(sweep, cell, term, [values[part] for part in parts(term)], values)
        return values[root]

    def _evaluate(
        self, sweep: Sweep, cell: Cell, term: Term, parts: Sequence[Value], values: dict[Term, Value]
    ) -> Value:
        builder = self.builder
        match term:
            case Call():
                return builder.apply(term.function, *parts, dtype=term.dtype, primitive=term.primitive)
            case Number():
                return builder.literal(term.value, term.dtype)
            case Count():
                return builder.convert(self._index_value(sweep, cell, term.index, term.size), term.dtype)
            case Choice():
                holds = builder.any_of(self._holds(sweep, cell, each) for each in term.conditions)
                return parts[0] if parts[0] == parts[1] else builder.where(holds, *parts)
        if parts:
            return parts[0]
        if term not in self.nest.reads[sweep]:
            return self._scalar(term)
        # Accesses that differ only in where they are used read the same memory.
        same = Access(
            term.tensor,
            tuple(at._replace(start=0, stop=0) if isinstance(at, Index) else at for at in term.element),
        )
        if same not in values:
            values[same] = self._neighbour(sweep, cell, term)
        return values[same]

    def _scalar(self, access: Access) -> Value:
        """An element that is the same for all cells."""
        tensor, builder, at = access.tensor, self.builder, tuple(i or 0 for i in Field.of(access).component)
        if tensor in self.constants:
            return builder.literal(self.constants[tensor][at], tensor.dtype)
        return builder.load(
            tensor, flat(tensor), self._offset(list(map(self._number, at)), tensor.layout.local_shape)
        )

    def _neighbour(self, sweep: Sweep, cell: Cell, access: Access) -> Value:
        builder, (source, own, indices) = self.builder, self.nest.reads[sweep][access]
        ours, theirs, there = self.nest.extents[sweep], self.nest.extents[source], {}
        for axis, scale, offset, divisor in (index.formula for index in indices):
            shift = scale * ours.low[axis] + offset - divisor * theirs.low[axis]
            there[axis] = builder.by(
                "div", builder.by("add", builder.by("mul", cell[axis], scale), shift), divisor
            )
        return builder.read(self.rings[source, own], self._ring_offset(source, own, there))

    def _coordinate(self, sweep: Sweep, cell: Cell, axis: int) -> Value:
        """The coordinate of the cell in the whole grid that this cell is, or is a periodic copy of."""
        value, extent = self._in_grid(sweep, cell, axis), self.nest.extents[sweep]
        return self._wrapped(value, sweep.grid.shape[axis], extent.low[axis]) if axis in extent.periodic else value

    def _index_value(self, sweep: Sweep, cell: Cell, index: Index, size: int) -> Value:
        """The value of an index into a dimension of this size, at those cells where it is used."""
        builder, period = self.builder, size * index.divisor
        value = builder.by("mul", self._coordinate(sweep, cell, index.axis), index.scale)
        if not index.wraps(size):
            return self._unsigned("div", builder.by("add", value, index.offset), index.divisor)
        return self._unsigned(
            "rem", self._unsigned("div", builder.by("add", value, index.offset % period), index.divisor), size
        )

    def _holds(self, sweep: Sweep, cell: Cell, condition: Condition) -> Value:
        builder, (axis, start, stop, multiple, modulus) = self.builder, condition
        tests = []
        if (start, stop) != (0, sweep.grid.shape[axis]):
            tests.append(
                self._is_below(builder.by("add", self._coordinate(sweep, cell, axis), -start), stop - start)
            )
        if multiple is not None:
            tests.append(builder.by("eq", self._index_value(sweep, cell, multiple, modulus), 0))
        return builder.all_of(tests)
