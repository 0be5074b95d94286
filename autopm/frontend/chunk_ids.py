"""A chunk id travels in JAX's name stack, which derivatives and batched copies of an equation inherit."""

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
    """The innermost chunk that an equation was traced in."""
    names = equation.source_info.name_stack
    marks = _MARK.findall(str(names)) if names.stack else ()
    return int(marks[-1]) if marks else enclosing
