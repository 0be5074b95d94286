"""The builder that rules add their ops to."""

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
    """It simplifies nothing. It also knows where the program is to run, and collects findings."""

    def __init__(
        self, settings: Settings, scale: Scale, candidates: LayoutCandidates, repeats: Any = None
    ) -> None:
        super().__init__(scale)
        self.settings = settings
        self.candidates = candidates
        self.findings: list[Finding] = []
        self.decomposing = False
        self.is_backward = False  # whether the current equation belongs to a backward pass
        self.offloads = False  # whether anything has gone to the host's memory yet
        self.lone_axes: tuple[Hashable, ...] = ()  # of the user's own `shard_map`s around the current equation
        self.repeats = repeats

    @property
    def source(self) -> Source:
        return self.place.source

    def closed_over(self, value: Any, kind: Type) -> Tensor:
        """Small constants are part of the program; the others become its arguments, placed block by block."""
        on_host = not isinstance(value, jax.Array) or (value.is_fully_addressable and not is_key(value.dtype))
        if on_host and self.scale.is_small(np.size(value)):
            return self.constant(np.asarray(value, kind.dtype))
        return self.large_constant(value, kind)


def hashable(value: Any) -> Hashable:
    """A stand-in that is equal for equal values; what cannot be hashed is equal only to itself."""
    if isinstance(value, dict):
        return tuple((name, hashable(item)) for name, item in value.items())
    try:
        hash(value)
    except TypeError:
        return tuple(map(hashable, value)) if isinstance(value, tuple | list) else id(value)
    return value
