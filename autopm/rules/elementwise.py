"""Primitives that work on each element by itself."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from autopm import compat
from autopm.rules.registry import Equation, lowering, rule
from autopm.runtime.blocks import is_key
from autopm.tracing import ops
from autopm.tracing.builder import Builder
from autopm.tracing.importer import bound, expand
from autopm.tracing.pieces import joined, put_pieces
from planner.graph import Op, Tensor
from planner.signature import Einsum, Indexing, pointwise

ELEMENTWISE = """
abs acos acosh acospi and asin asinh asinpi atan atan2 atan2pi atanh atanpi bessel_i0e bessel_i1e cbrt ceil clamp
clz complex conj cos cosh cospi digamma div eq eq_to erf erf_inv erfc exp exp2 exp2m1 expm1 floor fma fmuladd ge gt
igamma igamma_grad_a igammac integer_pow is_finite le le_to lgamma log log1p log2 log2p1 logistic lt lt_to max
min mulhi ne neg nextafter not one_minus_square or polygamma polynomial population_count pow
reduce_precision regularized_incomplete_beta rem round rsqrt select_n shift_left shift_right_arithmetic
shift_right_logical sign sin sinh sinpi sqrt square sub tan tanh tanpi xor zeta
""".split()  # noqa: SIM905

# On integers these agree with XLA to the bit, so stencil offsets and fixed indices are known while planning.
EXACT: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "neg": np.negative,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "not": np.invert,
    "max": np.maximum,
    "min": np.minimum,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "shift_right_arithmetic": np.right_shift,
    "clamp": lambda low, x, high: np.minimum(np.maximum(low, x), high),
    "select_n": lambda which, *cases: np.choose(which.astype(int), cases, mode="clip"),
    "convert_element_type": lambda x: x,
}
# IEEE 754 fixes these on floats too.
ROUNDED_ALIKE = frozenset({"add", "sub", "mul", "neg", "lt", "le", "gt", "ge", "eq", "ne"})


@rule(*ELEMENTWISE, how="elementwise", always=True)
def elementwise(builder: Builder, equation: Equation) -> Tensor | tuple[Tensor, ...]:
    inputs, name = equation.inputs, equation.primitive.name
    whole_numbers = all(not is_key(t.dtype) and t.dtype.kind in "biu" for t in inputs)
    floats = all(tensor.dtype in (np.float32, np.float64) for tensor in inputs)
    widens = name == "convert_element_type" and equation.dtype in (np.float32, np.float64)
    exact = (name in EXACT and whole_numbers) or (floats and (widens or name in ROUNDED_ALIKE))
    if exact and not equation.params.get("out_dtype"):
        folded = builder.folded(EXACT[name], inputs, equation.results[0])
        if folded:
            return folded
    signature = pointwise([tensor.shape for tensor in inputs], equation.shape, len(equation.results))
    return bound(builder, equation, signature, "elementwise")


@rule("convert_element_type", how="elementwise", always=True)
def convert(builder: Builder, equation: Equation) -> Tensor | tuple[Tensor, ...]:
    (x,) = equation.inputs
    if x.dtype == equation.dtype:
        return x
    if x.dtype == np.bool_ or jnp.issubdtype(x.dtype, jnp.floating):
        value = builder.uniform_value(x)
        if value is not None and value in (0, 1) and not is_key(equation.dtype) and not np.signbit(value):
            return ops.broadcast(builder, builder.constant(value.astype(equation.dtype)), x.shape, ())
    params = {**equation.params, "weak_type": False, "sharding": None}
    return elementwise(builder, Equation(equation.primitive, params, equation.inputs, equation.results))


@rule("mul", how="elementwise", always=True)
def multiply(builder: Builder, equation: Equation) -> Tensor | Sequence[Tensor]:
    """Under `jit`, XLA turns a product with a mask into a select, so that NaN × False is 0. So it is here."""
    for x, factor in (equation.inputs, equation.inputs[::-1]):
        made = builder.made_by(factor, "elementwise")
        is_mask = made and made.params["primitive"].name == "convert_element_type" and made.inputs[0].dtype == bool
        if made and is_mask and factor.shape == equation.shape and x.dtype == equation.dtype:
            return expand(builder, _kept_where, made.inputs[0], x)
    return elementwise(builder, equation)


def _kept_where(mask: Array, x: Array) -> Array:
    return jnp.where(mask, x, np.zeros((), x.dtype))


@rule("add", "add_any", how="elementwise", always=True)
def add(builder: Builder, equation: Equation) -> Tensor | tuple[Tensor, ...]:
    """Gradients sum puts into zeros and pads with zeros; as one chain or one array they move less."""
    a, b = equation.inputs
    if a.shape == b.shape and equation.primitive.name == "add_any":
        simpler = _chained(builder, a, b) or _chained(builder, b, a) or _side_by_side(builder, a, b)
        if simpler:
            return simpler
    return elementwise(builder, equation)


def _is_zero(builder: Builder, tensor: Tensor | None) -> bool:
    return tensor is not None and builder.uniform_value(tensor) == 0


def _chained(builder: Builder, total: Tensor, term: Tensor) -> Tensor | None:
    op = builder.made_by(term, "put")
    if (
        op
        and isinstance(op.signature, Indexing)
        and op.signature.combine == "sum"
        and _is_zero(builder, op.inputs[0])
    ):
        return put_pieces(builder, op, [total, *op.inputs[1:]])
    return None


def _side_by_side(builder: Builder, a: Tensor, b: Tensor) -> Tensor | None:
    first, second = builder.made_by(a, "move"), builder.made_by(b, "move")
    if not first or not second:
        return None
    (one, sources, fill), (other, more, other_fill) = ops.moves(first), ops.moves(second)
    if one.dim != other.dim or not _is_zero(builder, fill) or not _is_zero(builder, other_fill):
        return None
    renumbered = [segment._replace(source=segment.source + len(sources)) for segment in other.segments]
    segments, sources = sorted([*one.segments, *renumbered], key=lambda s: s.to), [*sources, *more]
    if any(s.to_step != 1 for s in segments) or any(
        s.to + s.length > t.to for s, t in itertools.pairwise(segments)
    ):
        return None
    pieces = [sources[segment.source] for segment in segments]
    entire = all(s.start == 0 and s.step == 1 and s.length == t.shape[one.dim] for s, t in zip(segments, pieces))
    covering = sum(segment.length for segment in segments) == a.shape[one.dim]
    whole = joined(builder, pieces, one.dim) if entire and covering else None
    return whole or ops.move(builder, sources, one.dim, a.shape[one.dim], segments, fill)


@rule("bitcast_convert_type", how="elementwise; the dimension that a change of width adds or removes is whole")
def bitcast(builder: Builder, equation: Equation) -> Tensor | tuple[Tensor, ...]:
    return (
        elementwise(builder, equation)
        if equation.inputs[0].shape == equation.shape
        else leading(builder, equation)
    )


def leading(builder: Builder, equation: Equation, rank: int | None = None) -> tuple[Tensor, ...]:
    """An op that works on each index of its first `rank` dimensions by itself, and needs the others whole."""
    shapes = [tensor.shape for tensor in equation.inputs], [result.shape for result in equation.results]
    rank = min(len(shape) for side in shapes for shape in side) if rank is None else rank
    inputs, outputs = (
        tuple(
            tuple(d if d < rank and size == equation.shape[d] else None for d, size in enumerate(s)) for s in side
        )
        for side in shapes
    )
    return bound(builder, equation, Einsum(inputs, outputs))


@rule("copy", "stop_gradient", "name", "stage", "random_clone", "nonbatchable", how="no op", always=True)
@rule("device_put", how="no op: the plan places every array", always=True)
def unchanged(_: Builder, equation: Equation) -> tuple[Tensor, ...]:
    return equation.inputs


@lowering("elementwise", "bind")
def bind_again(op: Op, *blocks: Array) -> list[Array]:
    return compat.bind(op.params["primitive"], op.params["params"], *blocks)


@lowering("constant")
def constant(op: Op) -> np.ndarray | Array:
    # An empty NumPy array would become an operand of `shard_map`, which XLA refuses.
    return op.params["value"] if op.output.size else jnp.zeros(op.output.shape, op.output.dtype)


@lowering("copy")
def copy(_: Op, block: Array) -> Array:
    return block
