"""Passes the `chunk_id` of `shard_op` through JAX's name stack.

Derivatives and batched equations inherit that stack.
"""

from __future__ import annotations

import contextlib
import re

import jax

from autopm import compat

_PREFIX = "autopm_chunk_"
_MARK = re.compile(_PREFIX + r"(\d+)")


def in_chunk(chunk: int) -> contextlib.AbstractContextManager[object]:
    return jax.named_scope(f"{_PREFIX}{chunk}") if chunk else contextlib.nullcontext()


def chunk_of(equation: compat.Equation, enclosing: int) -> int:
    """Returns the id of the innermost chunk that an equation was traced in, or `enclosing` if it has none."""
    names = equation.source_info.name_stack
    marks = _MARK.findall(str(names)) if names.stack else ()
    return int(marks[-1]) if marks else enclosing
