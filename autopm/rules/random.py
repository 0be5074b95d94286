"""Random numbers, bit for bit those of one device."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax import Array

from autopm.rules.elementwise import leading
from autopm.rules.registry import Equation, lowering, rule
from autopm.runtime import random
from autopm.tracing.builder import Builder
from autopm.tracing.importer import bound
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


@rule("random_seed", "random_fold_in", "random_gamma", "threefry2x32", how="key by key, for threefry keys")
def key_by_key(builder: Builder, equation: Equation) -> tuple[Tensor, ...] | None:
    types = (equation.dtype, equation.inputs[0].dtype)
    if equation.primitive.name != "threefry2x32" and not any(map(_is_threefry, types)):
        return None
    return bound(
        builder, equation, pointwise([t.shape for t in equation.inputs], equation.shape, len(equation.results))
    )
