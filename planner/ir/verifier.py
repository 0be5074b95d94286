"""Checks that a graph is well formed. It ignores layouts, which `planner/analysis/validate.py` checks.

In a well-formed graph:

- Each tensor is defined once, as an input of a graph or as a result of an op.
- Each tensor is defined before it is used, in the same graph or in one that encloses it.
- The shapes and dtypes of each op's results agree with those of its operands and bodies.

The body of a kernel launch is an exception to the first rule. It only lists the ops that were fused, so it uses
the same tensors as the graph around it, and an op may be fused into several kernels.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from planner.ir import ops
from planner.ir.dims import Einsum
from planner.ir.graph import Graph, Op
from planner.ir.tensor import Tensor, Type, category
from planner.sharding.layout import Shape

_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
# The operands and the result of these elementwise functions all have one dtype.
_OF_ONE_DTYPE = ("add", "add_any", "and", "clamp", "div", "max", "min", "neg", "not", "or", "rem", "sub", "xor")


class InvalidGraph(RuntimeError):
    """A graph is not well formed. This is a fault in autopm, and not in the user's program."""


def verify(graph: Graph) -> None:
    """Raises `InvalidGraph` at the first fault in the graph."""
    _verify(graph, visible=set(), defined=set())


def _verify(graph: Graph, visible: set[Tensor], defined: set[Tensor]) -> None:
    """`visible` holds the tensors that are in scope, and `defined` all that have been defined anywhere so far."""
    own: list[Tensor] = []

    def define(tensors: Sequence[Tensor], op: Op | None) -> None:
        for tensor in tensors:
            if tensor in defined:
                raise _error(op, f"{tensor} is defined twice")
            defined.add(tensor)
            visible.add(tensor)
        own.extend(tensors)

    def use(tensors: Sequence[Tensor], op: Op | None) -> None:
        for tensor in tensors:
            if tensor not in visible:
                where = "outside the body that defines it" if tensor in defined else "before it is defined"
                raise _error(op, f"{tensor} is used {where}")

    define(graph.inputs, None)
    for op in graph.ops:
        use(op.reads, op)
        for body in op.bodies:
            if isinstance(op, ops.Loop | ops.Cond):
                _verify(body, visible, defined)
            else:
                _verify(body, set(body.captures), set())
        for fault in _type_faults(op):
            raise _error(op, fault)
        define(op.outputs, op)
    use(graph.outputs, None)
    visible.difference_update(own)


def _error(op: Op | None, fault: str) -> InvalidGraph:
    if op is None:
        return InvalidGraph(f"among the inputs and outputs of a graph, {fault}")
    operands, results = (", ".join(map(str, side)) for side in (op.inputs, op.outputs))
    return InvalidGraph(f"in {op}({operands}) -> ({results}) at {op.source}, {fault}")


def _types(tensors: Sequence[Tensor]) -> list[Type]:
    return [tensor.type for tensor in tensors]


def _broadcasts(shape: Shape, full: Shape) -> bool:
    return not shape or (len(shape) == len(full) and all(own in (1, size) for own, size in zip(shape, full)))


def _type_faults(op: Op) -> Iterator[str]:
    if isinstance(op, ops.Loop):
        yield from _loop_faults(op)
    elif isinstance(op, ops.Cond):
        if len(op.inputs) != 1 or op.inputs[0].ndim:
            yield "the index of the branch is not a scalar"
        if any(body.inputs or _types(body.outputs) != _types(op.outputs) for body in op.bodies):
            yield "a branch takes arguments, or its results differ from the op's"
    elif isinstance(op, ops.Elementwise):
        yield from _elementwise_faults(op)
    elif isinstance(op, ops.Indexing):
        yield from _indexing_faults(op)
    elif isinstance(op, ops.Move):
        yield from _move_faults(op)
    elif isinstance(op, ops.Constant):
        if (op.value.shape, op.value.dtype) != op.output.type:
            yield "the value has another type than the result"
    elif isinstance(op, ops.Barrier | ops.Copy | ops.Annotation):
        if _types(op.inputs) != _types(op.outputs):
            yield "the results differ from the operands"
    elif isinstance(op, ops.Reshape | ops.Broadcast | ops.Transpose | ops.Reduce):
        if op.inputs[0].dtype != op.output.dtype:
            yield "the dtype changes"
        if not _has_right_shape(op):
            yield "the shape of the result does not follow from that of the operand"
    elif op.einsum:
        yield from _einsum_faults(op, op.einsum)
    else:
        yield from op.type_faults()


