"""Convolutions and sliding windows: fetch a halo, then run without padding along the split dimensions."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from autopm import compat
from autopm.rules.registry import Equation, lowering, rule
from autopm.runtime import movement
from autopm.runtime.blocks import along, is_real, masked
from autopm.runtime.combine import identity
from autopm.tracing.builder import Builder
from autopm.tracing.importer import bound
from planner.graph import Op, Tensor
from planner.layout import Layout
from planner.movement import Schedule
from planner.signature import Einsum
from planner.windows import Slide, Windows

HOW = "local after a halo exchange"


def _schedules(op: Op) -> list[tuple[Slide, Schedule]]:
    assert isinstance(op.signature, Einsum) and isinstance(op.signature.exchange, Windows)
    return list(op.signature.exchange.schedules([tensor.layout for tensor in (*op.inputs, *op.outputs)]))


def _widened(op: Op, block: Array, fill: Any) -> Array:
    layout = op.inputs[0].layout
    for slide, schedule in _schedules(op):
        fill = jnp.asarray(fill, block.dtype)
        block = movement.move([block], fill, slide.dim, schedule, layout.mesh, layout.axes_of(slide.dim))
    return block


def _local_params(op: Op, dims: Sequence[int], spacing: str = "base_dilation") -> dict[str, Any]:
    """The exchange has padded and spread the split ones among `dims` already."""
    params, split = dict(op.params["params"]), {slide.dim for slide, _ in _schedules(op)}
    for name, done in (("padding", (0, 0)), (spacing, 1)):
        if name in params:
            params[name] = tuple(done if dim in split else own for dim, own in zip(dims, params[name]))
    return params


def _span(size: int, spacing: int) -> int:
    return (size - 1) * int(spacing) + 1


@rule("conv_general_dilated", how=HOW + "; a kernel longer than the result is split too, and summed over")
def convolution(builder: Builder, equation: Equation) -> tuple[Tensor, ...] | None:
    (x, kernel), params = equation.inputs, equation.params
    if not x.size or not kernel.size:
        return None
    numbers, slides = params["dimension_numbers"], []
    lhs, rhs, out = _channel_labels(equation)
    for i, (dim, tap, place) in enumerate(zip(*(spec[2:] for spec in numbers))):
        start = (int(dim), int(params["padding"][i][0]), int(params["lhs_dilation"][i]))
        stride, gap = int(params["window_strides"][i]), int(params["rhs_dilation"][i])
        # Results and taps play the same part, so split whichever are more: in a kernel's gradient, the taps.
        by_taps = kernel.shape[tap] > equation.shape[place]
        if by_taps:
            slides.append(Slide(*start, gap, _span(equation.shape[place], stride), 1, int(tap)))
        else:
            slides.append(Slide(*start, stride, _span(kernel.shape[tap], gap), 2, int(place)))
        lhs.append(i)
        rhs.append(i if by_taps else None)
        out.append(None if by_taps else i)
    *inputs, output = (tuple(own[i] for i in np.argsort(spec)) for own, spec in zip((lhs, rhs, out), numbers))
    reduction = "or" if equation.dtype == bool else "sum"
    signature = Einsum(tuple(inputs), (output,), reduction, tuple(range(len(slides))), Windows(tuple(slides)))
    return bound(builder, equation, signature, "convolution")


def _channel_labels(equation: Equation) -> tuple[list[Hashable], list[Hashable], list[Hashable]]:
    """Of the operand's batch and features, the kernel's out and in features, and the result's two."""
    (x, kernel), params = equation.inputs, equation.params
    (batch, features, *_), (filters, *_), _ = params["dimension_numbers"]
    if (groups := params["feature_group_count"]) > 1:
        group = "group" if x.shape[features] == kernel.shape[filters] == groups else None
        return ["batch", group], [group, None], ["batch", group]
    if (groups := params["batch_group_count"]) > 1:
        group = "group" if x.shape[batch] == kernel.shape[filters] == groups else None
        return [group, "in"], [group, "in"], [None, group]
    return ["batch", "in"], ["out", "in"], ["batch", "out"]


@lowering("convolution")
def lower_convolution(op: Op, x: Array, kernel: Array) -> Array:
    assert isinstance(op.signature, Einsum)
    lhs, rhs, out = op.params["params"]["dimension_numbers"]
    params, layout = _local_params(op, lhs[2:], "lhs_dilation"), op.inputs[1].layout
    if "group" in op.signature.inputs[1]:
        name = "feature_group_count" if params["feature_group_count"] > 1 else "batch_group_count"
        params[name] = kernel.shape[rhs[0]]

    def convolve(wide: Array) -> Array:
        return compat.bind(op.params["primitive"], params, wide, taps)[0]

    taps, run = masked(kernel, layout, None, 0), convolve
    for i, tap in enumerate(rhs[2:]):
        if layout.is_padded(tap):
            steps = params["window_strides"][i], params["rhs_dilation"][i]
            run = functools.partial(_result_by_result, run, layout, (lhs[2 + i], tap, out[2 + i]), steps)
    return run(_widened(op, masked(x, op.inputs[0].layout, lhs[:2], 0), 0))


