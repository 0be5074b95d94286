"""Rules for primitives that work on each element independently."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax

from autopm.frontend.builder import Builder
from autopm.frontend.importer import bound, emit, primitive_of
from autopm.frontend.registry import Equation, rule
from autopm.runtime.blocks import is_key
from planner.ir import make, ops
from planner.ir.dims import Einsum
from planner.ir.ops.arithmetic import PLAIN_FUNCTIONS
from planner.ir.tensor import Tensor

ELEMENTWISE = """
abs acos acosh acospi and asin asinh asinpi atan atan2 atan2pi atanh atanpi bessel_i0e bessel_i1e cbrt ceil clamp
clz complex conj cos cosh cospi digamma div eq eq_to erf erf_inv erfc exp exp2 exp2m1 expm1 floor fma fmuladd ge gt
igamma igamma_grad_a igammac integer_pow is_finite le le_to lgamma log log1p log2 log2p1 logistic lt lt_to max
min mulhi ne neg nextafter not one_minus_square or polygamma polynomial population_count pow
reduce_precision regularized_incomplete_beta rem round rsqrt select_n shift_left shift_right_arithmetic
shift_right_logical sign sin sinh sinpi sqrt square sub tan tanh tanpi xor zeta
""".split()  # noqa: SIM905


@rule(*ELEMENTWISE, "add", "add_any", "mul", "real", "imag", how="elementwise", always=True)
def elementwise(builder: Builder, equation: Equation) -> Sequence[Tensor]:
    name = equation.primitive.name
    is_plain = name in PLAIN_FUNCTIONS and all(value is None for value in equation.params.values())
    return emit(builder, equation, ops.Elementwise(name, None if is_plain else primitive_of(equation)))


@rule("convert_element_type", how="elementwise", always=True)
def convert(builder: Builder, equation: Equation) -> Tensor | Sequence[Tensor]:
    (x,) = equation.inputs
    if x.dtype != equation.dtype and (is_key(x.dtype) or is_key(equation.dtype)):
        return emit(builder, equation, ops.Elementwise(equation.primitive.name, primitive_of(equation)))
    return make.convert(builder, x, equation.dtype)


@rule("bitcast_convert_type", how="elementwise; the dimension that a change of width adds or removes is whole")
def bitcast(builder: Builder, equation: Equation) -> Tensor | Sequence[Tensor]:
    return (
        elementwise(builder, equation)
        if equation.inputs[0].shape == equation.shape
        else leading(builder, equation)
    )


def leading(builder: Builder, equation: Equation, rank: int | None = None) -> Sequence[Tensor]:
    """Translates a primitive that is batched over its first `rank` dimensions, and needs the others whole.

    By default, `rank` is the least rank of any operand or result.
    """
    shapes = [tensor.shape for tensor in equation.inputs], [result.shape for result in equation.results]
    rank = min(len(shape) for side in shapes for shape in side) if rank is None else rank
    inputs, outputs = (
        tuple(
            tuple(d if d < rank and size == equation.shape[d] else None for d, size in enumerate(s)) for s in side
        )
        for side in shapes
    )
    return bound(builder, equation, Einsum(inputs, outputs))


@rule(
    "copy",
    "stop_gradient",
    "name",
    "stage",
    "random_clone",
    "nonbatchable",
    how="passed through unchanged",
    always=True,
)
def unchanged(_: Builder, equation: Equation) -> Sequence[Tensor]:
    return equation.inputs


@rule("device_put", how="a move to the host's memory or back is kept; the plan chooses the devices", always=True)
def device_put(builder: Builder, equation: Equation) -> Sequence[Tensor]:
    """Keeps a move to the host's memory, and any later move back. Other placements are left to the plan."""

    def moved(x: Tensor, target: Any) -> Tensor:
        kind = (
            target.name.lower() if isinstance(target, jax.memory.Space) else getattr(target, "memory_kind", None)
        )
        to_host = kind in ("host", "pinned_host")
        builder.offloads |= to_host
        return builder.add(ops.Offload(to_host), [x], [x.type])[0] if kind and builder.offloads else x

    return list(map(moved, equation.inputs, equation.params["devices"]))
