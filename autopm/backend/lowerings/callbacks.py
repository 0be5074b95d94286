"""The ops that call the host or check a value. They record a failure in the emitter's status."""

from __future__ import annotations

from collections.abc import Sequence

import jax
from jax import Array

from autopm.backend.lowerings import operators
from autopm.backend.registry import Scope, lowering
from autopm.runtime import host
from planner.ir import ops


@lowering(ops.Callback, with_scope=True)
def callback(scope: Scope, op: ops.Callback, *blocks: Array) -> list[Array]:
    emitter = scope.emitter
    assert emitter.status is not None
    operands = [(block, tensor.layout) for block, tensor in zip(blocks[: op.operands], op.inputs)]
    label, kept = f"{op.source}: {op.name}", emitter.fetched.get(op.outputs[0], ())
    types = [jax.ShapeDtypeStruct(*each) for each in op.types]
    emitter.status, ticket, results = host.call_once(
        op.function, label, emitter.status, operands, types, op.direct, kept, scope.settings.mesh
    )
    return [ticket, *results]


@lowering(ops.FromHost)
def from_host(op: ops.FromHost, ticket: Array, *_: Array) -> Array:
    return host.deliver(ticket, op.index, op.output.layout, op.output.dtype)


@lowering(ops.HostOperator, with_scope=True)
def host_operator(scope: Scope, op: ops.HostOperator, *blocks: Array) -> Sequence[Array]:
    emitter = scope.emitter
    assert emitter.status is not None
    emitter.status, results = operators.host_operator(op, emitter.status, *blocks)
    return results


@lowering(ops.Check, with_scope=True)
def check(scope: Scope, op: ops.Check, *blocks: Array) -> Sequence[Array]:
    emitter = scope.emitter
    assert emitter.status is not None
    emitter.status = host.status_after_check(blocks[0], str(op.finding), emitter.status)
    return blocks