def _result_by_result(
    convolve: Callable[[Array], Array], kernel: Layout, dims: Sequence[int], steps: Sequence[int], wide: Array
) -> Array:
    """Taps that are padding must meet zeros: a zero tap would not cancel an infinity or a NaN."""
    (dim, tap, place), (stride, gap) = dims, steps
    length = _span(kernel.local_shape[tap], gap)
    real = along(jnp.repeat(is_real(kernel, tap), gap)[:length], dim, wide.ndim)

    def one(start: Array) -> Array:
        window = lax.dynamic_slice_in_dim(wide, start, length, dim)
        return convolve(jnp.where(real, window, np.zeros((), wide.dtype))).squeeze(place)

    return jnp.moveaxis(lax.map(one, np.arange(0, wide.shape[dim] - length + 1, stride)), 0, place)


def _slides(params: dict[str, Any], owner: int) -> tuple[Slide, ...]:
    """For the dimensions along which the window does anything."""
    ones = (1,) * len(params["padding"])
    spacings, gaps = (params.get(name, ones) for name in ("base_dilation", "window_dilation"))
    rows = zip(params["window_dimensions"], params["window_strides"], params["padding"], spacings, gaps)
    return tuple(
        Slide(dim, int(low), int(spacing), int(stride), _span(int(size), gap), owner, dim)
        for dim, (size, stride, (low, high), spacing, gap) in enumerate(rows)
        if (size, stride, low, high, spacing) != (1, 1, 0, 0, 1)
    )


def _windowed(builder: Builder, equation: Equation, kind: str, windows: Windows) -> tuple[Tensor, ...] | None:
    if not all(tensor.size for tensor in equation.inputs):
        return None
    labels = tuple(range(len(equation.shape)))
    inputs = tuple(labels[: tensor.ndim] for tensor in equation.inputs)
    blocked = tuple(slide.dim for slide in windows.slides)
    return bound(builder, equation, Einsum(inputs, (labels,) * len(equation.results), "", blocked, windows), kind)


@rule("reduce_window_sum", "reduce_window_max", "reduce_window_min", how=HOW)
def pool(builder: Builder, equation: Equation) -> tuple[Tensor, ...] | None:
    return _windowed(builder, equation, "pool", Windows(_slides(equation.params, 1)))


@lowering("pool")
def lower_pool(op: Op, block: Array) -> list[Array]:
    primitive = op.params["primitive"]
    fill = identity(primitive.name.removeprefix("reduce_window_"), block.dtype)
    return compat.bind(primitive, _local_params(op, range(block.ndim)), _widened(op, block, fill))


@rule("reduce_window", how=HOW)
def reduce_window(builder: Builder, equation: Equation) -> tuple[Tensor, ...] | None:
    count = len(equation.results)
    return _windowed(builder, equation, "reduce_window", Windows(_slides(equation.params, 2 * count), 0, count))


@lowering("reduce_window")
def lower_reduce_window(op: Op, *operands: Array) -> list[Array]:
    """The start values need not be neutral, so a flag tells elements from what lies between and around them."""
    count = len(op.outputs)
    blocks, starts = operands[:count], operands[count:]
    params = _local_params(op, range(blocks[0].ndim))
    body, consts = params.pop("jaxpr"), params.pop("consts")

    def merge(a: Sequence[Array], b: Sequence[Array]) -> list[Array]:
        both = jax.core.eval_jaxpr(compat.opened(body)[0], consts, *a[1:], *b[1:])
        return [a[0] | b[0], *(jnp.where(b[0], jnp.where(a[0], z, y), x) for x, y, z in zip(a[1:], b[1:], both))]

    wide = [_widened(op, block, 0) for block in (jnp.ones(blocks[0].shape, bool), *blocks)]
    return lax.reduce_window(wide, [np.True_, *starts], merge, **params)[1:]


@rule("select_and_gather_add", how=HOW + "; XLA chooses among tied extremes, and may choose otherwise in a block")
def select_and_gather_add(builder: Builder, equation: Equation) -> tuple[Tensor, ...] | None:
    return _windowed(builder, equation, "at_extremes", Windows(_slides(equation.params, 2), 0, 2))


@lowering("at_extremes")
def lower_at_extremes(op: Op, values: Array, keys: Array) -> list[Array]:
    params = _local_params(op, range(keys.ndim))
    worst = identity(_extreme(params["select_prim"]), keys.dtype)
    return compat.bind(op.params["primitive"], params, _widened(op, values, 0), _widened(op, keys, worst))


def _extreme(select: Any) -> str:
    return "max" if select is lax.ge_p else "min"


@rule("select_and_scatter_add", how=HOW + ", and the halo is folded back")
def select_and_scatter_add(builder: Builder, equation: Equation) -> tuple[Tensor, ...] | None:
    return _windowed(builder, equation, "unpool", Windows(_slides(equation.params, 0), 1, 2))


@lowering("unpool")
def lower_unpool(op: Op, source: Array, operand: Array) -> Array:
    params, layout = _local_params(op, range(operand.ndim)), op.output.layout
    wide = _widened(op, operand, identity(_extreme(params["select_prim"]), operand.dtype))
    (wide,) = compat.bind(op.params["primitive"], params, masked(source, op.inputs[0].layout, None, 0), wide)
    for slide, schedule in reversed(_schedules(op)):
        wide = movement.fold(wide, "sum", slide.dim, schedule, layout.mesh, layout.axes_of(slide.dim))
    return wide


@rule("select_and_scatter", how="local; the dimensions that the window slides along are whole")
def select_and_scatter(builder: Builder, equation: Equation) -> tuple[Tensor, ...]:
    sliding = {slide.dim for slide in _slides(equation.params, 1)}
    labels = tuple(None if dim in sliding else dim for dim in range(len(equation.shape)))
    return bound(builder, equation, Einsum((labels, labels, ()), (labels,)))
