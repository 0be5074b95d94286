"""The table of lowerings. A lowering translates one class of op into JAX code on one device's blocks.

Most need only the op and the blocks of its inputs:

    @lowering(ops.Transpose)
    def transpose(op, block):
        return lax.transpose(block, op.permutation)

One that runs a body, calls the host or depends on the settings is registered `with_scope`, and gets the `Scope`
as its first argument.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from jax import Array

from autopm.settings import Settings
from planner.ir.graph import Op
from planner.ir.tensor import Tensor

if TYPE_CHECKING:
    from autopm.backend.emitter import Emitter

# The block of each tensor that has been computed so far.
Env = Mapping[Tensor, Any]


class Scope(NamedTuple):
    """Where an op is being emitted.

    Attributes:
        emitter: Runs the op's bodies, and holds the status of the checks and callbacks.
        env: The blocks that the op's bodies may read from outside.
    """

    emitter: Emitter
    env: Env

    @property
    def settings(self) -> Settings:
        return self.emitter.settings


class Lowering(NamedTuple):
    """An entry of the table.

    Attributes:
        function: Takes the op and the blocks of its inputs, and returns a block or a list of them.
        with_scope: Whether the function takes a `Scope` before the op.
    """

    function: Callable[..., Any]
    with_scope: bool


LOWERINGS: dict[type[Op], Lowering] = {}


def lowering(kind: type[Op], with_scope: bool = False) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Registers the decorated function as the lowering of a class of op and of its subclasses."""

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        LOWERINGS[kind] = Lowering(function, with_scope)
        return function

    return register


def lowering_of(kind: type[Op]) -> Lowering | None:
    return next((LOWERINGS[base] for base in kind.__mro__ if base in LOWERINGS), None)


def lower(op: Op, blocks: Sequence[Array], scope: Scope | None = None) -> list[Array]:
    """Computes the blocks of the op's outputs from those of its inputs."""
    found = lowering_of(type(op))
    assert found, f"{type(op).__name__} has no lowering."
    assert scope or not found.with_scope, f"{type(op).__name__} can only be lowered by an emitter."
    results = found.function(scope, op, *blocks) if found.with_scope else found.function(op, *blocks)
    return list(results) if isinstance(results, list | tuple) else [results]
