"""Ops that run the user's own code: callbacks and operators."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from planner.comm.exchanges import Streamed
from planner.comm.halo import OperatorHalos
from planner.ir.dims import Derived, Dims, Einsum, Pinned
from planner.ir.graph import Op
from planner.ir.tensor import Type
from planner.sharding.layout import Layout


@dataclass(frozen=True, eq=False, repr=False)
class Callback(Op):
    """Calls `function` once, on the host, on its first `operands` inputs. Any others only fix its order.

    It gives a ticket for `FromHost`, then the small ones, called `direct`, among its results of these `types`.
    """

    function: Callable[..., Any]
    operands: int
    types: tuple[Type, ...]
    direct: tuple[int, ...]
    layouts: Pinned
    kind = "callback"
    calls_host = True

    def dims(self) -> Pinned:
        return self.layouts

    def scratch_bytes(self) -> int:
        """A block on its way to the host. The whole array is only there."""
        return 2 * max(
            (tensor.local_bytes for tensor in self.inputs[: self.operands] if tensor.layout.splits), default=0
        )

    @cached_property
    def key(self) -> Hashable:
        return self.kind, id(self.function), self.types

    def __str__(self) -> str:
        return self.kind


@dataclass(frozen=True, eq=False, repr=False)
class FromHost(Op):
    """`ticket -> array`: result number `index` of a `Callback`, block by block, in any layout."""

    index: int
    is_rare: bool
    kind = "from_host"
    is_collective = True

    def dims(self) -> Einsum:
        streamed = Streamed(0 if self.is_rare else self.output.nbytes, 1)
        return Einsum(((),), (tuple(range(self.output.ndim)),), exchange=streamed)

    def scratch_bytes(self) -> int:
        return 2 * self.output.local_bytes


@dataclass(frozen=True, eq=False, repr=False)
class Unrepeatable(Op):
    """Stands for an effect that has happened and must not again. It is an error if its results are needed."""

    kind = "unrepeatable"


@dataclass(frozen=True, eq=False, repr=False)
class UsersOperator(Op):
    """Runs the distributed implementation that a user declared. Only the back end looks into `use`."""

    use: Any
    layouts: Pinned | Derived
    array_layouts: tuple[Layout, ...] = field(default=(), kw_only=True)

    @property
    def halos(self) -> OperatorHalos:
        """The halos that a sharded operator or a host operator declares."""
        return self.use.halos

    def dims(self) -> Dims:
        return self.layouts

    def __str__(self) -> str:
        return f"{self.kind}[{self.name}]"


@dataclass(frozen=True, eq=False, repr=False)
class ShardedOperator(UsersOperator):
    """Runs on each device's blocks."""

    kind = "sharded_operator"


@dataclass(frozen=True, eq=False, repr=False)
class HostOperator(UsersOperator):
    """Runs on each device's host."""

    kind = "host_operator"
    calls_host = True


@dataclass(frozen=True, eq=False, repr=False)
class GlobalOperator(UsersOperator):
    """`use` is a function of whole sharded arrays."""

    kind = "global"
    is_global = True
