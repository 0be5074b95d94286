"""Rewrites of single arithmetic ops."""

from __future__ import annotations

from planner.ir import make, ops
from planner.ir.builder import Builder
from planner.ir.tensor import Tensor
from planner.passes.rewriting import rewrites

# Trailing dimensions up to this size are taken to hold the components and corners of a particle.
MAX_COMPONENTS = 27


@rewrites(ops.Elementwise, required=True)
def mask_products(builder: Builder, op: ops.Elementwise) -> Tensor | None:
    """`x * mask` becomes `where(mask, x, 0)` for a boolean mask, so that NaN × False is 0.

    XLA does the same under `jit`, provided that the mask is converted to numbers in the same body as the product.
    Without this pass, a generated kernel would multiply and give NaN.
    """
    for x, factor in (op.inputs, op.inputs[::-1]) if op.function == "mul" else ():
        conversion = builder.applied(factor, "convert_element_type")
        if not conversion or conversion.inputs[0].dtype != bool or (factor.shape, x.dtype) != op.output.type:
            continue
        if builder.earlier(conversion):  # the conversion is in the same body
            return make.where(builder, conversion.inputs[0], x, make.scalar(builder, 0, x.dtype))
    return None


@rewrites(ops.Reduce)
def reduce_components_first(builder: Builder, op: ops.Reduce) -> Tensor | None:
    """A sum over particles and corners sums the corners first, which a kernel can do without storing them.

    Exact up to the order of the terms. Types narrower than 32 bits are left alone, since the intermediate sums
    would be rounded.
    """
    (x,) = op.inputs
    first = x.ndim
    while first and x.shape[first - 1] <= MAX_COMPONENTS and 2 * x.shape[first - 1] <= max(x.shape):
        first -= 1
    inner, outer = [axis for axis in op.axes if axis >= first], [axis for axis in op.axes if axis < first]
    if not inner or not outer or x.dtype.itemsize < 4 or builder.scale.is_small(x.size):
        return None
    return make.reduce(builder, make.reduce(builder, x, inner, op.how), outer, op.how)
