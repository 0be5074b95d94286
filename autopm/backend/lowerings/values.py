"""Lowerings of constants, index vectors and random numbers."""

from __future__ import annotations

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from autopm import compat
from autopm.backend.registry import lowering
from autopm.runtime import blocks, random
from autopm.runtime.blocks import masked
from autopm.runtime.combine import identity
from planner.ir import ops
from planner.ir.graph import Op
from planner.kernel.program import index_type


@lowering(ops.Constant)
def constant(op: ops.Constant) -> np.ndarray | Array:
    # An empty NumPy array would become an operand of `shard_map`, which XLA refuses.
    return op.value if op.output.size else jnp.zeros(op.output.shape, op.output.dtype)


@lowering(ops.Empty)
def empty(op: Op) -> Array:
    return jnp.zeros(op.output.layout.local_shape, op.output.dtype)


@lowering(ops.Identity)
def identity_grid(op: ops.Identity) -> Array:
    return jnp.full(op.output.layout.local_shape, identity(op.how, op.output.dtype))


@lowering(ops.Iota)
def iota(op: Op) -> Array:
    return blocks.global_index(op.output.layout, 0, index_type(op.output.size)).astype(op.output.dtype)


@lowering(ops.RandomBits)
def bits(op: Op, keys: Array) -> Array:
    return random.bits(random.hashed_positions(keys, op.output.layout), 8 * op.output.dtype.itemsize)


@lowering(ops.RandomSplit)
def split(op: Op, keys: Array) -> Array:
    words = jnp.stack(random.hashed_positions(keys, op.output.layout), -1)
    return jax.random.wrap_key_data(words, impl=jax.random.key_impl(keys))


@lowering(ops.Gamma)
def gamma(op: ops.Gamma, keys: Array, alpha: Array) -> Array:
    # Rejection sampling might never accept a sample for the garbage in the padding.
    alpha = masked(alpha, op.output.layout, None, 1)
    draw = functools.partial(compat.gamma_of_key, log_space=op.log_space)
    return jax.vmap(draw)(keys.ravel(), alpha.ravel()).reshape(alpha.shape)


@lowering(ops.KeylessUniform)
def keyless(op: Op, low: Array, high: Array) -> Array:
    return blocks.on_first_device(lax.rng_uniform(low, high, op.output.shape), op.output.layout)
