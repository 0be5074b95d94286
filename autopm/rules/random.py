"""Random numbers, bit for bit those of one device."""

from __future__ import annotations

import functools

import jax
import jax.numpy as jnp
from jax import Array

from autopm import compat
from autopm.rules.elementwise import leading
from autopm.rules.registry import Equation, lowering, rule
from autopm.runtime import random
from autopm.runtime.blocks import masked
from autopm.runtime.combine import from_device
from autopm.tracing.builder import Builder
from autopm.tracing.importer import DELICATE, bound, expand
from planner.graph import Op, Tensor
from planner.signature import Einsum, pointwise


def _is_threefry(dtype: object) -> bool:
    return str(dtype) == "key<fry>"


@rule(
    "random_bits",
    "random_split",
    how="partitionable threefry hashes each element's position; other generators gather",
)
def random_bits(builder: Builder, equation: Equation) -> tuple[Tensor, ...] | None:
    (keys,) = equation.inputs
    if not _is_threefry(keys.dtype):
        return None
    if not jax.config.jax_threefry_partitionable or len(equation.results) > 1:  # type: ignore[attr-defined]
        return leading(builder, equation, keys.ndim) if keys.ndim else None
    signature = Einsum((tuple(range(keys.ndim)),), (tuple(range(len(equation.shape))),))
    return builder.add(equation.primitive.name, [keys], equation.results, signature)


@lowering("random_bits")
def lower_bits(op: Op, keys: Array) -> Array:
    return random.bits(random.hashed_positions(keys, op.output.layout), 8 * op.output.dtype.itemsize)


@lowering("random_split")
def lower_split(op: Op, keys: Array) -> Array:
    words = jnp.stack(random.hashed_positions(keys, op.output.layout), -1)
    return jax.random.wrap_key_data(words, impl=jax.random.key_impl(keys))


@rule("random_wrap", "random_unwrap", how="key by key")
def rewrap(builder: Builder, equation: Equation) -> tuple[Tensor, ...]:
    return leading(builder, equation)


@rule("random_seed", "random_fold_in", "threefry2x32", how="key by key, for threefry keys")
def key_by_key(builder: Builder, equation: Equation) -> tuple[Tensor, ...] | None:
    types = (equation.dtype, equation.inputs[0].dtype)
    if equation.primitive.name != "threefry2x32" and not any(map(_is_threefry, types)):
        return None
    return bound(
        builder, equation, pointwise([t.shape for t in equation.inputs], equation.shape, len(equation.results))
    )


@rule("random_gamma", how="each element draws from a key of its own, for threefry keys")
def gamma(builder: Builder, equation: Equation) -> tuple[Tensor, ...] | None:
    keys, alpha = equation.inputs
    if not _is_threefry(keys.dtype):
        return None
    (own,) = expand(builder, _split_each, keys, shape=alpha.shape[keys.ndim :])
    params = {"log_space": equation.params["log_space"]}
    return builder.add("gamma", [own, alpha], equation.results, pointwise([alpha.shape] * 2, alpha.shape), params)


def _split_each(keys: Array, shape: tuple[int, ...]) -> Array:
    split = functools.partial(jax.random.split, num=shape)
    return functools.reduce(lambda fn, _: jax.vmap(fn), range(keys.ndim), split)(keys)  # type: ignore[arg-type, return-value]


@lowering("gamma")
def lower_gamma(op: Op, keys: Array, alpha: Array) -> Array:
    # Rejection sampling might never accept what lies in the padding.
    alpha = masked(alpha, op.output.layout, None, 1)
    draw = functools.partial(compat.gamma_of_key, log_space=op.params["log_space"])
    return jax.vmap(draw)(keys.ravel(), alpha.ravel()).reshape(alpha.shape)


@rule("random_poisson", how="its rejection loops are inlined")
def poisson(builder: Builder, equation: Equation) -> list[Tensor]:
    return expand(builder, compat.poisson_loops, *equation.inputs, dtype=equation.params["dtype"])


@rule("rng_uniform", how="gathers: it has no key, so one device draws for all", always=True)
def keyless(builder: Builder, equation: Equation) -> tuple[Tensor, ...]:
    # Marked as an effect so that two draws are not taken for one.
    return builder.add("rng_uniform", equation.inputs, equation.results, None, effectful=True)


DELICATE.add("rng_uniform")


@lowering("rng_uniform")
def lower_keyless(op: Op, low: Array, high: Array) -> Array:
    mesh = op.output.layout.mesh
    return from_device(jax.lax.rng_uniform(low, high, op.output.shape), 0, mesh, mesh.live_axes)
