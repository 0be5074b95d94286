"""Walks a jaxpr and passes each equation to the rule for its primitive."""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

from autopm import compat
from autopm.frontend.builder import Builder, hashable
from autopm.frontend.chunk_ids import chunk_of
from autopm.frontend.registry import RULES, Equation
from autopm.frontend.sources import best_source
from autopm.runtime.blocks import is_key
from planner.ir import ops
from planner.ir.builder import Place
from planner.ir.dims import Einsum
from planner.ir.graph import Op
from planner.ir.primitive import Primitive
from planner.ir.tensor import Tensor, Type


class Survey(NamedTuple):
    """What has to be known about a jaxpr, including the jaxprs nested in it, before it is translated.

    Attributes:
        largest: The number of elements in its largest tensor.
        needs_rules: Whether something in it must be translated by a rule, however small its tensors are.
    """

    largest: int
    needs_rules: bool


# A loop or branch on small tensors is normally bound again as a whole, without being translated. These primitives
# always need their rule, so they prevent that.
DELICATE = {"shard_map"}
_surveys: weakref.WeakKeyDictionary[Any, Survey] = weakref.WeakKeyDictionary()


def survey(jaxpr: compat.Jaxpr) -> Survey:
    """Surveys a jaxpr. The result is cached, since a nested jaxpr is asked about at every level above it."""
    jaxpr, _ = compat.opened(compat.expanded(jaxpr))
    if jaxpr not in _surveys:
        # A search may compare every query with every entry, but in a long table those pairs are never formed.
        opened = (equation for equation in jaxpr.eqns if not _is_search(equation))
        inner = [survey(body) for equation in opened for body in core.jaxprs_in_params(equation.params)]
        variables = (*jaxpr.constvars, *jaxpr.invars, *(var for eqn in jaxpr.eqns for var in eqn.outvars))
        sizes = [math.prod(getattr(var.aval, "shape", ())) for var in variables]
        needs_rules = any(equation.primitive.name in DELICATE for equation in jaxpr.eqns)
        needs_rules |= any(_is_on_a_lone_device(var.aval) for var in variables)
        largest = max([1, *sizes, *(each.largest for each in inner)])
        _surveys[jaxpr] = Survey(largest, needs_rules or any(each.needs_rules for each in inner))
    return _surveys[jaxpr]


def _is_search(equation: compat.Equation) -> bool:
    return equation.primitive.name == "jit" and equation.params["name"] == "_searchsorted_compare_all_impl"


def _is_on_a_lone_device(aval: Any) -> bool:
    """Returns whether the type names a user's single-device mesh, which JAX would reject inside autopm's mesh."""
    return isinstance(aval, jax.core.ShapedArray) and not (mesh := aval.sharding.mesh).empty and mesh.size == 1


def tensor_type(aval: Any) -> Type:
    if not isinstance(aval, jax.core.ShapedArray):
        raise NotImplementedError(
            f"autopm distributes arrays, but the function passes a value of type {aval} between operations. "
            "Return updated arrays instead of passing in mutable references, and use no tokens."
        )
    return Type(aval.shape, aval.dtype)


def inline(
    builder: Builder,
    jaxpr: compat.Jaxpr,
    inputs: Sequence[Tensor],
    consts: Sequence[Any] | None = None,
    own: bool = False,
) -> list[Tensor]:
    """Adds the ops of a jaxpr to the graph, and returns its results.

    If it is one of autopm's `own` decompositions, its ops keep the name and source line of the current equation.
    """
    jaxpr, closed_over = compat.opened(compat.expanded(jaxpr))
    env: dict[Any, Tensor] = dict(zip(jaxpr.invars, inputs, strict=True))
    for var, value in zip(jaxpr.constvars, closed_over if consts is None else consts, strict=True):
        env[var] = builder.closed_over(value, tensor_type(var.aval))

    def read(atom: Any) -> Tensor:
        return (
            builder.closed_over(atom.val, tensor_type(atom.aval)) if isinstance(atom, core.Literal) else env[atom]
        )

    outer, was_decomposing, was_backward = builder.place, builder.decomposing, builder.is_backward
    builder.decomposing = own or builder.decomposing
    for each in jaxpr.eqns:
        if not builder.decomposing:
            source, origin = best_source(compat.frames(each), outer.source), builder.place.origin + 1
            builder.place = Place(each.primitive.name, source, origin, chunk_of(each, outer.chunk))
        results = tuple(tensor_type(var.aval) for var in each.outvars)
        operands, effectful = tuple(map(read, each.invars)), compat.has_effects(each.effects)
        builder.is_backward = was_backward or (effectful and compat.is_transposed(each))
        equation = Equation(
            each.primitive, each.params, operands, results, effectful, compat.is_partitionable(each)
        )
        env.update(zip(each.outvars, translate(builder, equation), strict=True))
    builder.place, builder.decomposing = outer._replace(origin=builder.place.origin), was_decomposing
    builder.is_backward = was_backward
    return list(map(read, jaxpr.outvars))


