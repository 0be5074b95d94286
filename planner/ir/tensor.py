"""Tensors, their types, and the source lines that ops come from."""

from __future__ import annotations

import functools
import math
import os
from dataclasses import dataclass
from typing import Any, NamedTuple

from planner.sharding.layout import Layout, Shape


class Source(NamedTuple):
    file: str = ""
    line: int = 0

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}" if self.file else "<unknown>"

    @property
    def library(self) -> Source | None:
        """The line inside a library that this one called. It does not count in comparisons."""
        return getattr(self, "_library", None)

    def calling(self, library: Source | None) -> Source:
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
    shape: Shape
    dtype: Any


@dataclass(eq=False, slots=True)
class Tensor:
    """`dtype` has a `name` and an `itemsize`. Only the tensors of a rewritten graph have a layout."""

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
    """One of "bool", "int", "uint", "float", "complex" or "key". NumPy's own `kind` knows nothing of bfloat16."""
    name = dtype.name.replace("bfloat", "float")
    return next((word for word in ("bool", "int", "uint", "float", "complex") if name.startswith(word)), "key")


def is_inexact(dtype: Any) -> bool:
    return category(dtype) in ("float", "complex")
