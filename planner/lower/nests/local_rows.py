"""Rewrites the kernel of a loop nest, which is written for one device, for a device's share of the rows."""

from __future__ import annotations

from dataclasses import replace

from planner.kernel.builder import Kernel, KernelBuilder, Position
from planner.kernel.nest import LoopNest
from planner.kernel.program import (
    Apply,
    Buffer,
    Coordinate,
    Instruction,
    KernelProgram,
    Load,
    Value,
    index_type,
)
from planner.sharding.layout import Layout


def local_kernel(nest: LoopNest) -> Kernel:
    """The kernel for the rows of one device. It names each grid by its position among the inputs.

    Padding rows are guarded off, since they might loop for ever.
    """
    program, layout = nest.kernel.program, nest.inputs[0].layout
    rows = layout.local_shape[0]

    def local(buffer: Buffer) -> Buffer:
        if len(buffer.shape) == 1:
            return buffer._replace(shape=(buffer.size // nest.rows * rows,))
        return buffer._replace(shape=(buffer.shape[0], rows, buffer.shape[2]))

    operands = zip(nest.kernel.operands, program.operands)
    program = replace(
        program,
        rows=rows,
        operands=tuple(local(buffer) if name in range(nest.row_inputs) else buffer for name, buffer in operands),
        steps=tuple(replace(step, size=rows) if isinstance(step, Coordinate) else step for step in program.steps),
        stores=tuple(store._replace(buffer=local(store.buffer)) for store in program.stores),
        outputs=tuple(map(local, program.outputs)),
    )
    shift = len(nest.inputs) - len(nest.outputs)
    grids = tuple(name + shift for name in nest.kernel.paints if isinstance(name, int))
    kernel = nest.kernel._replace(program=program, paints=grids)
    return _without_padding(kernel, layout) if layout.is_padded(0) else kernel


def is_real_row(builder: KernelBuilder, layout: Layout) -> Value:
    """Whether the row is one of the array's own, and not padding. The rows are dimension 0 of the layout."""
    rows = stride = layout.local_shape[0]
    row, tests = builder.add(Coordinate(index_type(layout.shape[0]), 1, rows)), []
    for factor in layout.factors[0]:
        stride //= factor.block
        if factor.size % layout.mesh.parts(factor.axes):
            start = builder.by(
                "mul", builder.convert(builder.position(factor.axes), builder.dtype(row)), factor.block
            )
            digit = builder.apply("add", start, builder.digit(row, stride, factor.block, rows))
            tests.append(builder.by("lt", digit, factor.size))
    return builder.all_of(tests)


def _without_padding(kernel: Kernel, layout: Layout) -> Kernel:
    """Appends the test for padding to the kernel's program, as its guard."""
    program, builder = kernel.program, KernelBuilder()
    test = builder.kernel(program.rows, {}, {}, guard=is_real_row(builder, layout))
    assert test.program.guard is not None and all(isinstance(name, Position) for name in test.operands)
    steps = [*program.steps, *(_shifted(step, program) for step in test.program.steps)]
    guard = len(program.steps) + test.program.guard
    guarded = replace(program, operands=program.operands + test.program.operands, steps=tuple(steps), guard=guard)
    return kernel._replace(program=guarded, operands=kernel.operands + test.operands)


def _shifted(step: Instruction, before: KernelProgram) -> Instruction:
    """The step, renumbered to follow the steps and operands of another program."""
    if isinstance(step, Apply):
        return replace(step, operands=tuple(len(before.steps) + each for each in step.operands))
    if isinstance(step, Load):
        return replace(step, operand=len(before.operands) + step.operand, offset=len(before.steps) + step.offset)
    return step
