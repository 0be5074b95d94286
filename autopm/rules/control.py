"""Calls are inlined; loops and branches become ops with bodies, which read what is around them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from autopm import compat
from autopm.rules.registry import Equation, Type, lowering, rule
from autopm.tracing import ops, unchunk
from autopm.tracing.builder import Builder, type_of
from autopm.tracing.importer import expand, inline
from autopm.tracing.widening import OPAQUE_KINDS
from planner.graph import Graph, Op, Tensor
from planner.signature import Cond, Scan, Signature, While
from planner.views import MAX_WIDTH


@rule("jit", "closed_call", "core_call", "eval_jaxpr", how="inlined", always=True)
@rule(
    "custom_jvp_call", "custom_vjp_call", "custom_vmap_call", how="inlined, after any differentiation", always=True
)
def call(builder: Builder, equation: Equation) -> list[Tensor]:
    params = equation.params
    return inline(
        builder, next(params[key] for key in ("call_jaxpr", "jaxpr", "call") if key in params), equation.inputs
    )


@rule("remat2", how="inlined; a recomputation stays one", always=True)
def checkpoint(builder: Builder, equation: Equation) -> list[Tensor]:
    inputs, prevent = list(equation.inputs), equation.params["prevent_cse"]
    if equation.params["differentiated"] and prevent:
        held = [i for i, t in enumerate(inputs) if t not in builder.values and (prevent is True or prevent[i])]
        for i, tensor in zip(held, _barrier(builder, [inputs[i] for i in held])):
            inputs[i] = tensor
    return inline(builder, equation.params["jaxpr"], inputs)


@rule("optimization_barrier", how="kept", always=True)
def optimization_barrier(builder: Builder, equation: Equation) -> tuple[Tensor, ...]:
    return _barrier(builder, equation.inputs)


def _barrier(builder: Builder, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    return builder.add("barrier", tensors, list(map(type_of, tensors)), None)


@lowering("barrier")
def lower_barrier(_: Op, *blocks: Array) -> list[Array]:
    return list(lax.optimization_barrier(blocks))


@rule("custom_linear_solve", how="its solver is inlined")
def linear_solve(builder: Builder, equation: Equation) -> list[Tensor]:
    lengths = equation.params["const_lengths"]
    first = lengths.matvec + lengths.vecmat
    inputs = [*equation.inputs[first : first + lengths.solve], *equation.inputs[sum(lengths) :]]
    return inline(builder, equation.params["jaxprs"].solve, inputs)


@rule("maybe_set", "select_if_vmap", "vprim", how="Equinox's own implementation is inlined")
def by_implementation(builder: Builder, equation: Equation) -> list[Tensor]:
    types = (jax.ShapeDtypeStruct(tensor.shape, tensor.dtype) for tensor in equation.inputs)
    jaxpr = compat.trace(lambda *args: equation.primitive.impl(*args, **equation.params), *types)
    return inline(builder, jaxpr, equation.inputs, own=True)


def _fresh(types: Sequence[Tensor | Type]) -> list[Tensor]:
    return [Tensor(each.shape, each.dtype) for each in types]


def _nested(
    builder: Builder,
    kind: str,
    inputs: Sequence[Tensor],
    bodies: Sequence[Graph],
    results: Sequence[Type],
    signature: Signature,
    **params: Any,
) -> tuple[Tensor, ...]:
    effectful = any(op.effectful for body in bodies for op in body.ops)
    return builder.add(kind, inputs, results, signature, params, bodies=tuple(bodies), effectful=effectful)


@rule("cond", how="each branch is planned; the predicate is the same on all devices")
def cond(builder: Builder, equation: Equation) -> Sequence[Tensor]:
    (index, *operands), branches = equation.inputs, equation.params["branches"]
    if equation.params.get("branches_platforms"):
        platforms = equation.params["branches_platforms"]
        platform = {"gpu": "cuda"}.get(builder.settings.platform, builder.settings.platform)
        fitting = (b for b, own in zip(branches, platforms) if own is None or platform in own)
        return inline(builder, next(fitting), operands)
    if index in builder.values:
        return inline(builder, branches[min(max(int(builder.values[index]), 0), len(branches) - 1)], operands)
    bodies = []
    for branch in branches:
        with builder.scope(is_branch=True) as scope:
            bodies.append(scope.graph((), inline(builder, branch, operands)))
    return _nested(builder, "cond", [index], bodies, equation.results, Cond())


@rule("while", how="a carry keeps one layout; the predicate is the same on all devices")
def while_loop(builder: Builder, equation: Equation) -> tuple[Tensor, ...]:
    params, inputs = equation.params, equation.inputs
    first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

    def going(carries: Sequence[Tensor]) -> Tensor:
        return inline(builder, params["cond_jaxpr"], [*inputs[:first], *carries])[0]

    with builder.scope() as scope:
        flags = going(carries := _fresh(inputs[second:]))
        test = scope.graph(carries, expand(builder, jnp.any, flags) if flags.ndim else [flags])
    with builder.scope() as scope:
        carries = _fresh(inputs[second:])
        results = inline(builder, params["body_jaxpr"], [*inputs[first:second], *carries])
        if flags.ndim:  # under vmap, each member of the batch stops in its own time
            results = [expand(builder, _if_going, going(carries), *pair)[0] for pair in zip(results, carries)]
        step = scope.graph(carries, results)
    return _nested(builder, "while", inputs[second:], [test, step], equation.results, While())


def _if_going(going: Array, new: Array, old: Array) -> Array:
    return lax.select(lax.broadcast_in_dim(going, new.shape, range(going.ndim)), new, old)


@rule("scan", how="a carry keeps one layout; a scan over chunks of particles is inlined over all of them")
def scan(builder: Builder, equation: Equation) -> Sequence[Tensor] | None:
    params, length = equation.params, equation.params["length"]
    fixed, count = compat.scan_arity(params)
    consts, carries, xs = (
        equation.inputs[:fixed],
        equation.inputs[fixed : fixed + count],
        equation.inputs[fixed + count :],
    )
    if length == 0:
        return [*carries, *(builder.add("empty", [], [result], None)[0] for result in equation.results[count:])]
    if length == 1:
        firsts = [ops.reshape(builder, x, x.shape[1:]) for x in xs]
        results = inline(builder, params["jaxpr"], [*consts, *carries, *firsts])
        return [ops.reshape(builder, made, result.shape) for made, result in zip(results, equation.results)]

    # Carries that only pass through, and xs that are the same each time, are read from outside.
    steady: dict[int, Tensor] = {}
    for i, x in enumerate(xs, count):
        if (value := builder.uniform_value(x)) is not None:
            steady[i] = ops.broadcast(builder, builder.constant(value), x.shape[1:], ())
        elif (spread := builder.made_by(x, "broadcast")) and 0 not in spread.params["dims"]:
            steady[i] = ops.broadcast(
                builder, spread.inputs[0], x.shape[1:], [d - 1 for d in spread.params["dims"]]
            )
    steady |= {i: carries[i] for i in range(count) if _forwarded(params["jaxpr"], i) == fixed + i}
    given = [*carries, *xs]
    ports = _fresh([*carries, *(Type(x.shape[1:], x.dtype) for x in xs)])
    varying = [i for i in range(len(ports)) if i not in steady]
    kept = [i for i in range(len(equation.results)) if i >= count or i not in steady]
    with builder.scope() as scope:
        results = inline(
            builder, params["jaxpr"], [*consts, *(steady.get(i, port) for i, port in enumerate(ports))]
        )
        body = scope.graph([ports[i] for i in varying], [results[i] for i in kept])
    moving = sum(i < count for i in varying)
    inputs = [given[i] for i in varying]
    made: Sequence[Tensor] | None = None
    if not any(op.effectful for op in body.ops):
        made = unchunk.over_all_chunks(builder, body, inputs[:moving], inputs[moving:])
        if made is None and not moving and _is_map_over_particles(builder, body, length):
            mapped = tuple(0 if i >= fixed + count else None for i in range(len(equation.inputs)))
            ys = expand(builder, _mapped, *equation.inputs, body=params["jaxpr"], axes=mapped, carries=count)
            return [*carries, *ys]
    if made is None:
        order = {"reverse": params["reverse"], "unroll": params["unroll"]}
        made = _nested(
            builder, "scan", inputs, [body], [equation.results[i] for i in kept], Scan(moving, length), **order
        )
    found = dict(zip(kept, made))
    return [found.get(i) or carries[i] for i in range(len(equation.results))]


def _is_map_over_particles(builder: Builder, body: Graph, length: int) -> bool:
    """Whether each turn is too little to split, while the turns are many."""
    if any(op.kind in OPAQUE_KINDS for op, _ in body.walk()):
        return False
    scale, turn = builder.scale, max((tensor.size for tensor in body.tensors()), default=0)
    affordable = turn <= MAX_WIDTH or length * turn <= scale.largest
    return bool(body.inputs) and scale.is_small(turn) and scale.is_large(length * turn) and affordable


def _mapped(*args: Array, body: compat.Jaxpr, axes: tuple[int | None, ...], carries: int) -> list[Array]:
    return jax.vmap(lambda *each: compat.evaluate(body, *each)[carries:], axes)(*args)


def _forwarded(jaxpr: compat.Jaxpr, position: int) -> int | None:
    """The argument that a result merely is, if any."""
    jaxpr, _ = compat.opened(jaxpr)
    var = jaxpr.outvars[position]
    for each in reversed(jaxpr.eqns):
        if any(var is made for made in each.outvars):
            passes = each.primitive.name == "jit" and _forwarded(each.params["jaxpr"], each.outvars.index(var))
            if passes is None or passes is False:
                return None
            var = each.invars[passes]
    return next((i for i, given in enumerate(jaxpr.invars) if given is var), None)
