"""Rules for FFTs. The planner later splits an FFT into local passes, each over dimensions that are whole."""

from __future__ import annotations

from typing import Any

from jax import Array, lax

from autopm import compat
from autopm.frontend.builder import Builder, hashable
from autopm.frontend.importer import expand
from autopm.frontend.registry import Equation, rule
from planner.ir import make
from planner.ir.tensor import Tensor


@rule("fft", how="local FFTs with all-to-all transposes between them; the result keeps the last one's sharding")
def fft(builder: Builder, equation: Equation) -> Tensor:
    (x,), rank = equation.inputs, len(equation.shape)
    dims = range(rank - len(equation.params["fft_lengths"]), rank)
    return make.fft(builder, x, lax.FftType(equation.params["fft_type"]).name.lower(), dims, equation.results[0])


@rule(
    "spmd_fft",
    "spmd_transpose",
    how="replaced by jaxDecomp's one-device version, which uses `fft` and `transpose`",
    always=True,
)
def jaxdecomp_primitive(builder: Builder, equation: Equation) -> list[Tensor]:
    static = dict(hashable(equation.params))  # type: ignore[call-overload]
    return expand(builder, _one_device_form, *equation.inputs, name=equation.primitive.name, **static)


def _one_device_form(x: Array, name: str, **params: Any) -> Array:
    return compat.jaxdecomp_reference(name)(x, **params)
