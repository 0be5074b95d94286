"""Scans, while loops and branches. Each passes the status of the checks and callbacks through its bodies."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from autopm.backend.registry import Scope, lowering
from autopm.runtime import host
from planner.ir import ops


@lowering(ops.Scan, with_scope=True)
def scan(scope: Scope, op: ops.Scan, *blocks: Array) -> list[Array]:
    emitter, carries = scope.emitter, op.carries
    stops_early = emitter.stops_scans and emitter.status is not None

    def body(state: tuple[Array | None, list[Array]], xs: list[Array]) -> tuple[Any, list[Array]]:
        fetched = None if stops_early else carries
        status, results = emitter.run_from(state[0], op.bodies[0], [*state[1], *xs], scope.env, fetched)
        return (status, results[:carries]), results[carries:]

    start, xs = (emitter.status, list(blocks[:carries])), list(blocks[carries:])
    if stops_early:
        ys = [emitter.blank(tensor) for tensor in op.outputs[carries:]]
        (emitter.status, state), ys = _scan_until_failure(body, start, xs, ys, op.length, op.reverse)
    else:
        (emitter.status, state), ys = lax.scan(body, start, xs, op.length, op.reverse, op.unroll)
    return [*state, *ys]


def _scan_until_failure(
    body: Callable[..., Any], start: Any, xs: list[Array], ys: list[Array], length: int, reverse: bool
) -> tuple[Any, list[Array]]:
    """Like `lax.scan`, but stops once the status, which is the first part of the carry, reports a failure."""

    def iteration(loop: tuple[Array, Any, list[Array]]) -> tuple[Array, Any, list[Array]]:
        count, state, ys = loop
        at = length - 1 - count if reverse else count
        state, outputs = body(state, [lax.dynamic_index_in_dim(x, at, keepdims=False) for x in xs])
        ys = jax.tree.map(lambda y, new: lax.dynamic_update_index_in_dim(y, new, at, 0), ys, outputs)
        return count + 1, state, ys

    def continues(loop: tuple[Array, Any, list[Array]]) -> Array:
        count, (status, _), _ = loop
        return (count < length) & host.is_ok(status)

    return lax.while_loop(continues, iteration, (jnp.zeros((), np.int32), start, ys))[1:]


@lowering(ops.While, with_scope=True)
def while_loop(scope: Scope, op: ops.While, *blocks: Array) -> list[Array]:
    (emitter, env), (test, body) = scope, op.bodies
    if emitter.status is None:
        return lax.while_loop(
            lambda state: emitter.run(test, state, env)[0], lambda state: emitter.run(body, state, env), [*blocks]
        )

    # The test may call the host too. It runs at the end of the body, from where it can pass its status on.
    def tested(status: Any, state: list[Array]) -> tuple[Array, Any, list[Array]]:
        status, (continues,) = emitter.run_from(status, test, state, env)
        return continues & host.is_ok(status), status, state

    _, emitter.status, state = lax.while_loop(
        lambda loop: loop[0],
        lambda loop: tested(*emitter.run_from(loop[1], body, loop[2], env)),
        tested(emitter.status, [*blocks]),
    )
    return state


@lowering(ops.Cond, with_scope=True)
def cond(scope: Scope, op: ops.Cond, index: Array, *_: Array) -> list[Array]:
    emitter, env = scope
    branches = [lambda body=body: emitter.run_from(emitter.status, body, (), env) for body in op.bodies]
    emitter.status, results = lax.switch(index, branches)
    return results
