"""Launches the kernels that the planner has built."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from jax import Array

from autopm import compat
from autopm.backend.registry import Scope, lowering
from autopm.backend.targets import selection
from autopm.backend.targets.cpu import CpuTarget
from autopm.backend.targets.xla import XlaTarget
from autopm.runtime.blocks import position
from autopm.runtime.indexing import counted_once
from autopm.settings import Settings
from planner.ir.tensor import Tensor
from planner.kernel.builder import Kernel, Position, Table
from planner.kernel.launch import Launch
from planner.kernel.program import Buffer, KernelProgram, index_type
from planner.lower.particles.region import CountOnce, Region

# Arrays, by the names that kernels know them by.
Arrays = dict[Hashable, Array]


@lowering(CountOnce)
def count_once(op: CountOnce, grid: Array) -> Array:
    return counted_once(grid, op.output.layout.awaiting(op.reduction, op.axes))


@lowering(Region, with_scope=True)
def region(scope: Scope, op: Region, *blocks: Array) -> list[Array]:
    return launch(scope, op, *blocks, tile=op.xla_tile, initial=op.initial)


@lowering(Launch, with_scope=True)
def launch(
    scope: Scope,
    op: Launch,
    *blocks: Array,
    tile: int | None = None,
    initial: Mapping[Tensor, Tensor] | None = None,
) -> list[Array]:
    """Runs the op's kernel on this device's blocks of its inputs, and returns the blocks of its outputs.

    `initial` says which input each painted grid starts from. The outputs are those of the op's body, and then
    whatever else the kernel stores.
    """
    assert op.kernel is not None
    arrays: Arrays = dict(zip(op.inputs, blocks))
    arrays |= {grid: arrays[start] for grid, start in (initial or {}).items()}
    results = run_kernel(op.kernel, arrays, scope.settings, tile)
    named = op.bodies[0].outputs
    names = (*named, *(name for name in op.kernel.stores if name not in named))
    return [
        results[name].reshape(tensor.layout.local_shape) for name, tensor in zip(names, op.outputs, strict=True)
    ]


def run_kernel(kernel: Kernel, arrays: Arrays, settings: Settings, tile: int | None = None) -> Arrays:
    """Returns what the kernel stores and paints, by name.

    It runs as generated code, or, if a `tile` is given, as an XLA loop over that many rows at a time.
    """
    program = kernel.program
    if not program.results:
        return {}

    def operand(name: Hashable) -> Any:
        if isinstance(name, Position) and name not in arrays:
            return position(settings.mesh, name.axes)
        return np.frombuffer(name.bits, name.dtype) if isinstance(name, Table) else arrays[name]

    with compat.keeping(types_used(program)):
        given = [operand(name) for name in (*kernel.operands, *kernel.paints)]
        # XLA would copy a reshaped array that is updated in place, so those keep their shapes. The others take the
        # program's, as they do for the strays' kernels, or XLA would compute a grid once for each shape.
        # A complex array that stands in for a real one with the same bytes (see `half_length.py`) stays as it is.
        for number, buffer in enumerate(program.operands):
            if number not in program.in_place and given[number].dtype == buffer.dtype:
                given[number] = given[number].reshape(buffer.shape)
        target = selection.target_for(settings) if tile is None else XlaTarget(tile)
        assert target, "A plan has generated kernels only if there is a target for them."
        results = target.run(program, given)
    stored, outputs = kernel.stores[: len(program.stores)], kernel.stores[len(program.stores) :]
    return dict(zip((*stored, *kernel.paints, *outputs), results, strict=True))


def uninitialised(buffers: Sequence[Buffer], after: Sequence[Array], settings: Settings) -> list[Array] | None:
    """Returns buffers with undefined contents, which are allocated only `after` some arrays have been computed.

    XLA can allocate only by filling, which an empty kernel saves. Returns `None` unless CPU kernels can be used.
    """
    if settings.platform != "cpu" or settings.kernels == "xla" or CpuTarget().obstacle(None):
        return None
    # The kernel reads no operand, so their types do not matter, and equal results share one kernel.
    unread = (Buffer(np.dtype(np.uint8), ()),) * len(after)
    return CpuTarget().run(KernelProgram(1, unread, (), (), (), outputs=tuple(buffers)), after)


def types_used(program: KernelProgram) -> list[Any]:
    """The types of the program's values and buffers, and the integer type that can index its largest buffer."""
    buffers = (*program.operands, *program.results)
    largest = max([program.rows, *(buffer.size for buffer in buffers)])
    return [index_type(largest), *(buffer.dtype for buffer in buffers), *(step.dtype for step in program.steps)]