def _has_right_shape(op: ops.Reshape | ops.Broadcast | ops.Transpose | ops.Reduce) -> bool:
    (x,), shape = op.inputs, op.output.shape
    match op:
        case ops.Broadcast(axes=axes):
            are_ordered = list(axes) == [dim for dim in range(len(shape)) if dim in axes] and len(axes) == x.ndim
            return are_ordered and _broadcasts(x.shape, tuple(shape[axis] for axis in axes))
        case ops.Transpose(permutation=order):
            return sorted(order) == list(range(x.ndim)) and shape == tuple(x.shape[dim] for dim in order)
        case ops.Reduce(axes=axes):
            return shape == tuple(size for dim, size in enumerate(x.shape) if dim not in axes)
    return x.size == op.output.size


def _elementwise_faults(op: ops.Elementwise) -> Iterator[str]:
    if not all(_broadcasts(tensor.shape, op.output.shape) for tensor in op.inputs):
        yield "an operand does not broadcast to the result"
    if op.function in _COMPARISONS and op.output.dtype != bool:
        yield "the result of a comparison is not boolean"
    alike = op.inputs if op.function in _OF_ONE_DTYPE else op.inputs[1:] if op.function == "select_n" else ()
    if any(tensor.dtype != op.output.dtype for tensor in alike):
        yield "an operand has another dtype than the result"


def _indexing_faults(op: ops.Indexing) -> Iterator[str]:
    grid, is_put = op.inputs[0], isinstance(op, ops.Put)
    if len(op.inputs) != 1 + len(op.indexed) + 2 * is_put:
        yield "the number of indices is wrong"
    if any(category(index.dtype) not in ("int", "uint") for index in op.indices):
        yield "an index is not an integer"
    if not all(_broadcasts(tensor.shape, op.rows.shape) for tensor in op.inputs[1:]):
        yield "an index or the mask does not broadcast to the rows"
    if grid.dtype != op.rows.dtype or (is_put and grid.type != op.output.type):
        yield "the grid does not agree with the rows or the result"
    # A grid with a halo has a shape of its own.
    if op.halo is None and len(op.passed) != grid.ndim:
        yield "the grid has the wrong rank"


def _move_faults(op: ops.Move) -> Iterator[str]:
    def other_dims(tensor: Tensor) -> Shape:
        return tensor.shape[: op.axis] + tensor.shape[op.axis + 1 :]

    sources = op.sources
    if any(tensor.dtype != op.output.dtype for tensor in op.inputs):
        yield "the dtype changes"
    if any(other_dims(source) != other_dims(op.output) for source in sources):
        yield "the shapes differ along another dimension than the axis"
    for each in op.segments:
        ends = ((each.start, each.step, sources[each.source]), (each.to, each.to_step, op.output))
        for first, step, tensor in ends if each.length else ():
            if not all(0 <= at < tensor.shape[op.axis] for at in (first, first + step * (each.length - 1))):
                yield "a segment is out of bounds"


def _einsum_faults(op: Op, einsum: Einsum) -> Iterator[str]:
    for tensor, labels in zip((*op.inputs, *op.outputs), (*einsum.inputs, *einsum.outputs)):
        if len(labels) != tensor.ndim:
            yield f"{tensor} has {len(labels)} labels"


def _loop_faults(op: ops.Loop) -> Iterator[str]:
    *tests, step = op.bodies
    carries = _types(op.inputs[: op.carries])
    for outside, inside in ((op.inputs, step.inputs), (op.outputs, step.outputs)):
        if _types(inside[: op.carries]) != carries or _types(outside[: op.carries]) != carries:
            yield "a carry changes its type"
        stacks = [Type((op.trips, *tensor.shape), tensor.dtype) for tensor in inside[op.carries :]]
        if _types(outside[op.carries :]) != stacks:
            yield "a stacked array does not have one element for each iteration"
    for test in tests:
        if _types(test.inputs) != carries or [(t.shape, t.dtype.name) for t in test.outputs] != [((), "bool")]:
            yield "the test does not take the carries and return one boolean"
