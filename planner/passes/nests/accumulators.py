"""Finds the grids that a chain of scatters, or all the iterations of a scan, only add to."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from planner.ir import ops
from planner.ir.graph import Op
from planner.ir.tensor import Tensor


class Accumulation(NamedTuple):
    """A grid is `start` with some parts combined into it.

    Attributes:
        start: What it holds at first.
        how: The way to combine.
        parts: The puts, and the tensors of the grid's shape that are combined element by element.
    """

    start: Tensor
    how: str
    parts: list[ops.Put | Tensor]


def scattered_carries(scan: Op, uses: Counter[Tensor]) -> dict[Tensor, Accumulation]:
    """The results of a scan that its body scatters into and never reads, as the gradient of a gather does."""
    if not isinstance(scan, ops.Scan):
        return {}
    (body,), found = scan.bodies, {}
    for start, port, result, final in zip(scan.inputs[: scan.carries], body.inputs, body.outputs, scan.outputs):
        for how in dict.fromkeys(op.how for op in body.ops if isinstance(op, ops.Put) and op.how != "set"):
            parts = _parts(result, how, body.producers, uses)
            if uses[port] == 1 and port in parts and any(isinstance(each, ops.Put) for each in parts):
                found[final] = Accumulation(start, how, [each for each in parts if each is not port])
    return found


def _parts(
    tensor: Tensor, how: str, producers: Mapping[Tensor, Op], uses: Counter[Tensor]
) -> list[ops.Put | Tensor]:
    """Takes a tensor apart into the puts and tensors that it combines, as far as nothing else reads them."""
    pending, parts = [tensor], list[ops.Put | Tensor]()
    while pending:
        tensor = pending.pop()
        op = producers.get(tensor) if uses[tensor] == 1 else None
        function = op.function.removesuffix("_any") if isinstance(op, ops.Elementwise) else ""
        if isinstance(op, ops.Put) and op.how == how:
            parts.append(op)
            pending.append(op.inputs[0])
        elif op and function == ops.COMBINERS[how] and all(each.shape == tensor.shape for each in op.inputs):
            pending += op.inputs
        else:
            parts.append(tensor)
    return parts
