"""Builds graphs op by op, including the bodies of loops and branches."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np

from planner.ir import ops
from planner.ir.graph import Graph, Op
from planner.ir.tensor import Source, Tensor, Type
from planner.sharding.scale import Scale

AnOp = TypeVar("AnOp", bound=Op)
# A rewrite rule. It adds ops that replace the given one and returns their results, or returns `None` to keep it.
Rule = Callable[["Builder", Op], Sequence[Tensor] | None]
_CONSTANTS = (ops.Constant, ops.LargeConstant)


class Place(NamedTuple):
    """The equation of the user's program that an op comes from. Each op has these as fields of its own.

    Attributes:
        name: What the user would call the operation.
        source: The line of the user's program.
        origin: The number of the traced equation.
        chunk: The `chunk_id` that the user gave to that part of the program.
    """

    name: str = ""
    source: Source = Source()
    origin: int = -1
    chunk: int = 0

    @classmethod
    def of(cls, op: Op) -> Place:
        return cls(op.name, op.source, op.origin, op.chunk)


@dataclass
class Scope:
    """One graph or body while it is being built.

    Attributes:
        is_branch: Whether it is a branch of a `cond`.
        ops: The ops so far.
        known: The results of the pure ops so far, by what the op does and its inputs.
    """

    is_branch: bool = False
    ops: list[Op] = field(default_factory=list)
    known: dict[Hashable, tuple[Tensor, ...]] = field(default_factory=dict)

    def graph(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Graph:
        return Graph(tuple(inputs), tuple(self.ops), tuple(outputs))


class Builder:
    """Collects ops into a graph. `make.py` has shorthands that also work out the types of the results.

        (y,) = builder.add(ops.Transpose((1, 0)), [x], [Type((8, 4), x.dtype)])

    Each new op is first offered to the `canonicalizers`, which may replace it with something simpler.

    Attributes:
        scale: Which sizes count as small and as large in this program.
        place: Where new ops are said to come from.
        scopes: The graphs being built, from the outermost to the body that new ops go into.
        producers: The op that defines each tensor so far.
        values: The value of each small constant.
    """

    def __init__(self, scale: Scale, canonicalizers: Sequence[Rule] = ()) -> None:
        self.scale, self.place, self._canonicalizers = scale, Place(), canonicalizers
        self.scopes = [Scope()]
        self.producers: dict[Tensor, Op] = {}
        self.values: dict[Tensor, np.ndarray] = {}
        self._constants: dict[Hashable, Tensor] = {}

    def add(self, op: Op, inputs: Sequence[Tensor], results: Sequence[Type]) -> Sequence[Tensor]:
        """Adds an op with these inputs, and returns its new results, which have these types."""
        name, source, origin, chunk = self.place
        outputs = tuple(Tensor(tuple(map(int, shape)), dtype) for shape, dtype in results)
        place = {"name": name or op.kind, "source": source, "origin": origin, "chunk": chunk}
        return self.canonicalized(op.but(inputs=tuple(inputs), outputs=outputs, **({} if op.name else place)))

    def canonicalized(self, op: Op) -> Sequence[Tensor]:
        """Adds an op that has its inputs and outputs already, or whatever the canonicalizers replace it with."""
        for rule in self._canonicalizers:
            if (simpler := rule(self, op)) is not None:
                return simpler
        return self.append(op)

    def append(self, op: Op) -> Sequence[Tensor]:
        """Adds an op as it is. Constants go into the outermost graph, where each value is defined only once."""
        scope = self.scopes[-1]
        if isinstance(op, _CONSTANTS):
            scope, key = self.scopes[0], _content(op.value) if isinstance(op, ops.Constant) else id(op.value)
            if self._constants.setdefault(key, op.output) is not op.output:
                return (self._constants[key],)
            if isinstance(op, ops.Constant):
                self.values[op.output] = op.value
        elif op.is_shareable and not op.effectful and not op.bodies:
            scope.known.setdefault((op.key, op.inputs), op.outputs)
        scope.ops.append(op)
        self.producers.update(dict.fromkeys(op.outputs, op))
        return op.outputs

    def earlier(self, op: Op) -> tuple[Tensor, ...] | None:
        """The results of an earlier op in the same scope that does the same to the same inputs, if any."""
        is_pure = op.is_shareable and not op.effectful and not op.bodies
        return self.scopes[-1].known.get((op.key, op.inputs)) if is_pure else None

    def constant(self, value: Any) -> Tensor:
        """A constant with this NumPy value. Passes can see the value only if it is small."""
        value = np.asarray(value)
        if not self.scale.is_small(value.size):
            return self.large_constant(value, Type(value.shape, value.dtype))
        return self._constants.get(_content(value)) or self._add_constant(
            ops.Constant(value), Type(value.shape, value.dtype)
        )

    def large_constant(self, value: Any, kind: Type) -> Tensor:
        """A constant that will become an argument of the program, so that it can be sharded."""
        return self._add_constant(ops.LargeConstant(value), kind)

    def _add_constant(self, op: Op, kind: Type) -> Tensor:
        constant = op.but(outputs=(Tensor(*kind, parameter=True),), name="constant", source=self.place.source)
        return self.append(constant)[0]

    def produced_by(self, tensor: Tensor, kind: type[AnOp]) -> AnOp | None:
        """The tensor's producer, if it is of this class."""
        op = self.producers.get(tensor)
        return op if isinstance(op, kind) else None

    def applied(self, tensor: Tensor, *functions: str) -> ops.Elementwise | None:
        """The tensor's producer, if it applies one of these elementwise functions."""
        op = self.produced_by(tensor, ops.Elementwise)
        return op if op and op.function in functions else None

    def uniform_value(self, tensor: Tensor) -> np.ndarray | None:
        """The value of the tensor's elements, if they are known to be all the same."""
        while op := self.produced_by(tensor, ops.Broadcast) or self.produced_by(tensor, ops.Reshape):
            (tensor,) = op.inputs
        value = self.values.get(tensor)
        return np.asarray(value.flat[0]) if value is not None and is_uniform(value) else None

    @contextlib.contextmanager
    def scope(self, is_branch: bool = False) -> Iterator[Scope]:
        """Ops that are added inside the block go into a new body. `Scope.graph` finishes it."""
        self.scopes.append(Scope(is_branch))
        try:
            yield self.scopes[-1]
        finally:
            self.scopes.pop()

    @contextlib.contextmanager
    def at(self, place: Place) -> Iterator[None]:
        """Ops that are added inside the block are said to come from this place."""
        before, self.place = self.place, place
        try:
            yield
        finally:
            self.place = before

    def inline(
        self, body: Graph, inputs: Sequence[Tensor], captured: dict[Tensor, Tensor] | None = None
    ) -> list[Tensor]:
        """Adds copies of a body's ops on these inputs, and returns the copies of its outputs.

        `captured` gives replacements for tensors that the body reads from outside.
        """
        replacements = (captured or {}) | dict(zip(body.inputs, inputs, strict=True))
        for op in body.ops:
            bodies = []
            for inner in op.bodies:
                with self.scope() as scope:
                    ports = [Tensor(*tensor.type) for tensor in inner.inputs]
                    bodies.append(scope.graph(ports, self.inline(inner, ports, replacements)))
            with self.at(Place.of(op)):
                operands = [replacements.get(tensor, tensor) for tensor in op.inputs]
                results = self.add(op.but(bodies=tuple(bodies)), operands, [tensor.type for tensor in op.outputs])
            replacements.update(zip(op.outputs, results))
        return [replacements.get(tensor, tensor) for tensor in body.outputs]


def _content(value: np.ndarray) -> Hashable:
    return value.dtype, value.shape, value.tobytes()


def is_uniform(value: np.ndarray) -> bool:
    """Whether an array has elements, and all of them have the same bits."""
    return bool(value.size) and value.tobytes() == value.flat[0].tobytes() * value.size
