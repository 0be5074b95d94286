"""Rules for convolutions and sliding windows. A *tap* is one element of a convolution's kernel."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from autopm.frontend.builder import Builder
from autopm.frontend.importer import bound
from autopm.frontend.registry import Equation, rule
from planner.comm.windows import Slide, Windows, span
from planner.ir import ops
from planner.ir.dims import Einsum
from planner.ir.tensor import Tensor

HOW = "local after a halo exchange"


@rule("conv_general_dilated", how=HOW + "; a kernel longer than the result is split too, and summed over")
def convolution(builder: Builder, equation: Equation) -> Sequence[Tensor] | None:
    (x, kernel), params = equation.inputs, equation.params
    if not x.size or not kernel.size:
        return None
    numbers, slides = params["dimension_numbers"], []
    lhs, rhs, out = _channel_labels(equation)
    for i, (dim, tap, place) in enumerate(zip(*(spec[2:] for spec in numbers))):
        start = (int(dim), int(params["padding"][i][0]), int(params["lhs_dilation"][i]))
        stride, gap = int(params["window_strides"][i]), int(params["rhs_dilation"][i])
        # Outputs and taps are symmetric, so split the more numerous. In a kernel's gradient that is the taps.
        by_taps = kernel.shape[tap] > equation.shape[place]
        if by_taps:
            slides.append(Slide(*start, gap, span(equation.shape[place], stride), 1, int(tap)))
        else:
            slides.append(Slide(*start, stride, span(kernel.shape[tap], gap), 2, int(place)))
        lhs.append(i)
        rhs.append(i if by_taps else None)
        out.append(None if by_taps else i)
    *inputs, output = (tuple(own[i] for i in np.argsort(spec)) for own, spec in zip((lhs, rhs, out), numbers))
    reduction = "or" if equation.dtype == bool else "sum"
    labels = Einsum(tuple(inputs), (output,), reduction, tuple(range(len(slides))), Windows(tuple(slides)))
    return bound(builder, equation, labels, ops.Convolution)


def _channel_labels(equation: Equation) -> tuple[list[Hashable], list[Hashable], list[Hashable]]:
    """The labels of the two dimensions of the operand, the kernel and the result that are not spatial.

    They are batch and features for the operand and the result, and output and input features for the kernel.
    """
    (x, kernel), params = equation.inputs, equation.params
    (batch, features, *_), (filters, *_), _ = params["dimension_numbers"]
    if (groups := params["feature_group_count"]) > 1:
        group = "group" if x.shape[features] == kernel.shape[filters] == groups else None
        return ["batch", group], [group, None], ["batch", group]
    if (groups := params["batch_group_count"]) > 1:
        group = "group" if x.shape[batch] == kernel.shape[filters] == groups else None
        return [group, "in"], [group, "in"], [None, group]
    return ["batch", "in"], ["out", "in"], ["batch", "out"]


def _slides(params: dict[str, Any], owner: int) -> tuple[Slide, ...]:
    """A `Slide` for each dimension in which the window has a size, a stride, padding or dilation."""
    ones = (1,) * len(params["padding"])
    spacings, gaps = (params.get(name, ones) for name in ("base_dilation", "window_dilation"))
    rows = zip(params["window_dimensions"], params["window_strides"], params["padding"], spacings, gaps)
    return tuple(
        Slide(dim, int(low), int(spacing), int(stride), span(int(size), gap), owner, dim)
        for dim, (size, stride, (low, high), spacing, gap) in enumerate(rows)
        if (size, stride, low, high, spacing) != (1, 1, 0, 0, 1)
    )


def _windowed(
    builder: Builder, equation: Equation, kind: type[ops.Sliding], windows: Windows
) -> Sequence[Tensor] | None:
    """Adds a sliding-window op whose operands are all split alike. Returns None for empty operands."""
    if not all(tensor.size for tensor in equation.inputs):
        return None
    labels = tuple(range(len(equation.shape)))
    inputs = tuple(labels[: tensor.ndim] for tensor in equation.inputs)
    blocked = tuple(slide.dim for slide in windows.slides)
    return bound(builder, equation, Einsum(inputs, (labels,) * len(equation.results), "", blocked, windows), kind)


@rule("reduce_window_sum", "reduce_window_max", "reduce_window_min", how=HOW)
def pool(builder: Builder, equation: Equation) -> Sequence[Tensor] | None:
    return _windowed(builder, equation, ops.Pool, Windows(_slides(equation.params, 1)))


@rule("reduce_window", how=HOW)
def reduce_window(builder: Builder, equation: Equation) -> Sequence[Tensor] | None:
    count = len(equation.results)
    return _windowed(builder, equation, ops.ReduceWindow, Windows(_slides(equation.params, 2 * count), 0, count))


@rule(
    "select_and_gather_add", how=HOW + "; XLA chooses among tied extremes, and may choose differently in a block"
)
def select_and_gather_add(builder: Builder, equation: Equation) -> Sequence[Tensor] | None:
    return _windowed(builder, equation, ops.AtExtremes, Windows(_slides(equation.params, 2), 0, 2))


@rule("select_and_scatter_add", how=HOW + ", and what lands in the halo is added to its owner")
def select_and_scatter_add(builder: Builder, equation: Equation) -> Sequence[Tensor] | None:
    return _windowed(builder, equation, ops.Unpool, Windows(_slides(equation.params, 0), 1, 2))


@rule("select_and_scatter", how="local; the dimensions that the window slides along are whole")
def select_and_scatter(builder: Builder, equation: Equation) -> Sequence[Tensor]:
    sliding = {slide.dim for slide in _slides(equation.params, 1)}
    labels = tuple(None if dim in sliding else dim for dim in range(len(equation.shape)))
    return bound(builder, equation, Einsum((labels, labels, ()), (labels,)))
