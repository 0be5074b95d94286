"""The builder to which rules add their ops."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, Protocol

import jax
import numpy as np

from autopm.runtime.blocks import is_key
from autopm.settings import Settings
from planner.ir import builder
from planner.ir.findings import Finding
from planner.ir.tensor import Source, Tensor, Type
from planner.sharding.layout import Layout, Shape
from planner.sharding.scale import Scale


class LayoutCandidates(Protocol):
    """The layouts that the solver will consider for a shape. Rules for users' operators choose among them."""

    def __call__(self, shape: Shape) -> tuple[Layout, ...]:
        """Returns the layouts for a tensor inside the program, the preferred ones first."""

    def at_boundary(self, shape: Shape) -> tuple[Layout, ...]:
        """Returns the layouts that an argument or result can have, the preferred ones first."""


class Builder(builder.Builder):
    """Builds the graph of a jaxpr without simplifying it, and holds the state that rules share.

    Attributes:
        settings: The mesh and options that the program is translated for.
        candidates: The layouts that a tensor of a given shape may get.
        findings: The errors and warnings so far.
        decomposing: Whether the current equation is part of autopm's own decomposition of a user's equation.
        is_backward: Whether the current equation belongs to a backward pass.
        offloads: Whether any array has been moved to host memory so far.
        lone_axes: The axis names of the user's own single-device `shard_map`s around the current equation.
        repeats: A jaxpr that this program runs again and whose effects have happened already, or `None`.
    """

    def __init__(
        self, settings: Settings, scale: Scale, candidates: LayoutCandidates, repeats: Any = None
    ) -> None:
        super().__init__(scale)
        self.settings = settings
        self.candidates = candidates
        self.findings: list[Finding] = []
        self.decomposing = False
        self.is_backward = False
        self.offloads = False
        self.lone_axes: tuple[Hashable, ...] = ()
        self.repeats = repeats

    @property
    def source(self) -> Source:
        return self.place.source

    def closed_over(self, value: Any, kind: Type) -> Tensor:
        """Returns the tensor for a constant.

        A small one is embedded in the program, and any other becomes a sharded input.
        """
        on_host = not isinstance(value, jax.Array) or (value.is_fully_addressable and not is_key(value.dtype))
        if on_host and self.scale.is_small(np.size(value)):
            return self.constant(np.asarray(value, kind.dtype))
        return self.large_constant(value, kind)


def hashable(value: Any) -> Hashable:
    """Returns a hashable key that is equal for equal values.

    An object that cannot be hashed is compared by identity.
    """
    if isinstance(value, dict):
        return tuple((name, hashable(item)) for name, item in value.items())
    try:
        hash(value)
    except TypeError:
        return tuple(map(hashable, value)) if isinstance(value, tuple | list) else id(value)
    return value
