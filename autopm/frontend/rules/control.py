"""Calls are inlined; loops and branches become ops with bodies, which read what is around them."""

from __future__ import annotations

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from autopm import compat
from autopm.frontend.builder import Builder
from autopm.frontend.importer import as_written_in, expand, inline
from autopm.frontend.registry import Equation, rule
from planner.ir import ops
from planner.ir.graph import Graph, Op
from planner.ir.tensor import Tensor, Type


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
def optimization_barrier(builder: Builder, equation: Equation) -> Sequence[Tensor]:
    return _barrier(builder, equation.inputs)


def _barrier(builder: Builder, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    return builder.add(ops.Barrier(), tensors, [tensor.type for tensor in tensors])


@rule("custom_linear_solve", how="its solver is inlined")
def linear_solve(builder: Builder, equation: Equation) -> list[Tensor]:
    lengths = equation.params["const_lengths"]
    first = lengths.matvec + lengths.vecmat
    inputs = [*equation.inputs[first : first + lengths.solve], *equation.inputs[sum(lengths) :]]
    return inline(builder, equation.params["jaxprs"].solve, inputs)


@rule("maybe_set", "select_if_vmap", "vprim", how="Equinox's own implementation is inlined")
def by_implementation(builder: Builder, equation: Equation) -> Sequence[Tensor]:
    return as_written_in(equation.primitive.impl, builder, equation)


def _fresh(types: Sequence[Tensor | Type]) -> list[Tensor]:
    return [Tensor(each.shape, each.dtype) for each in types]


def _nested(
    builder: Builder, op: Op, inputs: Sequence[Tensor], bodies: Sequence[Graph], results: Sequence[Type]
) -> Sequence[Tensor]:
    effectful = any(inner.effectful for body in bodies for inner in body.ops)
    return builder.add(op.but(bodies=tuple(bodies), effectful=effectful), inputs, results)


@rule("cond", how="each branch is planned; the predicate is the same on all devices")
def cond(builder: Builder, equation: Equation) -> Sequence[Tensor]:
    (index, *operands), branches = equation.inputs, equation.params["branches"]
    if equation.params.get("branches_platforms"):
        platforms = equation.params["branches_platforms"]
        fitting = (b for b, own in zip(branches, platforms) if own is None or builder.settings.platform in own)
        return inline(builder, next(fitting), operands)
    bodies = []
    for branch in branches:
        with builder.scope(is_branch=True) as scope:
            bodies.append(scope.graph((), inline(builder, branch, operands)))
    return _nested(builder, ops.Cond(), [index], bodies, equation.results)


@rule("while", how="a carry keeps one layout; the predicate is the same on all devices")
def while_loop(builder: Builder, equation: Equation) -> Sequence[Tensor]:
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
    return _nested(builder, ops.While(len(carries)), inputs[second:], [test, step], equation.results)


def _if_going(going: Array, new: Array, old: Array) -> Array:
    return lax.select(lax.broadcast_in_dim(going, new.shape, range(going.ndim)), new, old)


@rule(
    "scan", how="a carry keeps one layout; a scan over chunks or single particles is done for all of them at once"
)
def scan(builder: Builder, equation: Equation) -> Sequence[Tensor]:
    params, length = equation.params, equation.params["length"]
    fixed, count = compat.scan_arity(params)
    consts, carries, xs = (
        equation.inputs[:fixed],
        equation.inputs[fixed : fixed + count],
        equation.inputs[fixed + count :],
    )
    if length == 0:
        return [*carries, *(builder.add(ops.Empty(), [], [result])[0] for result in equation.results[count:])]
    with builder.scope() as scope:
        ports = _fresh([*carries, *(Type(x.shape[1:], x.dtype) for x in xs)])
        body = scope.graph(ports, inline(builder, params["jaxpr"], [*consts, *ports]))
    loop = ops.Scan(count, length, params["reverse"], params["unroll"])
    return _nested(builder, loop, [*carries, *xs], [body], equation.results)
