"""Ops that run the user's own code: callbacks to the host, distributed operators, and `store`."""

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
    """`*operands, *others -> ticket, *small results`: calls a Python function once, on the host, with whole
    arrays.

    Large results stay on the host until a `FromHost` fetches them with the ticket.

    Attributes:
        function: The function to call.
        operands: How many of the inputs are passed to it. The others only make it wait for earlier effects.
        types: The types of all the function's results.
        direct: The positions of the small results, which the op returns itself.
        layouts: The layouts of its inputs and outputs.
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
        """Blocks go to the host one at a time, so no device ever holds the whole array."""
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
    """`ticket -> array`: fetches a large result of a `Callback`, block by block, into any layout.

    Attributes:
        index: The position of the result among those of the function.
        is_rare: Whether it is a pure callback in a branch, as error reports are. Its traffic is then not counted.
    """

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
class Store(Op):
    """`*operands, *others -> ticket`: writes arrays to files. Each device's host writes that device's blocks.

    Attributes:
        call: The front end's record of what goes where.
        operands: How many of the inputs are arrays to write, or scalars that say where. The others only make it
            wait for earlier effects.
        description: The arrays and their targets as text, by which processes compare their programs.
    """

    call: Any
    operands: int
    description: str
    kind = "store"
    calls_host = True
    can_split = True

    def __str__(self) -> str:
        return self.kind


@dataclass(frozen=True, eq=False, repr=False)
class Unrepeatable(Op):
    """Stands for an effect that has happened and must not happen again. Needing its results is an error."""

    kind = "unrepeatable"


@dataclass(frozen=True, eq=False, repr=False)
class UsersOperator(Op):
    """Runs the distributed implementation that a user has declared for an `autopm.Operator`.

    Attributes:
        use: The implementation and its static arguments. The planner looks only at its halos.
        layouts: The layouts that the implementation accepts.
        array_layouts: The layouts of the operands and then the results, without their halos. `expose_collectives`
            sets this when it gives the op tensors that include the halos.
    """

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
    """Runs on each device's blocks. The plan does not know of any collective in the user's own code."""

    kind = "sharded_operator"


@dataclass(frozen=True, eq=False, repr=False)
class HostOperator(UsersOperator):
    """Runs on each device's host, on NumPy copies of its blocks."""

    kind = "host_operator"
    calls_host = True


@dataclass(frozen=True, eq=False, repr=False)
class GlobalOperator(UsersOperator):
    """Runs on whole sharded arrays, outside `shard_map`. Its `use` is just a function of those arrays."""

    kind = "global"
    is_global = True
