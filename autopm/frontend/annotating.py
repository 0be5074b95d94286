"""The primitive that carries an annotation through a trace. It is an identity under every transformation."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

from autopm import compat
from autopm.frontend.specs import Fault
from planner.ir.tensor import Source


@dataclass(frozen=True, eq=False)
class Request:
    """An annotation as the user wrote it. It is not checked until the mesh is known.

    Attributes:
        name: The function or option that made it, such as "shard_tensor".
        source: The user's line.
        mesh: The mesh that it was written for, if the user gave one.
        spec: The layout that it asks for.
        label: What to call the annotated tensor in messages.
        fault: What is wrong, if the specs did not match their pytree.
    """

    name: str
    source: Source
    mesh: Any = None
    spec: Any = None
    label: str = ""
    fault: Fault | None = None

    def __repr__(self) -> str:
        return f"{self.name}({self.spec})"


# The parameter `batched` lists the dimensions that `vmap` has added, which the spec does not describe.
annotate_p = Primitive("autopm_annotate")
annotate_p.def_impl(lambda x, **_: x)
annotate_p.def_abstract_eval(lambda x, **_: x)
mlir.register_lowering(annotate_p, lambda _, x, **__: [x])
ad.deflinear2(annotate_p, lambda cotangent, _, **params: [annotate_p.bind(cotangent, **params)])


def _batch(
    operands: Sequence[Array], dims: Sequence[int], request: Request, batched: tuple[int, ...]
) -> tuple[Array, int]:
    (x,), (new,) = operands, dims
    batched = tuple(sorted([new, *(dim + (dim >= new) for dim in batched)]))
    return annotate_p.bind(x, request=request, batched=batched), new


compat.register_batching(annotate_p, _batch)
