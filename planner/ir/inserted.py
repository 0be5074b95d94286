"""Makes the ops that the planner inserts once tensors have layouts. Each is charged to one of the user's ops."""

from __future__ import annotations

from collections.abc import Sequence

from planner.comm.halo import Halo, HaloSchedule
from planner.comm.reshard import steps_between
from planner.ir import ops
from planner.ir.graph import Op
from planner.ir.tensor import Tensor, category
from planner.sharding.layout import Layout


def placed_like(like: Tensor, layout: Layout) -> Tensor:
    """Return a new tensor with this layout and the dtype of `like`."""
    return Tensor(layout.shape, like.dtype, layout)


def on_behalf_of(cause: Op, op: Op, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Op:
    """Return `op` with these tensors and the source line of `cause`, so that a plan can say why it is there."""
    return op.but(
        inputs=tuple(inputs),
        outputs=tuple(outputs),
        name=op.name or op.kind,
        implementation=op.implementation or op.kind,
        source=cause.source,
        origin=cause.origin,
        chunk=cause.chunk,
    )


def reshard_ops(tensor: Tensor, layout: Layout, cause: Op) -> list[Op]:
    """Return the chain of ops that brings a tensor into `layout`. It is empty if the tensor is there already."""
    chain = []
    for step in steps_between(tensor.layout, layout) if tensor.layout != layout else ():
        op = ops.Reshard(
            step,
            traffic=step.traffic(tensor.dtype.itemsize, category(tensor.dtype)),
            name=step.kind,
            implementation=step.kind,
        )
        chain.append(on_behalf_of(cause, op, [tensor], [placed_like(tensor, step.target)]))
        tensor = chain[-1].output
    return chain


def halo_fill(tensor: Tensor, exchange: HaloSchedule, how: str, cause: Op, halo: Halo | None = None) -> Op:
    """Return the op that adds a halo to each block. Paints and reads also pass their `halo`."""
    op = ops.HaloFill(exchange, how, halo=halo, traffic=exchange.traffic(tensor.dtype.itemsize))
    return on_behalf_of(cause, op, [tensor], [placed_like(tensor, (halo or exchange).wide)])


def halo_fold(
    wide: Tensor, result: Tensor, exchange: HaloSchedule, how: str, cause: Op, halo: Halo | None = None
) -> Op:
    """Return the op that makes `result` by folding the halos of `wide`. Paints also pass their `halo`."""
    op = ops.HaloFold(exchange, how, halo=halo, traffic=exchange.traffic(wide.dtype.itemsize))
    return on_behalf_of(cause, op, [wide], [result])
