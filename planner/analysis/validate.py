"""Checks the layouts and the traffic of a finished plan. A failure here is a bug in autopm or in a rule."""

from collections.abc import Iterator

from planner.ir.graph import Graph, Op
from planner.ir.tensor import Tensor
from planner.kernel.launch import Launch
from planner.sharding.layout import digits_fit
from planner.solver.strategies import strategy_of


class InvalidPlan(RuntimeError):
    """The planner has produced a graph that the back end could not run correctly."""


def validate(graph: Graph, pads_results: bool = False) -> None:
    """Raise `InvalidPlan` for the first fault found. With `pads_results`, results may be in uneven blocks."""
    if graph.captures:
        raise InvalidPlan(f"The plan reads {graph.captures[0]}, which no op produces.")
    ports = (*graph.inputs, *graph.outputs)
    in_blocks = all(tensor.layout.is_blocked(dim) for tensor in ports for dim in range(tensor.ndim))
    if not in_blocks or not (pads_results or all(tensor.layout.is_even for tensor in graph.outputs)):
        raise InvalidPlan("An argument of the plan is not in blocks, or a result is not in even blocks.")
    _check(graph, set(), in_kernel=False)


def _check(graph: Graph, outer: set[Tensor], in_kernel: bool) -> None:
    defined = {*(tensor for tensor in graph.captures if tensor in outer), *graph.inputs}
    for op in graph.ops:
        faults = [*_tensor_faults(op, defined), *_layout_faults(op), *(() if in_kernel else _lowering_faults(op))]
        if faults:
            raise InvalidPlan(f"{op.source}: the plan for {op.name} is invalid: {faults[0]}. Please report this.")
        for body in op.bodies:
            _check(body, defined, isinstance(op, Launch))
        defined.update(op.outputs)


def _tensor_faults(op: Op, defined: set[Tensor]) -> Iterator[str]:
    for tensor in op.reads:
        if tensor not in defined:
            yield f"it reads {tensor} before that is defined"
        if tensor.layout.partial and not op.is_collective:
            yield f"it reads {tensor} before that is reduced"
    for tensor in op.outputs:
        layout = tensor.layout
        axes = (*layout.axes, *layout.partial)
        if layout.shape != tensor.shape or not digits_fit(layout.shape, layout.splits):
            yield f"{layout} does not fit {tensor}"
        if len(set(axes)) != len(axes) or not set(axes) <= set(layout.mesh.live_axes):
            yield f"{layout} does not fit the mesh {layout.mesh}"


def _layout_faults(op: Op) -> Iterator[str]:
    if op.implementation != "replicated" or op.bodies:
        yield from strategy_of(op).faults()
    elif any(tensor.layout.splits for tensor in (*op.inputs, *op.outputs)):
        yield "it needs whole operands"


def _lowering_faults(op: Op) -> Iterator[str]:
    """Yield what the lowering stage has left undone. The ops that a kernel lists in its body are exempt."""
    if op.traffic and not op.is_collective:
        yield "it has traffic, but is not a collective"
    if op.implementation == "routed":
        yield "its strays have no region to route them"
