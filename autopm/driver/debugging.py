"""`jax.debug_nans` and `jax.debug_infs`. As under `jit`, a bad result has the function run again, op by op."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

Tests = dict[str, Callable[[Array], Array]]


def enabled_tests() -> Tests:
    """Those that are switched on."""
    both: Tests = {"nan": jnp.isnan, "inf": jnp.isinf}
    return {word: test for word, test in both.items() if getattr(jax.config, f"jax_debug_{word}s")}


@contextlib.contextmanager
def disabled() -> Iterator[None]:
    """JAX would run the emitted program op by op, and stumble over its padding."""
    with jax.debug_nans(False), jax.debug_infs(False):
        yield


def check(results: Sequence[Array], tests: Tests, op_by_op: Callable[[], Any], name: str) -> None:
    for word, test in tests.items():
        if any(test(each).any() for each in results if jnp.issubdtype(each.dtype, jnp.inexact)):
            op_by_op()
            raise FloatingPointError(f"invalid value ({word}) encountered in {name}, though not when run op by op")
