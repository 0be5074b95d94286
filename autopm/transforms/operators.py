"""JAX's rules for the primitive that stands for a call of an `autopm.Operator`.

Outside `parallelize`, and under a derivative for which the user gave no rule, the primitive behaves as the
operator's single-device function.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.interpreters import ad, mlir

from autopm import compat
from autopm.frontend.rules.operators import Call, operator_p


def _on_one_device(*args: Array, jaxpr: compat.Jaxpr, call: Call) -> list[Array]:
    return compat.evaluate(jaxpr, *args)


def _types(*_: Any, jaxpr: compat.Jaxpr, call: Call) -> tuple[list[Any], Any]:
    return [var.aval for var in compat.opened(jaxpr)[0].outvars], jaxpr.effects


def _as_function_of(
    args: Sequence[Any], positions: Sequence[int], params: dict[str, Any]
) -> Callable[..., list[Array]]:
    """Returns the single-device function of the arguments at `positions`, with the other arguments held fixed."""

    def restricted(*values: Array) -> list[Array]:
        given = dict(zip(positions, values))
        return compat.evaluate(params["call"].as_written, *(given.get(i, arg) for i, arg in enumerate(args)))

    return restricted


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[list[Array], list[Any]]:
    active = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]
    _, found = jax.jvp(
        _as_function_of(primals, active, params), [primals[i] for i in active], [tangents[i] for i in active]
    )
    zeros_marked = [ad.Zero(jax.typeof(x)) if x.dtype == jax.dtypes.float0 else x for x in found]
    return operator_p.bind(*primals, **params), zeros_marked


def _transpose(cotangents: Sequence[Any], *args: Any, **params: Any) -> list[Any]:
    linear = [i for i, arg in enumerate(args) if ad.is_undefined_primal(arg)]
    zeros = (jnp.zeros(args[i].aval.shape, args[i].aval.dtype) for i in linear)
    found = jax.vjp(_as_function_of(args, linear, params), *zeros)[1](list(map(ad.instantiate_zeros, cotangents)))
    return list(map(dict(zip(linear, found)).get, range(len(args))))


def _batch(args: Sequence[Array], dims: Sequence[int | None], **params: Any) -> tuple[list[Array], list[int]]:
    args = [x if dim is None else jnp.moveaxis(x, dim, 0) for x, dim in zip(args, dims)]
    axes = tuple(None if dim is None else 0 for dim in dims)
    member = functools.partial(compat.evaluate, params["call"].as_written)
    jaxpr, as_written, _ = compat.full_trace(jax.vmap(member, axes), *args)
    call = replace(params["call"], as_written=as_written, member=params, mapped=tuple(axis == 0 for axis in axes))
    results = operator_p.bind(*args, jaxpr=jaxpr, call=call)
    return results, [0] * len(results)


operator_p.def_impl(_on_one_device)
operator_p.def_effectful_abstract_eval(_types)
mlir.register_lowering(operator_p, mlir.lower_fun(_on_one_device, multiple_results=True))
ad.primitive_jvps[operator_p] = _jvp
ad.primitive_transposes[operator_p] = _transpose
compat.register_batching(operator_p, _batch)
