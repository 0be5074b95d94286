"""Running sums, products and extremes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array, lax

from autopm.rules.registry import Equation, lowering, rule
from autopm.runtime import lines
from autopm.runtime.blocks import masked
from autopm.runtime.combine import BINARY, identity
from autopm.tracing.builder import Builder
from autopm.tracing.importer import bound
from planner.graph import Op, Tensor
from planner.layout import Layout
from planner.movement import slab_size
from planner.signature import Einsum, Traffic

MERGES: dict[str, Callable[..., Array]] = {
    "cumsum": BINARY["sum"],
    "cumprod": BINARY["prod"],
    "cummax": BINARY["max"],
    "cummin": BINARY["min"],
    "cumlogsumexp": jnp.logaddexp,
}


@dataclass(frozen=True)
class Totals:
    """The blocks' totals along `dim` go out, and those of the earlier blocks come back."""

    dim: int

    def traffic(self, inputs: Sequence[Layout], outputs: Sequence[Layout], itemsize: int) -> list[Traffic]:
        (layout,), axes = inputs, inputs[0].axes_of(self.dim)
        size = max(slab_size(layout.local_shape, self.dim), layout.mesh.parts(axes))
        return [Traffic(2 * size * itemsize, 2, axes)] if axes else []


@rule(*MERGES, how="local, then merged with the totals of the earlier blocks")
def cumulative(builder: Builder, equation: Equation) -> tuple[Tensor, ...]:
    dim, labels = int(equation.params["axis"]), tuple(range(len(equation.shape)))
    return bound(builder, equation, Einsum((labels,), (labels,), "", (dim,), Totals(dim)), "cumulative")


@lowering("cumulative")
def lower_cumulative(op: Op, block: Array) -> Array:
    name, params, layout = op.params["primitive"].name, op.params["params"], op.output.layout
    dim, reverse = int(params["axis"]), params["reverse"]
    if reverse:  # otherwise the padding comes last, and nothing reads what it adds
        how = "max" if name == "cumlogsumexp" else name.removeprefix("cum")
        block = masked(block, layout, [dim], identity(how, block.dtype))
    return lines.scanned(block, layout, dim, reverse, getattr(lax, name), MERGES[name])
