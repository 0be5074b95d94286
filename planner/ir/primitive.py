"""A JAX primitive with its parameters, which the planner carries to the back end unopened."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Primitive:
    """`handle` is JAX's own object, and `key` stands for the `params` in comparisons.

    It `can_vmap` if `vmap` gives exactly what a loop would, and `has_bodies` if it holds loops or branches.
    `is_partitionable` is the setting of `jax.threefry_partitionable` under which it was traced.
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
