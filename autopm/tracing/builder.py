"""Collects ops into nested graphs. An op that repeats an earlier one of its graph is not added again."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from autopm.rules.registry import Type
from autopm.runtime.blocks import is_key
from autopm.settings import Settings
from planner.findings import Finding
from planner.graph import Graph, Op, Source, Tensor
from planner.scale import Scale
from planner.signature import Signature


@dataclass
class Scope:
    is_branch: bool = False
    ops: list[Op] = field(default_factory=list)
    known: dict[Hashable, tuple[Tensor, ...]] = field(default_factory=dict)

    def graph(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Graph:
        return Graph(tuple(inputs), tuple(self.ops), tuple(outputs))


class Builder:
    """Ops take their `name`, `source`, `origin` and `chunk` from the builder's at the time."""

    def __init__(self, settings: Settings, scale: Scale) -> None:
        self.settings, self.scale = settings, scale
        self.name, self.source, self.origin, self.chunk = "", Source(), -1, 0
        self.decomposing = False
        self.scopes = [Scope()]
        self.makers: dict[Tensor, Op] = {}
        self.values: dict[Tensor, np.ndarray] = {}
        self.lifted: dict[int, tuple[Tensor, Any]] = {}
        self.findings: list[Finding] = []
        self.repeats: Any = None  # a jaxpr whose effects have happened, and which this program runs again

    def add(
        self,
        kind: str,
        inputs: Sequence[Tensor],
        results: Sequence[Type],
        signature: Signature | None,
        params: dict[str, Any] | None = None,
        **fields: Any,
    ) -> tuple[Tensor, ...]:
        params, scope = params or {}, self.scopes[-1]
        key = None
        if not fields.get("effectful") and not fields.get("bodies") and kind != "barrier":
            key = hashable((kind, tuple(inputs), tuple(results), signature, params))
            if key in scope.known:
                return scope.known[key]
        outputs = tuple(Tensor(tuple(map(int, shape)), dtype) for shape, dtype in results)
        where = {"name": self.name or kind, "source": self.source, "origin": self.origin, "chunk": self.chunk}
        op = Op(kind, tuple(inputs), outputs, signature, params, **{**where, **fields})
        scope.ops.append(op)
        self.makers.update(dict.fromkeys(outputs, op))
        if key is not None:
            scope.known[key] = outputs
        return outputs

    def constant(self, value: Any) -> Tensor:
        """Small constants are part of the program; the others become its arguments, placed block by block."""
        on_host = not isinstance(value, jax.Array) or (value.is_fully_addressable and not is_key(value.dtype))
        if not on_host or not self.scale.is_small(np.size(value)):
            if id(value) not in self.lifted:
                kind = jax.typeof(value)
                self.lifted[id(value)] = Tensor(kind.shape, kind.dtype, parameter=True), value
            return self.lifted[id(value)][0]
        value = np.asarray(value)
        outermost, key = self.scopes[0], (value.dtype, value.shape, value.tobytes())
        if key not in outermost.known:
            tensor = Tensor(value.shape, value.dtype, parameter=True)
            op = Op("constant", (), (tensor,), None, {"value": value}, name="constant", source=self.source)
            outermost.ops.append(op)
            outermost.known[key], self.values[tensor], self.makers[tensor] = (tensor,), value, op
        return outermost.known[key][0]

    def folded(self, fn: Callable[..., Any], inputs: Sequence[Tensor], result: Type) -> Tensor | None:
        """The result as a constant, if it is small and NumPy can work it out now."""
        if not self.scale.is_small(int(np.prod(result.shape))) or not all(t in self.values for t in inputs):
            return None
        with np.errstate(all="ignore"):
            value = np.asarray(fn(*(self.values[tensor] for tensor in inputs))).astype(result.dtype)
        return self.constant(np.broadcast_to(value, result.shape))

    def made_by(self, tensor: Tensor, kind: str) -> Op | None:
        op = self.makers.get(tensor)
        return op if op and op.kind == kind else None

    def uniform_value(self, tensor: Tensor) -> np.ndarray | None:
        """The one value that all of the tensor is known to have."""
        while op := self.made_by(tensor, "broadcast") or self.made_by(tensor, "reshape"):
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


def type_of(value: Any) -> Type:
    return Type(tuple(value.shape), value.dtype)


def hashable(value: Any) -> Hashable:
    """A stand-in that is equal for equal values; what cannot be hashed is equal only to itself."""
    if isinstance(value, dict):
        return tuple((name, hashable(item)) for name, item in value.items())
    try:
        hash(value)
    except TypeError:
        return tuple(map(hashable, value)) if isinstance(value, tuple | list) else id(value)
    return value
