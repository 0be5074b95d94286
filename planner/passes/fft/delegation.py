"""Hands three-dimensional FFTs to jaxDecomp.

They become global ops, which run outside `shard_map`: inside it jaxDecomp would transform each block by itself,
which is wrong. jaxDecomp has only complex FFTs. It takes a grid in pencils (x, y, -) to a spectrum whose
dimensions are in the order (1, 2, 0), and back.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from planner.ir import make, ops
from planner.ir.builder import Builder
from planner.ir.graph import Graph, Op
from planner.ir.tensor import Tensor, Type
from planner.passes.rewriting import Context, Delegate, graph_pass, rewritten
from planner.sharding.layout import Layout, Shape
from planner.sharding.mesh import ProcessMesh

SPECTRAL_ORDER, NATURAL_ORDER = (1, 2, 0), (2, 0, 1)
# Each member of a batch gets ops of its own, so a larger batch would make the graph too long.
MAX_BATCH = 9


@graph_pass
def delegate_ffts(graph: Graph, context: Context) -> Graph:
    """Under `fft="jaxdecomp"`, replace each three-dimensional FFT by jaxDecomp's complex one.

    Exact if the mesh has two axes that divide the grid. Any other FFT stays, with a note that says why.
    """
    if not (delegate := context.delegate):
        return graph

    def rule(builder: Builder, op: Op) -> Sequence[Tensor] | None:
        return [_delegate_batch(builder, op, context.mesh, delegate)] if isinstance(op, ops.Fft) else None

    return rewritten(graph, context, rule)


def _delegate_batch(builder: Builder, op: ops.Fft, mesh: ProcessMesh, delegate: Delegate) -> Tensor:
    (x,), shape = op.inputs, (op.output if op.transform == "irfft" else op.inputs[0]).shape
    space, others = sorted(op.axes), [dim for dim in range(x.ndim) if dim not in op.axes]
    batch, lengths = [shape[dim] for dim in others], tuple(shape[dim] for dim in space)
    if reason := delegate.obstacle or _unsupported_reason(mesh, lengths, math.prod(batch)):
        return builder.append(op.but(note=f"built-in: jaxDecomp {reason}"))[0]
    inverse = op.transform in ("ifft", "irfft")
    layouts = _layouts(mesh, lengths)
    complex_fft = ops.DelegatedFft(inverse, delegate.backend, (layouts[inverse], layouts[not inverse]))
    complex_fft = complex_fft.but(
        **builder.place._replace(name=str(complex_fft))._asdict(), note=f"jaxDecomp's {delegate.backend} back end"
    )
    stack = make.transpose(builder, x, [*others, *space])
    stack = make.reshape(builder, stack, (math.prod(batch), *stack.shape[-3:]))
    members = []
    for i in range(stack.shape[0]):
        grid = make.reshape(builder, make.sliced(builder, stack, 0, i, 1), stack.shape[1:])
        grid = _delegate_one(builder, op, complex_fft, grid, space.index(op.axes[-1]), shape[op.axes[-1]])
        members.append(make.reshape(builder, grid, (1, *grid.shape)))
    stack = make.reshape(builder, make.concatenate(builder, members, 0), (*batch, *members[0].shape[1:]))
    return make.transpose(builder, stack, np.argsort([*others, *space]).tolist())


def _unsupported_reason(mesh: ProcessMesh, shape: Shape, batch: int) -> str:
    """Why jaxDecomp cannot do this FFT, or the empty string if it can."""
    if len(shape) != 3:
        return f"is 3D, not {len(shape)}D"
    if mesh.ndim != 2 or mesh.size == 1:
        return "needs a 2D mesh, such as (4, 1)"
    if not 1 <= batch <= MAX_BATCH:
        return f"takes batches up to {MAX_BATCH}"
    if not all(layout.is_even for layout in _layouts(mesh, shape)):
        return "needs even blocks"
    return ""


def _layouts(mesh: ProcessMesh, shape: Shape) -> tuple[Layout, Layout]:
    """The layouts that jaxDecomp uses for a grid, and for its spectrum in jaxDecomp's order of dimensions."""
    spectral = [(), (0,), ()] if mesh.shape[1] == 1 else [(0,), (1,), ()]
    transposed = tuple(shape[dim] for dim in SPECTRAL_ORDER)
    return Layout.blocks(mesh, shape, [(0,), (1,), ()]), Layout.blocks(mesh, transposed, spectral)


def _delegate_one(
    builder: Builder, op: ops.Fft, complex_fft: ops.DelegatedFft, x: Tensor, halved: int, length: int
) -> Tensor:
    """The FFT of one grid, by a complex one. A real FFT has `length` real points along dimension `halved`."""
    result = Type(complex_fft.layouts[1].shape, np.result_type(x.dtype, np.complex64))
    if not complex_fft.inverse:
        (x,) = builder.add(complex_fft, [make.convert(builder, x, result.dtype)], [result])
        x = make.transpose(builder, x, NATURAL_ORDER)
        return make.sliced(builder, x, halved, 0, length // 2 + 1) if op.transform == "rfft" else x
    if op.transform == "irfft":
        # A mode and its missing mirror image add up to twice the real part of that mode's wave.
        mode = np.arange(x.shape[halved]).reshape([-1 if dim == halved else 1 for dim in range(3)])
        is_own_mirror = builder.constant((mode == 0) | (2 * mode == length))
        x = make.where(builder, is_own_mirror, x, make.apply(builder, "add", x, x))
        x = make.padded(builder, x, make.scalar(builder, 0, x.dtype), halved, 0, length)
    (x,) = builder.add(complex_fft, [make.transpose(builder, x, SPECTRAL_ORDER)], [result])
    if op.transform == "irfft":
        x = make.apply(builder, "real", x, dtype=op.output.dtype)
    return make.scaled(builder, x, 1 / x.size)
