"""Supports `jax.debug_nans` and `jax.debug_infs`.

As under `jit`, a result with a NaN or an infinity makes the function run again op by op, to find the op at fault.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

Tests = dict[str, Callable[[Array], Array]]


def enabled_tests() -> Tests:
    """Returns the tests that are switched on, by the name of the value that they look for."""
    both: Tests = {"nan": jnp.isnan, "inf": jnp.isinf}
    return {word: test for word, test in both.items() if getattr(jax.config, f"jax_debug_{word}s")}


@contextlib.contextmanager
def disabled() -> Iterator[None]:
    """Switches both options off.

    Otherwise JAX would rerun the emitted program op by op, and report its padding.
    """
    with jax.debug_nans(False), jax.debug_infs(False):
        yield


def check(results: Sequence[Array], tests: Tests, op_by_op: Callable[[], Any], name: str) -> None:
    """Raises if a result fails a test.

    It calls `op_by_op` first, so that JAX can raise the error at the op at fault.
    """
    for word, test in tests.items():
        if any(test(each).any() for each in results if jnp.issubdtype(each.dtype, jnp.inexact)):
            op_by_op()
            raise FloatingPointError(f"invalid value ({word}) encountered in {name}, though not when run op by op")
