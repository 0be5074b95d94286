"""Checks a rewritten graph before it is emitted. A failure here is a fault in autopm or in a rule."""

from collections.abc import Iterator, Sequence

from planner.ir import ops
from planner.ir.dims import Einsum
from planner.ir.graph import Graph, Op
from planner.ir.tensor import Tensor
from planner.kernel.launch import Launch
from planner.lower.particles.strays import StrayExchange
from planner.sharding.layout import Layout, digits_fit
from planner.solver import strategies


class InvalidPlan(RuntimeError):
    pass


def validate(graph: Graph) -> None:
    if graph.captures:
        raise InvalidPlan(f"The plan reads {graph.captures[0]}, which nothing makes.")
    in_blocks = all(tensor.layout.is_blocked(dim) for tensor in graph.inputs for dim in range(tensor.ndim))
    if not in_blocks or not all(tensor.layout.is_even for tensor in graph.outputs):
        raise InvalidPlan("An argument of the plan is not in blocks, or a result not in even ones.")
    _check(graph, set(), in_region=False)


def _check(graph: Graph, outer: set[Tensor], in_region: bool) -> None:
    known = {*(tensor for tensor in graph.captures if tensor in outer), *graph.inputs}
    for op in graph.ops:
        faults = [*_tensor_faults(op, known), *_op_faults(op, in_region)]
        if faults:
            raise InvalidPlan(f"{op.source}: the plan for {op.name} is invalid: {faults[0]}. Please report this.")
        for body in op.bodies:
            _check(body, known, isinstance(op, Launch))
        known.update(op.outputs)


def _tensor_faults(op: Op, known: set[Tensor]) -> Iterator[str]:
    for tensor in op.reads:
        if tensor not in known:
            yield f"it reads {tensor} before that is made"
        if tensor.layout.partial and not isinstance(op, ops.Reshard | StrayExchange):
            yield f"it reads {tensor} before that is reduced"
    for tensor in op.outputs:
        layout = tensor.layout
        axes = (*layout.axes, *layout.partial)
        if layout.shape != tensor.shape or not digits_fit(layout.shape, layout.splits):
            yield f"{layout} does not fit {tensor}"
        if len(set(axes)) != len(axes) or not set(axes) <= set(layout.mesh.live_axes):
            yield f"{layout} does not fit the mesh {layout.mesh}"


def _layouts(tensors: Sequence[Tensor]) -> list[Layout]:
    return [tensor.layout for tensor in tensors]


def _op_faults(op: Op, in_region: bool) -> Iterator[str]:
    inputs, outputs = _layouts(op.inputs), _layouts(op.outputs)
    if op.traffic and not op.is_collective and not in_region and not op.kind.startswith("stray"):
        yield "it has traffic, but is not a collective"
    if isinstance(op, ops.Reshard):
        if [op.step.source, op.step.target] != inputs + outputs:
            yield "its step does not lead from its input to its output"
    elif op.implementation == "replicated" and not op.bodies:
        if any(layout.splits for layout in inputs + outputs):
            yield "it needs whole operands"
    elif op.einsum:
        yield from _einsum_faults(op, op.einsum)
    elif isinstance(op, ops.Reshape | ops.Annotation):
        expected = strategies.following(op, 0, inputs[0])
        if not expected or list(expected.outputs) != outputs:
            yield f"{inputs[0]} does not lead to {outputs[0]}"
    elif isinstance(op, ops.Fft):
        if any(inputs[0].splits_of(dim) for dim in op.axes) or inputs[0].splits != outputs[0].splits:
            yield "it transforms a split dimension"
    elif isinstance(op, ops.Indexing):
        if op.implementation == "routed" and not in_region:
            yield "its strays have no region to route them"
        if op.implementation == "local" and any(inputs[0].splits_of(dim) for dim in op.indexed):
            yield "it indexes a split dimension"
    elif isinstance(op, ops.Cond):
        if inputs[0].splits or any(_layouts(body.outputs) != outputs for body in op.bodies):
            yield "its branches disagree"
    elif isinstance(op, ops.Loop):
        count, step = op.carries, op.bodies[-1]
        for outside, inside in ((inputs, _layouts(step.inputs)), (outputs, _layouts(step.outputs))):
            if outside != inputs[:count] + [layout.stacked(op.trips) for layout in inside[count:]]:
                yield "a carry or a stack changes its layout"
            if inside[:count] != inputs[:count]:
                yield "a carry changes its layout"


def _einsum_faults(op: Op, einsum: Einsum) -> Iterator[str]:
    seen: dict[object, object] = {}
    for tensor, labels in zip((*op.inputs, *op.outputs), (*einsum.inputs, *einsum.outputs)):
        layout = tensor.layout
        for dim, label in enumerate(labels):
            cut = layout.axes_of(dim) if label in einsum.blocked else [s[1:] for s in layout.splits_of(dim)]
            if (label is None and cut) or (tensor.shape[dim] and seen.setdefault(label, cut) != cut):
                yield f"dimension {dim} of {tensor} is split unlike the others"
