"""Rewrites of single arithmetic ops."""

from __future__ import annotations

import functools

from planner.ir import make, ops
from planner.ir.builder import Builder
from planner.ir.graph import Graph, Op
from planner.ir.rows import RowOp
from planner.ir.tensor import Tensor, is_inexact
from planner.passes.rewriting import Context, graph_pass, rewrites, rewritten

# Dimensions this short at the end of a tensor hold the components and corners of a particle.
COMPONENTS = 27


@rewrites(ops.Elementwise, required=True)
def mask_products(builder: Builder, op: ops.Elementwise) -> Tensor | None:
    """`x * mask` becomes `where(mask, x, 0)`, so that NaN × False is 0.

    That is what XLA does under `jit`, if the mask is converted in the same body as the product.
    """
    for x, factor in (op.inputs, op.inputs[::-1]) if op.function == "mul" else ():
        made = builder.applied(factor, "convert_element_type")
        if not made or made.inputs[0].dtype != bool or (factor.shape, x.dtype) != op.output.type:
            continue
        if builder.earlier(made):
            return make.where(builder, made.inputs[0], x, make.scalar(builder, 0, x.dtype))
    return None


@functools.partial(graph_pass, required=True)
def hide_looped_masks(graph: Graph, context: Context) -> Graph:
    """A mask that enters or leaves a scan as numbers becomes `where(mask, 1, 0)`, which is exact.

    Under `jit` the loop hides it from XLA, so that NaN × 0 is NaN. That must hold when a pass removes the loop.
    So does a mask of constants that enters a branch: XLA works it out before it removes the branch.
    """
    every = [op for op, _ in graph.walk()]
    producers = {tensor: op for op in every for tensor in op.outputs}
    fixed: set[Tensor] = set()
    for op in every:
        if not op.bodies and fixed.issuperset(op.inputs):
            fixed.update(op.outputs)
    hidden = fixed & {tensor for op in every if op.bodies for tensor in op.reads}
    for scan in (op for op in every if isinstance(op, ops.Scan)):
        # XLA opens a loop of one turn, and then sees the masks that its body reads from outside.
        for tensor in (*(scan.reads if scan.length > 1 else scan.inputs), *scan.bodies[0].outputs):
            while isinstance(producer := producers.get(tensor), ops.Reshape | ops.Transpose | ops.Broadcast):
                tensor = producer.inputs[0]
            hidden.add(tensor)
    return _with_hidden(graph, context, hidden)


@functools.partial(graph_pass, required=True)
def hide_constant_masks(graph: Graph, context: Context) -> Graph:
    """A mask that is made from arrays small enough to be part of the program becomes `where(mask, 1, 0)` too.

    That is exact. Under `jit` XLA works it out beforehand, so that NaN × 0 is NaN.
    """
    folded: set[Tensor] = set()
    for op, _ in graph.walk():
        if isinstance(op, ops.Constant | ops.LargeConstant):
            folded.update(each for each in op.outputs if context.embeds(each.size, each.nbytes))
        elif isinstance(op, RowOp | ops.Annotation) and op.inputs and folded.issuperset(op.inputs):
            folded.update(op.outputs)
    return _with_hidden(graph, context, folded)


def _with_hidden(graph: Graph, context: Context, hidden: set[Tensor]) -> Graph:
    masks = {op.output for op, _ in graph.walk() if _makes_a_mask(op) and op.output in hidden}

    def rule(builder: Builder, op: Op) -> list[Tensor] | None:
        if masks.isdisjoint(op.outputs):
            return None
        return [make.where(builder, op.inputs[0], *(make.scalar(builder, n, op.output.dtype) for n in (1, 0)))]

    return rewritten(graph, context, rule) if masks else graph


def _makes_a_mask(op: Op) -> bool:
    is_conversion = isinstance(op, ops.Elementwise) and op.function == "convert_element_type"
    return is_conversion and op.inputs[0].dtype == bool and is_inexact(op.output.dtype)


@rewrites(ops.Reduce)
def reduce_components_first(builder: Builder, op: ops.Reduce) -> Tensor | None:
    """A sum over particles and corners sums the corners first, which a region does before anything is stored.

    Exact up to the order of the terms. Types narrower than 32 bits are left alone: they would round in between.
    """
    (x,) = op.inputs
    first = x.ndim
    while first and x.shape[first - 1] <= COMPONENTS and 2 * x.shape[first - 1] <= max(x.shape):
        first -= 1
    inner, outer = [axis for axis in op.axes if axis >= first], [axis for axis in op.axes if axis < first]
    if not inner or not outer or x.dtype.itemsize < 4 or builder.scale.is_small(x.size):
        return None
    return make.reduce(builder, make.reduce(builder, x, inner, op.how), outer, op.how)
