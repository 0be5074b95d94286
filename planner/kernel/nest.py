"""The op that stands for the loops over each particle's neighbours."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from planner.ir.graph import Op
from planner.ir.tensor import Tensor
from planner.kernel.builder import Kernel
from planner.sharding.layout import Layout

# A device has room for at least this many blocks' worth of ghosts.
MIN_BLOCKS = 2
# If the rows' own arrays are far larger than the blocks, as a list of neighbours is, ghosts may take this many
# times the difference.
ROW_MEMORY = 2


@dataclass(frozen=True, eq=False, repr=False)
class LoopNest(Op):
    """`*row inputs, *tables, *grids -> *row outputs, *grids`: runs a kernel with inner loops once for each row.

    `fuse_loop_nests` forms it before layouts are chosen, so the solver never sees the `(N, K, 3)` tensors that it
    replaces. Its kernel is written for one device, and knows its arrays by their positions among the op's inputs
    and outputs.

    | Array | Shape | How the kernel reaches it |
    |---|---|---|
    | Row input | `(rows, width)` | By `Column`, or by `Load` at `row * width + k` from a flat buffer |
    | Row output | `(rows, width)` | As a store, or as an output at `row * width + k` |
    | Table | Any | By `Load`, at any row-major offset in the whole table |
    | Grid | Any | By `Update` of a paint that does not "set", at any row-major offset in the whole grid |

    `row` is the kernel's only `Coordinate`, and serves only in those offsets. A program that uses a row's number
    gets it from a row input. So the rows may be split between devices, and may be put in any order.

    Attributes:
        kernel: The kernel for all the rows. It has no guard.
        row_inputs: How many of the inputs are row inputs. There is at least one.
        grids: How many of the last inputs and outputs are grids.
        steps_per_row: An estimate of the instructions that a row runs.
        rows_are_edges: Whether a row is an entry of a list of edges, which no sort of the particles puts in order.
    """

    kernel: Kernel
    row_inputs: int
    grids: int
    steps_per_row: int
    rows_are_edges: bool = False
    kind = "loop_nest"
    can_split = True

    @property
    def rows(self) -> int:
        return self.inputs[0].shape[0]

    @property
    def tables(self) -> tuple[Tensor, ...]:
        return self.inputs[self.row_inputs : len(self.inputs) - self.grids]

    def ghost_blocks(self, split: Sequence[Tensor]) -> float:
        """How many times its own blocks of these tables and grids a device may hold as ghosts."""
        by_row = (*self.inputs[: self.row_inputs], *self.outputs[: len(self.outputs) - self.grids])
        ratio = sum(tensor.nbytes for tensor in by_row) / sum(tensor.nbytes for tensor in split)
        return max(MIN_BLOCKS, ROW_MEMORY * (ratio - 1))

    def how_painted(self, output: int) -> str:
        """How the rows' values are combined into the grid at this position of the outputs, such as "sum"."""
        return self.kernel.program.paints[self.kernel.paints.index(output % len(self.outputs))].how

    def type_faults(self) -> Iterator[str]:
        kernel, program = self.kernel, self.kernel.program
        first_grid = len(self.outputs) - self.grids
        by_row = (*self.inputs[: self.row_inputs], *self.outputs[:first_grid])
        if not self.row_inputs or any(x.ndim != 2 or x.shape[0] != program.rows for x in by_row):
            yield "a row input or output does not have the shape (rows, width)"
        positions = [set(kernel.stores), set(kernel.paints)]
        if positions != [set(range(first_grid)), set(range(first_grid, len(self.outputs)))]:
            yield "the kernel does not store each row output and paint each grid"
        if program.guard is not None or any(paint.how == "set" for paint in program.paints):
            yield "the kernel has a guard, or sets the cells of a grid, of which copies could not be combined"
        if any(self.inputs[i].type != self.outputs[i].type for i in range(-self.grids, 0)):
            yield "a grid changes its type"
        results = (*kernel.stores[: len(program.stores)], *kernel.paints, *kernel.stores[len(program.stores) :])
        sides = (self.inputs, kernel.operands, program.operands), (self.outputs, results, program.results)
        for tensors, names, buffers in sides:
            for name, buffer in zip(names, buffers):
                if isinstance(name, int) and (buffer.dtype, buffer.size) != (
                    tensors[name].dtype,
                    tensors[name].size,
                ):
                    yield f"the kernel takes {tensors[name]} for {buffer}"

    def flops(self, inputs: Sequence[Layout], outputs: Sequence[Layout]) -> float:
        return inputs[0].local_shape[0] * self.steps_per_row

    def __str__(self) -> str:
        return f"loop_nest[{self.rows} rows]"
