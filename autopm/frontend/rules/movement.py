"""Rules for slices, pads, concatenations and reversals: one `move` op for each dimension that changes."""

from __future__ import annotations

from autopm.frontend.builder import Builder
from autopm.frontend.registry import Equation, rule
from planner.ir import make
from planner.ir.tensor import Tensor

HOW = "each device sends only the strips that other devices' blocks need"


@rule("slice", how=HOW, always=True)
def slice_(builder: Builder, equation: Equation) -> Tensor:
    (x,), params = equation.inputs, equation.params
    for dim, (start, step) in enumerate(zip(params["start_indices"], params["strides"] or [1] * x.ndim)):
        x = make.sliced(builder, x, dim, start, equation.shape[dim], step)
    return x


@rule("rev", how=HOW, always=True)
def reverse(builder: Builder, equation: Equation) -> Tensor:
    (x,) = equation.inputs
    for dim in sorted(equation.params["dimensions"]):
        x = make.sliced(builder, x, int(dim), x.shape[dim] - 1, x.shape[dim], -1)
    return x


@rule("pad", how=HOW, always=True)
def pad(builder: Builder, equation: Equation) -> Tensor:
    x, fill = equation.inputs
    if not x.size:
        return make.broadcast(builder, fill, equation.shape, ())
    for dim, (low, _, interior) in enumerate(equation.params["padding_config"]):
        x = make.padded(builder, x, fill, dim, low, equation.shape[dim], interior + 1)
    return x


@rule("concatenate", how=HOW, always=True)
def concatenate(builder: Builder, equation: Equation) -> Tensor:
    dim = int(equation.params["dimension"])
    return make.concatenate(builder, equation.inputs, dim)


@rule("stack", how=HOW, always=True)
def stack(builder: Builder, equation: Equation) -> Tensor:
    dim = int(equation.params["axis"])
    shape = (*equation.shape[:dim], 1, *equation.shape[dim + 1 :])
    return make.concatenate(builder, [make.reshape(builder, x, shape) for x in equation.inputs], dim)


@rule("split", "unstack", how=HOW, always=True)
def split(builder: Builder, equation: Equation) -> list[Tensor]:
    (x,), dim, start, parts = equation.inputs, int(equation.params["axis"]), 0, []
    for size, result in zip(equation.params.get("sizes") or [1] * x.shape[dim], equation.results):
        parts.append(make.reshape(builder, make.sliced(builder, x, dim, start, size), result.shape))
        start += size
    return parts


@rule("tile", how="a broadcast and a reshape")
def tile(builder: Builder, equation: Equation) -> Tensor:
    (x,) = equation.inputs
    spread = tuple(int(size) for pair in zip(equation.params["reps"], x.shape) for size in pair)
    return make.reshape(builder, make.broadcast(builder, x, spread, range(1, len(spread), 2)), equation.shape)


@rule("spmd_halo_exchange", how="passed through unchanged, as on one device")
def halo_exchange(_: Builder, equation: Equation) -> Tensor:
    """jaxDecomp's halo exchange, which does nothing on one device."""
    return equation.inputs[0]
