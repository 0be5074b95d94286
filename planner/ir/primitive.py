"""A JAX primitive with its parameters. The planner passes it on to the back end without importing JAX."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Primitive:
    """Everything that the back end needs to bind a primitive again.

    Attributes:
        name: JAX's name for it.
        handle: JAX's own primitive object.
        key: A hashable stand-in for `params`, by which two primitives are compared.
        params: The parameters of the traced equation.
        can_vmap: Whether `jax.vmap` of it gives exactly what a loop would.
        has_bodies: Whether it contains loops or branches.
        is_partitionable: The setting of `jax.threefry_partitionable` under which it was traced.
    """

    name: str
    handle: Any
    key: Hashable
    params: Mapping[str, Any] = field(compare=False)
    can_vmap: bool = field(default=False, compare=False)
    has_bodies: bool = field(default=False, compare=False)
    is_partitionable: bool = True

    def __str__(self) -> str:
        return self.name
