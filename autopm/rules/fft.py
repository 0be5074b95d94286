"""Fourier transforms. The planner cuts one into passes, each over dimensions that are whole."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from autopm import compat
from autopm.rules.jaxdecomp_fft import through_jaxdecomp
from autopm.rules.registry import Equation, Type, lowering, rule
from autopm.tracing import ops
from autopm.tracing.builder import Builder, hashable
from autopm.tracing.importer import expand
from planner.graph import Op, Tensor
from planner.signature import Fft

# XLA's FFT libraries count elements in 32 bits.
MAX_LOCAL = 2**31 - 1


@rule("fft", how="local passes with all-to-all transposes between; the result stays transposed")
def fft(builder: Builder, equation: Equation) -> Tensor:
    (x,), rank = equation.inputs, len(equation.shape)
    dims = range(rank - len(equation.params["fft_lengths"]), rank)
    return transform(builder, x, lax.FftType(equation.params["fft_type"]).name.lower(), dims, equation.results[0])


def transform(builder: Builder, x: Tensor, kind: str, dims: Sequence[int], result: Type) -> Tensor:
    """jax.numpy moves the axes to the end and back, and takes three at a time. Neither is needed here."""
    if moved := builder.made_by(x, "transpose"):
        order = moved.params["order"]
        shape = tuple(result.shape[order.index(dim)] for dim in range(x.ndim))
        inner = transform(builder, moved.inputs[0], kind, [order[dim] for dim in dims], Type(shape, result.dtype))
        return ops.transpose(builder, inner, order)
    dims = (*sorted(dims[:-1]), dims[-1]) if kind in ("rfft", "irfft") else tuple(sorted(dims))
    delegated = through_jaxdecomp(builder, x, kind, dims, result)
    return delegated or builder.add("fft", [x], [result], Fft(kind, dims), name=kind)[0]


@rule("spmd_fft", "spmd_transpose", how="jaxDecomp's one-device form of it, as `fft` and `transpose`", always=True)
def jaxdecomp_primitive(builder: Builder, equation: Equation) -> list[Tensor]:
    static = dict(hashable(equation.params))  # type: ignore[call-overload]
    return expand(builder, _one_device_form, *equation.inputs, name=equation.primitive.name, **static)


def _one_device_form(x: Array, name: str, **params: Any) -> Array:
    return compat.jaxdecomp_reference(name)(x, **params)


@lowering("fft")
def lower_fft(op: Op, block: Array) -> Array:
    assert isinstance(op.signature, Fft)
    return _local(jnp.asarray(block), op.signature.kind, op.signature.dims, op.output.shape)


def _local(block: Array, kind: str, dims: tuple[int, ...], shape: tuple[int, ...]) -> Array:
    lengths = tuple((block.shape if kind == "rfft" else shape)[dim] for dim in dims)
    if block.size // block.shape[dims[-1]] * lengths[-1] <= MAX_LOCAL:
        last = range(block.ndim - len(dims), block.ndim)
        return jnp.moveaxis(
            lax.fft(jnp.moveaxis(block, dims, last), lax.FftType[kind.upper()], lengths), last, dims
        )
    batch = [dim for dim in range(block.ndim) if dim not in dims and block.shape[dim] > 1]
    if batch:
        dim = max(batch, key=block.shape.__getitem__)
        pieces = min(block.shape[dim], math.ceil(4 * block.size / MAX_LOCAL))
        cuts = np.linspace(0, block.shape[dim], pieces + 1).astype(int)[1:-1]
        return jnp.concatenate([_local(piece, kind, dims, shape) for piece in jnp.split(block, cuts, dim)], dim)
    if len(dims) == 1:
        raise NotImplementedError(f"An FFT along one axis is limited to 2³¹ - 1 points, not {lengths[0]:,}.")
    if kind == "irfft":
        return _local(_local(block, "ifft", dims[:-1], shape), kind, dims[-1:], shape)
    return _local(_local(block, kind, dims[-1:], shape), kind.removeprefix("r"), dims[:-1], shape)
