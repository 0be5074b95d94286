"""Graphs, and what all ops have in common. A body may read the tensors of the graphs around it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Self

from planner.comm.costs import READ, Costs, Work
from planner.comm.traffic import Traffic
from planner.ir.dims import Dims, Einsum
from planner.ir.tensor import Source, Tensor
from planner.sharding.layout import Layout


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Op:
    """One step of a program. A subclass adds its attributes: `Transpose((1, 0), inputs=(x,), outputs=(y,))`.

    `name` is what the user would call it, and `origin` numbers the traced equation that it came from.
    The solver's rewriter fills in `implementation` and the fields after it.
    """

    inputs: tuple[Tensor, ...] = ()
    outputs: tuple[Tensor, ...] = ()
    bodies: tuple[Graph, ...] = ()
    name: str = ""
    source: Source = Source()  # noqa: RUF009
    origin: int = -1
    chunk: int = 0
    effectful: bool = False
    note: str = ""
    implementation: str = ""
    implementation_index: int = 0
    traffic: tuple[Traffic, ...] = ()

    # Its word in saved plans.
    kind: ClassVar[str]
    # The planner adds it on behalf of one of the user's ops.
    is_auxiliary: ClassVar[bool] = False
    # It only holds or passes on values, so it never needs whole operands.
    is_passive: ClassVar[bool] = False
    # It runs on whole sharded arrays, between per-device programs.
    is_global: ClassVar[bool] = False
    calls_host: ClassVar[bool] = False
    # It gives the same rows when given more of them: no attribute counts them, and none asks where it stands.
    is_resizable: ClassVar[bool] = False
    # Two of them with equal attributes and inputs may be one.
    is_shareable: ClassVar[bool] = True
    # XLA computes it inside its reader, and need not store it.
    is_fusible: ClassVar[bool] = False
    # It only says where elements are, so repeating it costs nothing.
    is_relabelling: ClassVar[bool] = False
    # XLA computes its fusible operands inside it.
    absorbs_operands: ClassVar[bool] = False
    # Its results take the place of operands that nothing reads again.
    works_in_place: ClassVar[bool] = False
    # Only one of its bodies runs, as with the branches of a `cond`.
    runs_one_body: ClassVar[bool] = False

    def dims(self) -> Dims | None:
        """How it can be split. Without any it runs whole, unless the solver has a method for its class."""
        return None

    @property
    def can_split(self) -> bool:
        return self.dims() is not None

    @property
    def is_collective(self) -> bool:
        """Whether the op communicates with other devices. In a finished plan only such ops have `traffic`."""
        return self.is_global or self.calls_host

    @cached_property
    def einsum(self) -> Einsum | None:
        return dims if isinstance(dims := self.dims(), Einsum) else None

    @property
    def works_by_rows(self) -> bool:
        """Whether, as it is laid out, a particle region can do it one row at a time."""
        return False

    def batched(self) -> Op | None:
        """The op that does this one's work for each index of a new first dimension of all its tensors."""
        return None

    @property
    def grid_dims(self) -> tuple[int, ...]:
        """The dimensions of the first input that the op treats as a grid, as an FFT, a paint or a read does."""
        return ()

    def work(self, inputs: Sequence[Layout | None], outputs: Sequence[Layout]) -> Work:
        """Count what a device does to run the op once in these layouts. An input without a layout is not read."""
        read = sum(own.local_size * tensor.dtype.itemsize for tensor, own in zip(self.inputs, inputs) if own)
        written = sum(own.local_size * tensor.dtype.itemsize for tensor, own in zip(self.outputs, outputs))
        untouched = read + written if self.is_passive or self.works_in_place or self.bodies else 0
        return Work(read, written, self.flops([own for own in inputs if own], outputs), untouched=untouched)

    def flops(self, inputs: Sequence[Layout], outputs: Sequence[Layout]) -> float:
        """Count the arithmetic operations of one device."""
        return 0

    def cost(self, costs: Costs, inputs: Sequence[Layout | None], outputs: Sequence[Layout]) -> float:
        """Return the solver's price for the op's `work` and for wasted memory. Traffic is priced separately."""
        results = sum(costs.wasting(own, x.dtype.itemsize) for x, own in zip(self.outputs, outputs))
        operands = sum(costs.wasting(own, x.dtype.itemsize) for x, own in zip(self.inputs, inputs) if own)
        return costs.working(self.work(inputs, outputs)) + results + READ * operands

    @property
    def remote_share(self) -> float:
        """The share of the op's `traffic` that comes from other devices."""
        return 1

    def scratch_bytes(self) -> int:
        """What it needs while it runs, beyond its operands and results."""
        return sum(each.size for each in self.traffic)

    @property
    def _class(self) -> Any:
        return type(self)

    @property
    def attributes(self) -> dict[str, Any]:
        """The fields that its own class adds."""
        return {name: getattr(self, name) for name in _own_fields(self._class)}

    @cached_property
    def key(self) -> Hashable:
        """Equal for ops that do the same to tensors of the same types."""
        return self._class, *self.attributes.values(), *(tensor.type for tensor in (*self.inputs, *self.outputs))

    def __str__(self) -> str:
        shown = [f"{name}={value}" for name, value in self.attributes.items() if value is not None]
        return self.kind + f"[{', '.join(shown)}]" * bool(shown)

    def __repr__(self) -> str:
        return f"<{self} at {self.source}>"

    @property
    def output(self) -> Tensor:
        (only,) = self.outputs
        return only

    @property
    def trips(self) -> int:
        """How often each body runs when the op runs once."""
        return 1

    @property
    def reads(self) -> tuple[Tensor, ...]:
        """The inputs, and what the bodies read from outside."""
        if not self.bodies:
            return self.inputs
        return (*self.inputs, *(tensor for body in self.bodies for tensor in body.captures))

    def but(self, **changes: Any) -> Self:
        """As `dataclasses.replace`, which would take a fifth of the planning time."""
        copy = object.__new__(type(self))
        copy.__dict__.update({name: self.__dict__[name] for name in _fields(self._class)}, **changes)
        return copy

    def recast(self, kind: type[Op]) -> Op:
        """Return a copy as an op of the class `kind`, which has the same fields."""
        return kind(**{name: getattr(self, name) for name in _fields(self._class)})


