"""Tensors and ops. A body may read the tensors of the graphs around it."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from planner.layout import Layout, Shape
from planner.signature import Scan, Signature, Traffic, While

# Nothing says how often a while loop turns; costs and totals assume this many times.
WHILE_TRIPS = 10


class Source(NamedTuple):
    file: str = ""
    line: int = 0

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}" if self.file else "<unknown>"


@dataclass(eq=False, slots=True)
class Tensor:
    """`dtype` has a `name` and an `itemsize`. Only the tensors of a rewritten graph have a layout."""

    shape: Shape
    dtype: Any
    layout: Layout = None  # type: ignore[assignment]
    annotated: bool = False
    parameter: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def local_bytes(self) -> int:
        return self.layout.local_size * self.dtype.itemsize

    def __str__(self) -> str:
        name = self.dtype.name
        for word, letter in (("float", "f"), ("complex", "c"), ("uint", "u"), ("int", "i")):
            name = name.replace(word, letter)
        return f"{name}[{','.join(map(str, self.shape))}]"


@dataclass(eq=False, slots=True)
class Op:
    """`kind` selects the lowering, which alone reads `params`; `name` is what the user would call it.

    `origin` numbers the traced equation that it came from. An op `is_global` if it runs on whole
    sharded arrays, between per-device programs. The rewriter fills in the fields after that one.
    """

    kind: str
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    signature: Signature | None = None
    params: dict[str, Any] = field(default_factory=dict)
    bodies: tuple[Graph, ...] = ()
    name: str = ""
    source: Source = field(default_factory=Source)
    origin: int = -1
    chunk: int = 0
    effectful: bool = False
    note: str = ""
    is_global: bool = False
    implementation: str = ""
    implementation_index: int = 0
    traffic: tuple[Traffic, ...] = ()

    @property
    def output(self) -> Tensor:
        (only,) = self.outputs
        return only

    @property
    def trips(self) -> int:
        """How often each body runs when the op runs once."""
        if isinstance(self.signature, Scan):
            return self.signature.length
        return WHILE_TRIPS if isinstance(self.signature, While) else 1

    @property
    def reads(self) -> tuple[Tensor, ...]:
        """The inputs, and what the bodies read from outside."""
        if not self.bodies:
            return self.inputs
        return (*self.inputs, *(tensor for body in self.bodies for tensor in body.captures))

    def but(self, **changes: Any) -> Op:
        return replace(self, **changes)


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
