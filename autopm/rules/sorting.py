"""Sorts, and the k largest. Ties, signed zeros and NaN fall as on one device."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from autopm import compat
from autopm.rules.registry import Equation, lowering, rule
from autopm.runtime import lines
from autopm.runtime.blocks import is_key, masked, position
from autopm.runtime.combine import identity
from autopm.tracing.builder import Builder
from autopm.tracing.importer import bound, expand
from planner.graph import Op, Tensor
from planner.layout import Layout
from planner.signature import Einsum, Labels, Traffic

# With this many lines for each device, dealing out whole lines is even enough.
LINES_A_DEVICE = 4


@dataclass(frozen=True)
class Shear:
    """Every phase sends all operands and their first places there and back."""

    dim: int

    def traffic(self, inputs: Sequence[Layout], outputs: Sequence[Layout], itemsize: int) -> list[Traffic]:
        layout, axes = inputs[0], inputs[0].axes_of(self.dim)
        trips = 2 * lines.shear_phases(layout.mesh.parts(axes))
        size = trips * layout.local_size * (len(inputs) * itemsize + 4)
        return [Traffic(size, trips * (len(inputs) + 1), axes)] if axes else []


@dataclass(frozen=True)
class Finalists:
    """Each block's best values and their indices go to all."""

    dim: int

    def traffic(self, inputs: Sequence[Layout], outputs: Sequence[Layout], itemsize: int) -> list[Traffic]:
        axes = inputs[0].axes_of(self.dim)
        return [Traffic(inputs[0].mesh.parts(axes) * outputs[0].local_size * (itemsize + 4), 2, axes)] * bool(axes)


def _but(rank: int, dim: int) -> Labels:
    return tuple(None if other == dim else other for other in range(rank))


@rule("sort", how="local along a whole dimension; along a split one a shearsort of log₂ P phases, always stable")
def sort(builder: Builder, equation: Equation) -> tuple[Tensor, ...]:
    dim, rank, count = int(equation.params["dimension"]), len(equation.shape), len(equation.inputs)
    if any(is_key(tensor.dtype) for tensor in equation.inputs):
        return bound(builder, equation, Einsum(*[(_but(rank, dim),) * count] * 2))  # type: ignore[arg-type]
    labels = (tuple(range(rank)),) * count
    return bound(builder, equation, Einsum(labels, labels, "", (dim,), Shear(dim)), "sort")


@lowering("sort")
def lower_sort(op: Op, *blocks: Array) -> list[Array]:
    params, layout = op.params["params"], op.inputs[0].layout
    if not layout.splits_of(params["dimension"]):
        return compat.bind(op.params["primitive"], params, *blocks)
    return lines.stably_sorted(blocks, layout, params["dimension"], params["num_keys"])


def _by_lines(builder: Builder, equation: Equation, dim: int) -> tuple[Tensor, ...] | None:
    (x,) = equation.inputs
    if x.size // x.shape[dim] < LINES_A_DEVICE * builder.settings.mesh.size:
        return None
    return bound(builder, equation, Einsum((_but(x.ndim, dim),), (_but(x.ndim, dim),) * 2))


@rule("top_k", how="the best of each block's best; for a large k, whole lines or a sort")
def top_k(builder: Builder, equation: Equation) -> Sequence[Tensor]:
    (x,), k = equation.inputs, equation.params["k"]
    dim = int(equation.params["axis"]) % x.ndim
    if k * builder.settings.mesh.size**2 > x.shape[dim]:  # the finalists would outnumber a block
        return _by_lines(builder, equation, dim) or expand(builder, _largest_by_sorting, x, k=k, dim=dim)
    signature = Einsum((tuple(range(x.ndim)),), (_but(x.ndim, dim),) * 2, "select", (dim,), Finalists(dim))
    return builder.add("top_k", [x], equation.results, signature, {"k": k, "dim": dim})


@lowering("top_k")
def lower_top_k(op: Op, block: Array) -> list[Array]:
    layout, k, dim = op.inputs[0].layout, op.params["k"], op.params["dim"]
    mesh, axes = layout.mesh, layout.axes_of(dim)
    values, indices = lax.top_k(masked(block, layout, [dim], _least(block.dtype)), k, axis=dim)
    if not axes:
        return [values, indices]
    device = position(mesh, axes)
    indices += device * np.int32(block.shape[dim])
    values, indices = (lax.all_gather(each, mesh.names(axes), axis=dim, tiled=True) for each in (values, indices))
    values, winners = lax.top_k(values, k, axis=dim)
    found = values, jnp.take_along_axis(indices, winners, dim)
    return [jnp.where(device == 0, each, jnp.zeros_like(each)) for each in found]


def _least(dtype: np.dtype) -> np.ndarray:
    """`top_k` orders floats by sign and bits, so a negative NaN comes below -inf."""
    if jnp.issubdtype(dtype, jnp.floating):
        return np.array(-1, f"int{8 * dtype.itemsize}").view(dtype)
    return identity("max", dtype)


def _largest_by_sorting(x: Array, k: int, dim: int) -> list[Array]:
    def flipped(bits: Array) -> Array:
        return jnp.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)

    floating = jnp.issubdtype(x.dtype, jnp.floating)
    keys = flipped(lax.bitcast_convert_type(x, np.dtype(f"int{8 * x.dtype.itemsize}"))) if floating else x
    ordered = lax.sort((~keys, lax.broadcasted_iota(np.int32, x.shape, dim)), dim)
    keys, indices = (lax.slice_in_dim(each, 0, k, axis=dim) for each in ordered)
    return [lax.bitcast_convert_type(flipped(~keys), x.dtype) if floating else ~keys, indices]


@rule("approx_top_k", how="line by line; for few lines the exact `top_k`, in which ties go to the lower index")
def approx_top_k(builder: Builder, equation: Equation) -> Sequence[Tensor]:
    (x,), largest = equation.inputs, equation.params["is_max_k"]
    dim = int(equation.params["reduction_dimension"]) % x.ndim
    return _by_lines(builder, equation, dim) or expand(
        builder, _extremes, x, k=equation.shape[dim], dim=dim, largest=largest
    )


def _extremes(x: Array, k: int, dim: int, largest: bool) -> list[Array]:
    values, indices = lax.top_k(x if largest else -x, k, axis=dim)
    return [values if largest else -values, indices]