@functools.cache
def _fields(op: Any) -> tuple[str, ...]:
    return tuple(each.name for each in dataclasses.fields(op))


@functools.cache
def _own_fields(op: Any) -> tuple[str, ...]:
    return _fields(op)[len(_fields(Op)) :]


@dataclass(eq=False)
class Graph:
    """Ops in an order in which they can run."""

    inputs: tuple[Tensor, ...]
    ops: tuple[Op, ...]
    outputs: tuple[Tensor, ...]
    captures: tuple[Tensor, ...] = field(init=False)

    def __post_init__(self) -> None:
        own = {*self.inputs, *(tensor for op in self.ops for tensor in op.outputs)}
        read = (*(tensor for op in self.ops for tensor in op.reads), *self.outputs)
        self.captures = tuple(dict.fromkeys(tensor for tensor in read if tensor not in own))

    @cached_property
    def producers(self) -> dict[Tensor, Op]:
        """The op that defines each tensor, in this graph and in the bodies inside it."""
        return {tensor: op for op, _ in self.walk() for tensor in op.outputs}

    @cached_property
    def users(self) -> dict[Tensor, list[Op]]:
        """The ops that read each tensor, here and in the bodies. An op reads what its bodies capture."""
        users: dict[Tensor, list[Op]] = {}
        for op, _ in self.walk():
            for tensor in dict.fromkeys(op.reads):
                users.setdefault(tensor, []).append(op)
        return users

    def walk(self, trips: int = 1) -> Iterator[tuple[Op, int]]:
        """Every op, each before those of its bodies, with the number of times that it runs."""
        for op in self.ops:
            yield op, trips
            for body in op.bodies:
                yield from body.walk(trips * op.trips)

    def tensors(self) -> Iterator[Tensor]:
        yield from self.inputs
        for op in self.ops:
            yield from op.outputs
            for body in op.bodies:
                yield from body.tensors()


def needed(ops: Sequence[Op], results: Sequence[Tensor]) -> tuple[Op, ...]:
    """The ops that the results or an effect depend on."""
    live, kept = set(results), []
    for op in reversed(ops):
        if op.effectful or not live.isdisjoint(op.outputs):
            kept.append(op)
            live.update(op.reads)
    return tuple(reversed(kept))
