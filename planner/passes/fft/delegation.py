"""Three-dimensional FFTs through jaxDecomp, as global ops: inside `shard_map` they would be local, and wrong.

jaxDecomp has only complex transforms. It takes pencils (x, y, -) to a spectrum whose dimensions are
in the order (1, 2, 0), and back.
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
# The members of a batch are transformed one after another, each by ops of its own.
MAX_BATCH = 9


@graph_pass
def delegate_transforms(graph: Graph, context: Context) -> Graph:
    """Under `fft="jaxdecomp"`, a three-dimensional transform becomes jaxDecomp's complex one.

    Exact if the mesh has two axes that divide the grid. Any other transform stays, with a note that says why.
    """
    if not (delegate := context.delegate):
        return graph

    def rule(builder: Builder, op: Op) -> Sequence[Tensor] | None:
        return [_delegated(builder, op, context.mesh, delegate)] if isinstance(op, ops.Fft) else None

    return rewritten(graph, context, rule)


def _delegated(builder: Builder, op: ops.Fft, mesh: ProcessMesh, delegate: Delegate) -> Tensor:
    (x,), shape = op.inputs, (op.output if op.transform == "irfft" else op.inputs[0]).shape
    space, others = sorted(op.axes), [dim for dim in range(x.ndim) if dim not in op.axes]
    batch, lengths = [shape[dim] for dim in others], tuple(shape[dim] for dim in space)
    if reason := delegate.obstacle or _obstacle(mesh, lengths, math.prod(batch)):
        return builder.append(op.but(note=f"built-in: jaxDecomp {reason}"))[0]
    inverse = op.transform in ("ifft", "irfft")
    layouts = _layouts(mesh, lengths)
    whole = ops.DelegatedFft(inverse, delegate.backend, (layouts[inverse], layouts[not inverse]))
    whole = whole.but(
        **builder.place._replace(name=str(whole))._asdict(), note=f"jaxDecomp's {delegate.backend} back end"
    )
    stack = make.transpose(builder, x, [*others, *space])
    stack = make.reshape(builder, stack, (math.prod(batch), *stack.shape[-3:]))
    members = []
    for i in range(stack.shape[0]):
        grid = make.reshape(builder, make.sliced(builder, stack, 0, i, 1), stack.shape[1:])
        grid = _transformed(builder, op, whole, grid, space.index(op.axes[-1]), shape[op.axes[-1]])
        members.append(make.reshape(builder, grid, (1, *grid.shape)))
    stack = make.reshape(builder, make.concatenate(builder, members, 0), (*batch, *members[0].shape[1:]))
    return make.transpose(builder, stack, np.argsort([*others, *space]).tolist())


def _obstacle(mesh: ProcessMesh, shape: Shape, batch: int) -> str:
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
    """Of a grid, and of its spectrum in jaxDecomp's order."""
    spectral = [(), (0,), ()] if mesh.shape[1] == 1 else [(0,), (1,), ()]
    transposed = tuple(shape[dim] for dim in SPECTRAL_ORDER)
    return Layout.blocks(mesh, shape, [(0,), (1,), ()]), Layout.blocks(mesh, transposed, spectral)


def _transformed(
    builder: Builder, op: ops.Fft, whole: ops.DelegatedFft, x: Tensor, halved: int, length: int
) -> Tensor:
    """A real transform has `length` points along dimension `halved`."""
    result = Type(whole.layouts[1].shape, np.result_type(x.dtype, np.complex64))
    if not whole.inverse:
        (x,) = builder.add(whole, [make.convert(builder, x, result.dtype)], [result])
        x = make.transpose(builder, x, NATURAL_ORDER)
        return make.sliced(builder, x, halved, 0, length // 2 + 1) if op.transform == "rfft" else x
    if op.transform == "irfft":  # a mode and its missing mirror image add up to twice its real part
        mode = np.arange(x.shape[halved]).reshape([-1 if dim == halved else 1 for dim in range(3)])
        is_alone = builder.constant((mode == 0) | (2 * mode == length))
        x = make.where(builder, is_alone, x, make.apply(builder, "add", x, x))
        x = make.padded(builder, x, make.scalar(builder, 0, x.dtype), halved, 0, length)
    (x,) = builder.add(whole, [make.transpose(builder, x, SPECTRAL_ORDER)], [result])
    if op.transform == "irfft":
        x = make.apply(builder, "real", x, dtype=op.output.dtype)
    return make.scaled(builder, x, 1 / x.size)
