"""The result of tracing, from which every later stage of the driver starts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jax import Array

from autopm import compat
from autopm.io import reading


@dataclass(frozen=True, eq=False)
class Traced:
    """A single-device function of flat arguments, traced for fixed shapes and dtypes. It is tied to no mesh.

    Attributes:
        name: The function's name, for messages.
        jaxpr: Its equations, with high-level primitives expanded.
        consts: The values that `jaxpr` closes over.
        as_written: The closed jaxpr before that expansion, which JAX's transformations need.
        in_types: The abstract value of each argument.
        out_types: The abstract value of each result.
        donated: The positions of the arguments whose buffers may be reused.
        primal: For a derivative, the function that it is the derivative of. That function has run already, so
            its effects must not happen a second time.
    """

    name: str
    jaxpr: compat.Jaxpr
    consts: Sequence[Any]
    as_written: compat.Jaxpr
    in_types: tuple[Any, ...]
    out_types: tuple[Any, ...]
    donated: tuple[int, ...]
    primal: Traced | None

    @classmethod
    def of(
        cls, name: str, trace: compat.Trace, donated: Sequence[int] = (), primal: Traced | None = None
    ) -> Traced:
        jaxpr, consts = compat.opened(trace.expanded)
        in_types, out_types = (tuple(var.aval for var in side) for side in (jaxpr.invars, jaxpr.outvars))
        return cls(name, jaxpr, consts, trace.as_written, in_types, out_types, tuple(donated), primal)

    def on_one_device(self, *args: Array) -> list[Array]:
        """Evaluates the function as it was written, without distributing it."""
        return compat.evaluate(self.as_written, *(reading.whole(x) if reading.is_stored(x) else x for x in args))
