"""Tensors, their types, and the source lines that ops come from."""

from __future__ import annotations

import functools
import math
import os
from dataclasses import dataclass
from typing import Any, NamedTuple

from planner.sharding.layout import Layout, Shape


class Source(NamedTuple):
    """A line of the user's program. It may also remember the line inside a library that it called."""

    file: str = ""
    line: int = 0

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}" if self.file else "<unknown>"

    @property
    def library(self) -> Source | None:
        """The line inside a library that this line called, if any. Comparisons ignore it."""
        return getattr(self, "_library", None)

    def calling(self, library: Source | None) -> Source:
        """This line, with the line inside a library that it called."""
        if library is None:
            return Source(*self)
        call = _Call(*self)
        call._library = library
        return call

    @property
    def in_full(self) -> str:
        return f"{self} > {self.library}" if self.library else str(self)


class _Call(Source):
    _library: Source


class Type(NamedTuple):
    """A tensor's global shape and its dtype."""

    shape: Shape
    dtype: Any


@dataclass(eq=False, slots=True)
class Tensor:
    """An array in a graph. Tensors compare by identity, and each is defined once.

    Attributes:
        shape: The global shape.
        dtype: A NumPy or JAX dtype. The planner relies only on its `name` and `itemsize`.
        layout: How it is sharded. Tensors have none until the solver's layouts are applied to the graph.
        annotated: Whether the user has chosen that layout.
        parameter: Whether it is an argument or a constant of the program.
    """

    shape: Shape
    dtype: Any
    layout: Layout = None  # type: ignore[assignment]
    annotated: bool = False
    parameter: bool = False

    @property
    def type(self) -> Type:
        return Type(self.shape, self.dtype)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def local_bytes(self) -> int:
        """The size of one device's block."""
        return self.layout.local_size * self.dtype.itemsize

    def __str__(self) -> str:
        return type_name(self.dtype.name, self.shape)


def type_name(dtype: str, shape: Shape) -> str:
    """`type_name("float32", (4, 8))` is "f32[4,8]"."""
    for word, letter in (("float", "f"), ("complex", "c"), ("uint", "u"), ("int", "i")):
        dtype = dtype.replace(word, letter)
    return f"{dtype}[{','.join(map(str, shape))}]"


@functools.cache
def category(dtype: Any) -> str:
    """One of "bool", "int", "uint", "float", "complex" and "key". NumPy's `kind` would miss bfloat16."""
    name = dtype.name.replace("bfloat", "float")
    return next((word for word in ("bool", "int", "uint", "float", "complex") if name.startswith(word)), "key")


def is_inexact(dtype: Any) -> bool:
    return category(dtype) in ("float", "complex")
