"""Graphs, and the base class of all ops. The body of a loop or branch may read tensors of the graphs around it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Collection, Hashable, Iterator, Sequence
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
    """One operation of a program. A subclass adds its own attributes: `Transpose((1, 0), inputs=(x,),
    outputs=(y,))`.

    Attributes:
        inputs: Its operands.
        outputs: Its results.
        bodies: The graphs inside a loop, a branch or a kernel launch.
        name: What the user would call it, such as "rfftn".
        source: The line of the user's program that it comes from.
        origin: The number of the traced equation that it comes from, or -1.
        chunk: The chunk id that the user gave to that part of the program.
        effectful: Whether it must run even if nothing reads its results.
        note: A remark that the plan shows next to it.
        implementation: The name of the placement that the solver chose. This field and the next two are set when
            the graph is given layouts.
        implementation_index: The position of that placement among those that the solver considered.
        traffic: What it sends each time that it runs.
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

    # The name of its class in saved plans.
    kind: ClassVar[str]
    # The planner adds it on behalf of one of the user's ops.
    is_auxiliary: ClassVar[bool] = False
    # It only holds values or passes them on. It does no work, so replicating it is never reported.
    is_passive: ClassVar[bool] = False
    # It runs on whole sharded arrays, outside `shard_map`.
    is_global: ClassVar[bool] = False
    # It calls Python code on the host.
    calls_host: ClassVar[bool] = False
    # It can be given more rows and still computes the same for each: it ignores their count and position.
    is_resizable: ClassVar[bool] = False
    # Two such ops with equal attributes and inputs may be merged into one.
    is_shareable: ClassVar[bool] = True
    # XLA can fuse it into the op that reads its result, which is then never stored.
    is_fusible: ClassVar[bool] = False
    # It only changes how elements are indexed, so recomputing it costs nothing.
    is_relabelling: ClassVar[bool] = False
    # XLA fuses the fusible producers of its operands into it.
    absorbs_operands: ClassVar[bool] = False
    # Its results reuse the buffers of operands that nothing reads afterwards.
    works_in_place: ClassVar[bool] = False
    # Only one of its bodies runs, as with the branches of a `cond`.
    runs_one_body: ClassVar[bool] = False

    def dims(self) -> Dims | None:
        """Return how the op can be split. With `None` it runs whole, unless its class has its own strategy."""
        return None

    @property
    def can_split(self) -> bool:
        """Whether it has any way to run on split tensors. A class with its own strategy sets this to true."""
        return self.dims() is not None

    @property
    def is_collective(self) -> bool:
        """Whether the op communicates with other devices. In a finished plan only such ops have `traffic`."""
        return self.is_global or self.calls_host

    @cached_property
    def einsum(self) -> Einsum | None:
        """Its `dims()`, if they are an `Einsum`."""
        return dims if isinstance(dims := self.dims(), Einsum) else None

    @property
    def works_by_rows(self) -> bool:
        """Whether, in its present layouts, a particle region can compute it one row at a time."""
        return False

    def type_faults(self) -> Iterator[str]:
        """Yield whatever is wrong with the types of its tensors, if it is of a class that the verifier lacks."""
        yield from ()

    def batched(self) -> Op | None:
        """Return the op that `vmap` over a new first dimension of all tensors would give, if there is one."""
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
        """Return the memory that it needs while it runs, besides its operands and results."""
        return sum(each.size for each in self.traffic)

    @property
    def in_place_results(self) -> Collection[Tensor] | None:
        """The outputs that its kernels write into the buffer of an input, or `None` if that is up to XLA."""
        return None

    @property
    def _class(self) -> Any:
        return type(self)

    @property
    def attributes(self) -> dict[str, Any]:
        """The fields that its class adds to those of `Op`, by name."""
        return {name: getattr(self, name) for name in _own_fields(self._class)}

    @cached_property
    def key(self) -> Hashable:
        """A value that is equal for ops that do the same thing to tensors of the same types."""
        return self._class, *self.attributes.values(), *(tensor.type for tensor in (*self.inputs, *self.outputs))

    def __str__(self) -> str:
        shown = [f"{name}={value}" for name, value in self.attributes.items() if value is not None]
        return self.kind + f"[{', '.join(shown)}]" * bool(shown)

    def __repr__(self) -> str:
        return f"<{self} at {self.source}>"

    @property
    def output(self) -> Tensor:
        """The result of an op that has exactly one."""
        (only,) = self.outputs
        return only

    @property
    def trips(self) -> int:
        """The trip count: how many times each body runs when the op runs once."""
        return 1

    @property
    def reads(self) -> tuple[Tensor, ...]:
        """Its inputs, and the tensors that its bodies capture from outside."""
        if not self.bodies:
            return self.inputs
        return (*self.inputs, *(tensor for body in self.bodies for tensor in body.captures))

    def but(self, **changes: Any) -> Self:
        """Return a copy with some fields changed. `dataclasses.replace` would take a fifth of planning time."""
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
    """A list of ops, in an order in which they can run.

    Attributes:
        inputs: Its parameters.
        ops: Its ops. Each reads only inputs, captures and the results of earlier ops.
        outputs: What it returns.
        captures: The tensors that it reads from the graphs around it.
    """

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
        """Yield every op with the number of times that it runs. An op comes before the ops of its bodies."""
        for op in self.ops:
            yield op, trips
            for body in op.bodies:
                yield from body.walk(trips * op.trips)

    def nested_graphs(self) -> list[Graph]:
        """Return this graph and all the bodies inside it, at any depth."""
        return [self, *(body for op, _ in self.walk() for body in op.bodies)]

    def tensors(self) -> Iterator[Tensor]:
        """Yield every tensor that this graph or one of its bodies defines."""
        yield from self.inputs
        for op in self.ops:
            yield from op.outputs
            for body in op.bodies:
                yield from body.tensors()


def needed(ops: Sequence[Op], results: Sequence[Tensor]) -> tuple[Op, ...]:
    """Return the ops that have an effect, or that an effect or one of the results depends on."""
    live, kept = set(results), []
    for op in reversed(ops):
        if op.effectful or not live.isdisjoint(op.outputs):
            kept.append(op)
            live.update(op.reads)
    return tuple(reversed(kept))