def translate(builder: Builder, equation: Equation) -> Sequence[Tensor]:
    """Adds the ops for one equation.

    If it is small or no rule applies, its primitive is bound again, unsharded.
    """
    name, results = equation.primitive.name, equation.results
    rule = RULES.get(name)
    must_keep = equation.effectful or name in DELICATE
    if results and not must_keep and all(0 in shape and not is_key(dtype) for shape, dtype in results):
        return [builder.constant(np.zeros(*result)) for result in results]
    if rule and (rule.always or name in DELICATE or not _is_trivial(builder, equation)):
        with jax.threefry_partitionable(equation.is_partitionable):
            outputs = rule.translate(builder, equation)
        if outputs is not None:
            return [outputs] if isinstance(outputs, Tensor) else outputs
    elif not rule and (function := compat.written_in_jax(equation.primitive)):
        return as_written_in(function, builder, equation)
    return bound(builder, equation, None)


def as_written_in(function: Callable[..., Any], builder: Builder, equation: Equation) -> Sequence[Tensor]:
    """Translates a primitive by tracing `function(*operands, **params)`, its implementation in JAX."""
    types = [jax.ShapeDtypeStruct(*tensor.type) for tensor in equation.inputs]
    dtypes = (each.dtype for each in (*equation.inputs, *equation.results))  # type: ignore[attr-defined]
    with jax.threefry_partitionable(equation.is_partitionable), compat.keeping(dtypes):
        jaxpr = compat.trace(lambda *args: function(*args, **equation.params), *types)
    if any(each.primitive is equation.primitive and each.params == equation.params for each in jaxpr.eqns):
        return bound(builder, equation, None)
    return inline(builder, jaxpr, equation.inputs, own=True)


def _is_trivial(builder: Builder, equation: Equation) -> bool:
    """Returns whether the equation is so small that every device can simply run all of it."""
    inner = [survey(body) for body in core.jaxprs_in_params(equation.params)]
    if inner and builder.lone_axes:  # The types in its bodies name a mesh that has been removed.
        return False
    sizes = [math.prod(each.shape) for each in (*equation.inputs, *equation.results)]  # type: ignore[attr-defined]
    largest = max([0, *sizes, *(each.largest for each in inner)])
    return builder.scale.is_small(largest) and not any(each.needs_rules for each in inner)


def primitive_of(equation: Equation) -> Primitive:
    """Describes an equation's primitive for the planner, which cannot import JAX."""
    primitive, params = equation.primitive, equation.params
    keyed = [each.dtype for each in (*equation.inputs, *equation.results) if is_key(each.dtype)]  # type: ignore[attr-defined]
    can_vmap = _can_vmap(primitive, params, keyed)
    has_bodies = bool(list(core.jaxprs_in_params(params)))
    return Primitive(
        primitive.name, primitive, hashable(params), params, can_vmap, has_bodies, equation.is_partitionable
    )


def _can_vmap(primitive: core.Primitive, params: dict[str, Any], keys: Sequence[Any]) -> bool:
    """Returns whether `vmap` of the primitive gives exactly what a loop over its rows gives.

    A vmapped `while` runs iterations for rows that have finished, and only threefry draws the same random bits.
    """
    if primitive.name in ("while", "custom_vmap_call", "rng_bit_generator") or not compat.has_batching_rule(
        primitive
    ):
        return False
    inner = (each for body in core.jaxprs_in_params(params) for each in compat.opened(body)[0].eqns)
    return all(map(is_threefry, keys)) and all(
        _can_vmap(
            each.primitive,
            each.params,
            [v.aval.dtype for v in each.invars if is_key(getattr(v.aval, "dtype", bool))],
        )
        for each in inner
    )


def is_threefry(dtype: object) -> bool:
    return str(dtype) == "key<fry>"


def emit(builder: Builder, equation: Equation, op: Op) -> Sequence[Tensor]:
    """Adds `op` to the graph, with the equation's operands and result types."""
    return builder.add(op.but(effectful=True) if equation.effectful else op, equation.inputs, equation.results)


def bound(
    builder: Builder, equation: Equation, labels: Einsum | None, op: type[ops.Bind] = ops.Bind
) -> Sequence[Tensor]:
    """Adds an op that binds the primitive again on each device's blocks. `labels` says how it may be sharded."""
    return emit(builder, equation, op(primitive_of(equation), labels))


def expand(builder: Builder, fn: Callable[..., Any], *inputs: Tensor, **static: Hashable) -> list[Tensor]:
    """Adds the ops of `fn(*inputs, **static)`, a decomposition that is written in JAX."""
    types = tuple(Type(tensor.shape, tensor.dtype) for tensor in inputs)
    wide = [each for each in static.values() if isinstance(each, np.dtype)]
    with compat.keeping([*wide, *(each.dtype for each in types)]):
        jaxpr = _traced(fn, types, tuple(static.items()), compat.tracing_context())
    return inline(builder, jaxpr, inputs, own=True)


@functools.lru_cache(maxsize=1024)
def _traced(fn: Callable[..., Any], types: tuple[Type, ...], static: tuple[Any, ...], _: Hashable) -> compat.Jaxpr:
    return compat.trace(functools.partial(fn, **dict(static)), *(jax.ShapeDtypeStruct(*each) for each in types))
