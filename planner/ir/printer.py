"""Prints a graph as text with one line for each op, for tests and for debugging passes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from planner.ir.graph import Graph
from planner.ir.tensor import Tensor


def show(graph: Graph) -> str:
    """`lambda x: x.T * 2` is shown as

    (%0: f32[4,8])
    %1: f32[8,4] = transpose[permutation=(1, 0)] %0
    %2: f32[] = constant[2.0]
    %3: f32[8,4] = mul %1 %2
    return %3
    """
    return "\n".join(_lines(graph, {}))


def _lines(graph: Graph, numbers: dict[Tensor, int]) -> Iterator[str]:
    def names(tensors: Sequence[Tensor]) -> list[str]:
        return [f"%{numbers.setdefault(tensor, len(numbers))}" for tensor in tensors]

    def defined(tensors: Sequence[Tensor]) -> str:
        layouts = (f" {tensor.layout}" if tensor.layout and tensor.layout.axes else "" for tensor in tensors)
        return ", ".join(f"{name}: {tensor}{own}" for name, tensor, own in zip(names(tensors), tensors, layouts))

    yield f"({defined(graph.inputs)})"
    for op in graph.ops:
        operands = names(op.inputs)
        yield " ".join([*([defined(op.outputs), "="] if op.outputs else []), str(op), *operands])
        for body in op.bodies:
            yield from (f"  {line}" for line in _lines(body, numbers))
    yield " ".join(["return", *names(graph.outputs)])
