"""Rules for random numbers, which are bit for bit those of one device."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import jax
from jax import Array

from autopm import compat
from autopm.frontend.builder import Builder
from autopm.frontend.importer import DELICATE, bound, emit, expand, is_threefry
from autopm.frontend.registry import Equation, rule
from autopm.frontend.rules.elementwise import leading
from planner.ir import ops
from planner.ir.dims import pointwise
from planner.ir.tensor import Tensor


@rule(
    "random_bits",
    "random_split",
    how="partitionable threefry hashes each element's global position; other generators run whole",
)
def random_bits(builder: Builder, equation: Equation) -> Sequence[Tensor] | None:
    """Partitionable threefry is split by element. The older threefry is split only between keys."""
    (keys,) = equation.inputs
    if not is_threefry(keys.dtype):
        return None
    if not equation.is_partitionable or len(equation.results) > 1:
        return leading(builder, equation, keys.ndim) if keys.ndim else None
    return emit(
        builder, equation, ops.RandomBits() if equation.primitive.name == "random_bits" else ops.RandomSplit()
    )


@rule("random_wrap", "random_unwrap", how="local for each key")
def rewrap(builder: Builder, equation: Equation) -> Sequence[Tensor]:
    return leading(builder, equation)


@rule("random_seed", "random_fold_in", "threefry2x32", how="local for each key, for threefry keys")
def key_by_key(builder: Builder, equation: Equation) -> Sequence[Tensor] | None:
    types = (equation.dtype, equation.inputs[0].dtype)
    if equation.primitive.name != "threefry2x32" and not any(map(is_threefry, types)):
        return None
    return bound(
        builder, equation, pointwise([t.shape for t in equation.inputs], equation.shape, len(equation.results))
    )


@rule("random_gamma", how="each element draws from a key of its own, for threefry keys")
def gamma(builder: Builder, equation: Equation) -> Sequence[Tensor] | None:
    """The primitive splits its key inside, which would go wrong on a block. So the key is split here first."""
    keys, alpha = equation.inputs
    if not is_threefry(keys.dtype):
        return None
    (own,) = expand(builder, _split_each, keys, shape=alpha.shape[keys.ndim :])
    return builder.add(ops.Gamma(equation.params["log_space"]), [own, alpha], equation.results)


def _split_each(keys: Array, shape: tuple[int, ...]) -> Array:
    split = functools.partial(jax.random.split, num=shape)
    return functools.reduce(lambda fn, _: jax.vmap(fn), range(keys.ndim), split)(keys)  # type: ignore[arg-type, return-value]


@rule("random_poisson", how="its rejection loops are inlined")
def poisson(builder: Builder, equation: Equation) -> list[Tensor]:
    return expand(builder, compat.poisson_loops, *equation.inputs, dtype=equation.params["dtype"])


@rule("rng_uniform", how="runs whole: it has no key, so one device draws for all", always=True)
def keyless(builder: Builder, equation: Equation) -> Sequence[Tensor]:
    if builder.repeats is not None:  # a derivative would draw different numbers from the forward pass
        return builder.add(ops.Unrepeatable(), [], equation.results)
    # Marked as an effect so that two draws are not merged into one.
    return builder.add(ops.KeylessUniform(effectful=True), equation.inputs, equation.results)


DELICATE.add("rng_uniform")
