"""Collects ops into nested graphs."""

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
# Adds other ops in the place of one and returns their results, or returns `None` to keep it.
Rule = Callable[["Builder", Op], Sequence[Tensor] | None]
_CONSTANTS = (ops.Constant, ops.LargeConstant)


class Place(NamedTuple):
    """The equation of the user's program that an op does or serves."""

    name: str = ""
    source: Source = Source()
    origin: int = -1
    chunk: int = 0

    @classmethod
    def of(cls, op: Op) -> Place:
        return cls(op.name, op.source, op.origin, op.chunk)


@dataclass
class Scope:
    is_branch: bool = False
    ops: list[Op] = field(default_factory=list)
    known: dict[Hashable, tuple[Tensor, ...]] = field(default_factory=dict)

    def graph(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Graph:
        return Graph(tuple(inputs), tuple(self.ops), tuple(outputs))


class Builder:
    """`builder.add(ops.Transpose((1, 0)), [x], [Type((8, 4), x.dtype)])` appends an op and returns its results.

    New ops take their name and line from `place`, and are offered to the `canonicalizers` rules first.
    """

    def __init__(self, scale: Scale, canonicalizers: Sequence[Rule] = ()) -> None:
        self.scale, self.place, self._canonicalizers = scale, Place(), canonicalizers
        self.scopes = [Scope()]
        self.producers: dict[Tensor, Op] = {}
        self.values: dict[Tensor, np.ndarray] = {}
        self._constants: dict[Hashable, Tensor] = {}

    def add(self, op: Op, inputs: Sequence[Tensor], results: Sequence[Type]) -> Sequence[Tensor]:
        name, source, origin, chunk = self.place
        outputs = tuple(Tensor(tuple(map(int, shape)), dtype) for shape, dtype in results)
        place = {"name": name or op.kind, "source": source, "origin": origin, "chunk": chunk}
        return self.canonicalized(op.but(inputs=tuple(inputs), outputs=outputs, **({} if op.name else place)))

    def canonicalized(self, op: Op) -> Sequence[Tensor]:
        """Appends a finished op, or whatever simpler the rules make of it."""
        for rule in self._canonicalizers:
            if (simpler := rule(self, op)) is not None:
                return simpler
        return self.append(op)

    def append(self, op: Op) -> Sequence[Tensor]:
        """Constants go to the outermost graph, once for each value."""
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
        """The results of an op in the same graph that does the same to the same inputs."""
        is_pure = op.is_shareable and not op.effectful and not op.bodies
        return self.scopes[-1].known.get((op.key, op.inputs)) if is_pure else None

    def constant(self, value: Any) -> Tensor:
        """A NumPy value. Only a small one is known while planning."""
        value = np.asarray(value)
        if not self.scale.is_small(value.size):
            return self.large_constant(value, Type(value.shape, value.dtype))
        return self._constants.get(_content(value)) or self._new(
            ops.Constant(value), Type(value.shape, value.dtype)
        )

    def large_constant(self, value: Any, kind: Type) -> Tensor:
        return self._new(ops.LargeConstant(value), kind)

    def _new(self, op: Op, kind: Type) -> Tensor:
        made = op.but(outputs=(Tensor(*kind, parameter=True),), name="constant", source=self.place.source)
        return self.append(made)[0]

    def produced_by(self, tensor: Tensor, kind: type[AnOp]) -> AnOp | None:
        op = self.producers.get(tensor)
        return op if isinstance(op, kind) else None

    def applied(self, tensor: Tensor, *functions: str) -> ops.Elementwise | None:
        """The tensor's producer, if it applies one of these elementwise functions."""
        op = self.produced_by(tensor, ops.Elementwise)
        return op if op and op.function in functions else None

    def uniform_value(self, tensor: Tensor) -> np.ndarray | None:
        """The one value that all of the tensor is known to have."""
        while op := self.produced_by(tensor, ops.Broadcast) or self.produced_by(tensor, ops.Reshape):
            (tensor,) = op.inputs
        value = self.values.get(tensor)
        if value is None or not value.size or value.tobytes() != value.flat[0].tobytes() * value.size:
            return None
        return np.asarray(value.flat[0])

    @contextlib.contextmanager
    def scope(self, is_branch: bool = False) -> Iterator[Scope]:
        """The ops added meanwhile form a body."""
        self.scopes.append(Scope(is_branch))
        try:
            yield self.scopes[-1]
        finally:
            self.scopes.pop()

    @contextlib.contextmanager
    def at(self, place: Place) -> Iterator[None]:
        before, self.place = self.place, place
        try:
            yield
        finally:
            self.place = before

    def inline(
        self, body: Graph, inputs: Sequence[Tensor], captured: dict[Tensor, Tensor] | None = None
    ) -> list[Tensor]:
        """Adds copies of a body's ops, on these inputs. `captured` replaces tensors that it reads from outside."""
        env = (captured or {}) | dict(zip(body.inputs, inputs, strict=True))
        for op in body.ops:
            bodies = []
            for inner in op.bodies:
                with self.scope() as scope:
                    ports = [Tensor(*tensor.type) for tensor in inner.inputs]
                    bodies.append(scope.graph(ports, self.inline(inner, ports, env)))
            with self.at(Place.of(op)):
                operands = [env.get(tensor, tensor) for tensor in op.inputs]
                made = self.add(op.but(bodies=tuple(bodies)), operands, [tensor.type for tensor in op.outputs])
            env.update(zip(op.outputs, made))
        return [env.get(tensor, tensor) for tensor in body.outputs]


def _content(value: np.ndarray) -> Hashable:
    return value.dtype, value.shape, value.tobytes()
