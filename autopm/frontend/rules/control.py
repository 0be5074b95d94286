"""Rules for calls and control flow.

Calls are inlined. Loops and branches become ops with bodies, and a body may read the tensors around it directly.
"""

from __future__ import annotations

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from autopm import compat
from autopm.frontend.builder import Builder
from autopm.frontend.importer import as_written_in, expand, inline
from autopm.frontend.registry import Equation, rule
from autopm.frontend.rules.sorting import search_by_counting
from planner.ir import ops
from planner.ir.graph import Graph, Op
from planner.ir.tensor import Tensor, Type


@rule("jit", "closed_call", "core_call", "eval_jaxpr", how="inlined", always=True)
@rule(
    "custom_jvp_call", "custom_vjp_call", "custom_vmap_call", how="inlined, after any differentiation", always=True
)
def call(builder: Builder, equation: Equation) -> list[Tensor]:
    params = equation.params
    return search_by_counting(builder, equation) or inline(
        builder, next(params[key] for key in ("call_jaxpr", "jaxpr", "call") if key in params), equation.inputs
    )


@rule("remat2", how="inlined; what a gradient recomputes is still recomputed", always=True)
def checkpoint(builder: Builder, equation: Equation) -> list[Tensor]:
    """Inlines the body. In a gradient, a barrier keeps the recomputation from being merged with the original."""
    inputs, prevent = list(equation.inputs), equation.params["prevent_cse"]
    if equation.params["differentiated"] and prevent:
        behind_barrier = [
            i for i, t in enumerate(inputs) if t not in builder.values and (prevent is True or prevent[i])
        ]
        for i, tensor in zip(behind_barrier, _barrier(builder, [inputs[i] for i in behind_barrier])):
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


def _new_tensors(types: Sequence[Tensor | Type]) -> list[Tensor]:
    """Tensors of the given types that no op produces, to serve as the inputs of a body."""
    return [Tensor(each.shape, each.dtype) for each in types]


def _add_with_bodies(
    builder: Builder, op: Op, inputs: Sequence[Tensor], bodies: Sequence[Graph], results: Sequence[Type]
) -> Sequence[Tensor]:
    """Adds a loop or a branch. It has an effect if any op in its bodies has one."""
    effectful = any(inner.effectful for body in bodies for inner in body.ops)
    return builder.add(op.but(bodies=tuple(bodies), effectful=effectful), inputs, results)


@rule("cond", how="each branch is planned; the predicate is the same on all devices")
def cond(builder: Builder, equation: Equation) -> Sequence[Tensor]:
    """A `platform_dependent` is resolved here. Any other `cond` becomes an op with a body for each branch."""
    (index, *operands), branches = equation.inputs, equation.params["branches"]
    if equation.params.get("branches_platforms"):
        platforms = equation.params["branches_platforms"]
        matching = (b for b, own in zip(branches, platforms) if own is None or builder.settings.platform in own)
        return inline(builder, next(matching), operands)
    bodies = []
    for branch in branches:
        with builder.scope(is_branch=True) as scope:
            bodies.append(scope.graph((), inline(builder, branch, operands)))
    return _add_with_bodies(builder, ops.Cond(), [index], bodies, equation.results)


@rule("while", how="a carry keeps one layout; the predicate is the same on all devices")
def while_loop(builder: Builder, equation: Equation) -> Sequence[Tensor]:
    """Becomes an op with two bodies: the test, and the step."""
    params, inputs = equation.params, equation.inputs
    first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

    def continues(carries: Sequence[Tensor]) -> Tensor:
        return inline(builder, params["cond_jaxpr"], [*inputs[:first], *carries])[0]

    with builder.scope() as scope:
        flags = continues(carries := _new_tensors(inputs[second:]))
        test = scope.graph(carries, expand(builder, jnp.any, flags) if flags.ndim else [flags])
    with builder.scope() as scope:
        carries = _new_tensors(inputs[second:])
        results = inline(builder, params["body_jaxpr"], [*inputs[first:second], *carries])
        if flags.ndim:  # under vmap, each member of the batch has its own trip count
            results = [expand(builder, _update_if, continues(carries), *pair)[0] for pair in zip(results, carries)]
        step = scope.graph(carries, results)
    return _add_with_bodies(builder, ops.While(len(carries)), inputs[second:], [test, step], equation.results)


def _update_if(continues: Array, new: Array, old: Array) -> Array:
    """Takes `new` for the members of a batch whose loop continues, and `old` for the others."""
    return lax.select(lax.broadcast_in_dim(continues, new.shape, range(continues.ndim)), new, old)


@rule("scan", how="a carry keeps one layout; a scan over chunks or single particles is vectorised")
def scan(builder: Builder, equation: Equation) -> Sequence[Tensor]:
    params, length = equation.params, equation.params["length"]
    num_consts, num_carries = compat.scan_arity(params)
    consts, carries, xs = (
        equation.inputs[:num_consts],
        equation.inputs[num_consts : num_consts + num_carries],
        equation.inputs[num_consts + num_carries :],
    )
    if length == 0:
        return [
            *carries,
            *(builder.add(ops.Empty(), [], [result])[0] for result in equation.results[num_carries:]),
        ]
    with builder.scope() as scope:
        parameters = _new_tensors([*carries, *(Type(x.shape[1:], x.dtype) for x in xs)])
        body = scope.graph(parameters, inline(builder, params["jaxpr"], [*consts, *parameters]))
    loop = ops.Scan(num_carries, length, params["reverse"], params["unroll"])
    return _add_with_bodies(builder, loop, [*carries, *xs], [body], equation.results)
