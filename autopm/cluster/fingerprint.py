"""Digests of the parts of a program.

They do not depend on addresses, paths or hash order, so processes can compare them.
"""

from __future__ import annotations

import dataclasses
import enum
import hashlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core
from jax.sharding import Mesh

import planner
from autopm import compat
from autopm.runtime.blocks import is_key
from autopm.settings import Settings
from planner.ir import ops
from planner.ir.graph import Graph, Op
from planner.ir.primitive import Primitive
from planner.ir.tensor import Tensor


class Part(NamedTuple):
    """One part of a program.

    Attributes:
        label: What to call it in an error message.
        digest: A hash of its contents.
    """

    label: str
    digest: str


def digest(value: Any) -> str:
    return hashlib.sha256(repr(_plain(value)).encode()).hexdigest()[:20]


def fingerprint(settings: Settings, graph: Graph, constants: Sequence[Any] = ()) -> list[Part]:
    """Returns the parts of a program.

    Causes come before effects, so the first part that differs is the one to report.
    """
    target, devices = settings.target, settings.devices
    options = {
        "halo": target.halo,
        "reach": target.reach,
        "memory_limit": settings.memory_limit,
        "fft": settings.fft,
        "kernels": settings.kernels,
        "compiler_options": settings.compiler_options,
        "strict": settings.strict,
        "layout": target.real_space,
    }
    parts = [Part(f"the mesh {settings.mesh}", digest(settings.mesh))]
    if isinstance(devices, Mesh):
        parts.append(Part("the order of the mesh's devices", digest(devices.device_ids)))
    parts += [Part(f"the option {name}={value!r}", digest(value)) for name, value in options.items()]
    parts += [Part(f"an input {tensor}", digest(str(tensor))) for tensor in graph.inputs]
    parts += [Part(f"the values of a constant of shape {np.shape(each)}", digest(each)) for each in constants]
    return [*parts, *_steps(graph, {})]


def _steps(graph: Graph, numbers: dict[Tensor, int]) -> Iterator[Part]:
    """Yields a part for each op. Tensors are identified by `numbers`, which counts them in order of appearance."""

    def named(tensors: Sequence[Tensor]) -> list[Any]:
        return [(numbers.setdefault(tensor, len(numbers)), str(tensor), tensor.layout) for tensor in tensors]

    yield Part("the layouts of the inputs", digest(named(graph.inputs)))
    for op in graph.ops:
        yield Part(_label(op), digest((op.kind, named(op.inputs), named(op.outputs), op.attributes)))
        for body in op.bodies:
            yield from _steps(body, numbers)
    yield Part("the results", digest(named(graph.outputs)))


def _label(op: Op) -> str:
    if isinstance(op, ops.Constant) and not op.output.ndim:
        return f"the constant {op.value} at {op.source}"
    return f"{op.name} at {op.source}"


def _plain(value: Any) -> Any:
    """Converts a value to built-in types with a stable `repr`.

    An object of an unknown class becomes its class name.
    """
    if value is None or isinstance(value, str | bytes | int | float | complex | enum.Enum | np.dtype):
        return repr(value)
    if isinstance(value, jax.core.Tracer) or (isinstance(value, jax.Array) and not value.is_fully_addressable):
        return value.shape
    if isinstance(value, jax.Array) and is_key(value.dtype):
        return _plain(jax.random.key_data(value))
    if isinstance(value, jax.Array | np.ndarray | np.generic):
        data = np.ascontiguousarray(value)
        return value.shape, value.dtype.name, hashlib.sha256(data.ravel().view(np.uint8).data).hexdigest()
    if isinstance(value, dict):
        return sorted(repr(_plain(item)) for item in value.items())
    if isinstance(value, set | frozenset):
        return sorted(repr(_plain(item)) for item in value)
    if isinstance(value, tuple | list):
        return [_plain(item) for item in value]
    if isinstance(value, core.Primitive):
        return value.name
    if isinstance(value, Primitive):
        return _plain([value.name, value.params])
    if isinstance(value, Op):
        return _plain([value.kind, value.attributes])
    if isinstance(value, core.Literal):
        return _plain(value.val)
    if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
        jaxpr, consts = compat.opened(value)
        return _plain([consts, *((each.primitive, each.invars, each.params) for each in jaxpr.eqns)])
    if dataclasses.is_dataclass(value) and type(value).__module__.partition(".")[0] == planner.__name__:
        return [_plain(getattr(value, field.name)) for field in dataclasses.fields(value)]
    return type(value).__name__
